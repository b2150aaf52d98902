import argparse
import dataclasses
import enum
import json
import math
import os
import pathlib
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sapwood.run import count_parameters, set_seed, write_json


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("seed", [0, np.int64(7), np.uint8(7), torch.tensor(7)])
def test_a_seed_means_what_it_means_to_each_library(seed):
    set_seed(seed)
    ours = draws()
    random.seed(int(seed)), np.random.seed(int(seed)), torch.manual_seed(int(seed))
    assert ours == draws()


def test_large_and_bad_seeds():
    set_seed(2**40 + 1)
    large = np.random.rand()
    set_seed(1)
    assert np.random.rand() != large
    with pytest.raises(TypeError, match=r"expected an integer seed, found 1\.5"):
        set_seed(1.5)
    with pytest.raises(ValueError, match=r"from 0 to 2\*\*64 - 1, found -1"):
        set_seed(-1)


def test_determinism_only_when_asked(monkeypatch):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled(), dict(os.environ)

    monkeypatch.setattr(os, "environ", {})
    with torch.backends.cudnn.flags(benchmark=True):
        try:
            set_seed(0)
            assert settings() == (True, False, False, {})
            set_seed(0, deterministic=True)
            set_seed(0)
            assert settings()[:3] == (False, True, True)
            assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        finally:
            torch.use_deterministic_algorithms(False)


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


def model():
    sizes = {"audio": 1, "aux_head": 10, "frozen": 100, "tied": 1}
    modules = nn.ModuleDict({name: nn.Linear(1, size, bias=False) for name, size in sizes.items()})
    modules["tied"].weight = modules["audio"].weight
    modules["frozen"].requires_grad_(False)
    return modules


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 111),
        ({"trainable": True}, 11),
        *(({"exclude": p}, 101) for p in ("aux", "head", "aux*", "*head.*", "aux.*", r"^aux\w*\.", re.compile("x_h"))),
        ({"exclude": "audio"}, 111),
        ({"exclude": ["audio", "tied"]}, 110),
        ({"exclude": "module"}, 111),
    ],
)
def test_counting(options, count):
    assert count_parameters(model(), **options) == count_parameters(nn.DataParallel(model()), **options) == count


def test_counting_mistakes():
    with pytest.raises(ValueError, match=r"exclude: '\(' is not a regular expression"):
        count_parameters(model(), exclude="(")
    with pytest.raises(ValueError, match="'weight' has no size yet"):
        count_parameters(nn.LazyLinear(1))


@pytest.mark.parametrize("pattern", ["^aux_*", "aux_*head|other", r"aux_*head\.", "(aux)_*", "aux*", "*_head.*"])
def test_a_star_does_not_turn_a_regular_expression_into_a_shell_pattern(pattern):
    model = nn.ModuleDict({"body": nn.Linear(3, 2), "aux_head": nn.Linear(2, 1)})
    assert count_parameters(model, exclude=pattern) == 8
