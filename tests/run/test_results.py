import argparse
import dataclasses
import enum
import json
import math
import pathlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.run import write_json


def written(path, tree):
    write_json(path, tree)
    return json.loads(path.read_text(encoding="utf-8"), parse_constant=pytest.fail)


@dataclasses.dataclass
class Settings:
    out: object
    mode: object


def test_json_of_tensors_arrays_and_settings(tmp_path):
    tree = {
        "z": torch.tensor([[1.5, math.nan]], dtype=torch.bfloat16, requires_grad=True),
        "a": [np.array([math.inf, 2]), np.float32(0.5), np.bool_(True), np.int64(3), np.longdouble(1), -math.inf],
        "others": (
            torch.eye(2).to_sparse(),
            torch.tensor(1j).conj(),
            torch.Size([2]),
            {3, 1},
            torch.float16,
            "é\ud800",
        ),
        "settings": Settings(pathlib.Path("runs"), enum.Enum("Mode", {"FAST": "fast"}).FAST),
        np.int64(1): argparse.Namespace(day=np.array(["2020-01-02"], "datetime64[D]")),
        (1, 2): None,
    }
    found = written(tmp_path / "new" / "out.json", tree)
    assert list(found.items()) == [
        ("z", [[1.5, None]]),
        ("a", [[None, 2], 0.5, True, 3, 1, None]),
        ("others", [[[1, 0], [0, 1]], [0, -1], [2], [1, 3], "torch.float16", "é\ud800"]),
        ("settings", {"out": "runs", "mode": "fast"}),
        ("1", {"day": ["2020-01-02"]}),
        ("[1, 2]", None),
    ]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=8,
    )
)
def test_json_comes_back_as_it_was(tmp_path_factory, tree):
    assert written(tmp_path_factory.getbasetemp() / "any.json", tree) == tree


def test_json_mistakes_leave_the_old_file(tmp_path):
    write_json(tmp_path / "out.json", 1)
    cycle = []
    cycle.append(cycle)
    for tree, message in [
        ({"a": [print]}, r"at 'a\.0' as JSON"),
        ({"a": {1: 0, "1": 0}}, "the keys 1 and '1' at 'a' would both be '1'"),
        (cycle, "cycle"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            write_json(tmp_path / "out.json", tree)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1\n"]
