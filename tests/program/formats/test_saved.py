import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sapwood as sw
from sapwood.program import Operator, Variable
from sapwood.program.record import attribute
from tests.program.helpers import op, program_of, traced_training, variables

STORED = Path(__file__).parents[2] / "stored/program-v1.json"


def test_a_program_of_format_version_1_opens():
    program = sw.Program.load(STORED)
    assert [block.parent for block in program.blocks] == [-1, 0]
    assert variables(program)["w"] == Variable("w", "dense", "float32", (4, 2), 0, True, "parameter")
    assert variables(program)["x"] == Variable("x", "dense", "float32", ("batch", -1, 4), 1, False, "input")
    assert program.blocks[0].operators[1] == Operator(
        "while", {"X": ("h",)}, {"Out": ("y",)}, {"sub_block": 1}, True, "forward", "head", "model.py", 12, (1,)
    )
    assert program.blocks[1].operators[0].attributes == {"bounds": [-math.inf, 6.0], "fill": math.nan, "turn": 1j}
    assert program.blocks[0].operators[2].phase == "backward"
    assert program.blocks[0].results == ("y",)


def test_a_trace_survives_saving_to_a_url():
    program = traced_training(2)
    program.save("memory://programs/step.json")
    assert sw.Program.load("memory://programs/step.json") == program


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers(allow_nan=False) | st.text()


@given(st.text(st.characters()), st.recursive(scalars, st.lists, max_leaves=6))
def test_any_name_and_attribute_survive_as_strict_json(name, value):
    program = program_of(op(name, [name], attributes={name: attribute(value)}, file=name), variables=[Variable(name)])
    text = program.to_json()
    json.loads(text, parse_constant=pytest.fail)
    assert sw.Program.from_json(text) == program


def test_a_file_name_that_is_not_utf_8_survives():
    program = program_of(op("f", file="caf\udce9.py"))
    assert sw.Program.from_json(program.to_json()) == program


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2, newer than the 1 known here; upgrade Sapwood"),
        ({"version": "1"}, "expected a version number, found '1'"),
        ({"format": "other"}, "expected a saved program"),
        ({"blocks": []}, "expected at least one block"),
        ({"blocks": [{"index": 1}]}, "expected block 0 next, found block 1"),
        ({"blocks": [{"index": 0, "parent": 0}]}, "expected -1 or an earlier block as the parent of block 0, found 0"),
        ({"blocks": [{"index": 0, "operators": [{"type": 3}]}]}, r"damaged at blocks\.0\.operators\.0\.type"),
        ({"blocks": [{"index": 0, "operators": [{"type": "if", "blocks": [4]}]}]}, "runs block 4, which is missing"),
        ({"blocks": [{"index": i, "parent": i - 1} for i in range(34)]}, "limit of 32 levels"),
    ],
)
def test_a_damaged_or_newer_program_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        sw.Program.from_json(json.dumps(json.loads(STORED.read_text()) | change))
