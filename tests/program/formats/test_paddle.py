import json
import math

import pytest

import sapwood as sw
from sapwood.program import Variable
from sapwood.program.formats.paddle_schema import program_message
from tests.program.helpers import SAMPLES, variables


def check_facts(facts_file):
    facts = json.loads(facts_file.read_text())
    program = sw.Program.load(str(facts_file).removesuffix(".facts.json"))
    assert [block.parent for block in program.blocks] == facts["parents"]
    for block, expected in zip(program.blocks, facts["blocks"], strict=True):
        assert block.index == expected["idx"]
        assert [operator.type for operator in block.operators] == expected["op_types"]
        assert sorted(v.name for v in block.variables if v.persistable) == expected["persistable"]
        assert len(block.variables) == expected["num_vars"]
    assert sw.Program.from_json(program.to_json()) == program
    assert "unknown" not in program.listing(backward=True)


@pytest.mark.parametrize("facts_file", sorted(SAMPLES.glob("*.facts.json")), ids=lambda path: path.name)
def test_samples_read_as_paddle_reads_them(facts_file):
    check_facts(facts_file)


@pytest.mark.parametrize("name", ["ppocrv5_mobile_det.json", "custom_gap.pdmodel"])
def test_public_models_read_as_paddle_reads_them(shared, name):
    check_facts(shared / "programs/public" / f"{name}.facts.json")


@pytest.mark.parametrize(
    ("name", "counts"),
    [("mlp_train.v2.pdmodel", (7, 8, 4)), ("mlp_train.v3.pdmodel", (7, 8, 4)), ("mlp_train.v3.json", (15, 9, 4))],
)
def test_phases(name, counts):
    phases = [operator.phase for operator in sw.Program.load(SAMPLES / name).blocks[0].operators]
    assert phases == ["forward"] * counts[0] + ["backward"] * counts[1] + ["optimizer"] * counts[2]


@pytest.mark.parametrize("name", ["nan_attr.v2.pdmodel", "nan_attr.v3.pdmodel", "nan_attr.v3.json"])
def test_a_nan_attribute(name):
    assert "= nan [shape=[4], dtype=float32]" in sw.Program.load(SAMPLES / name).listing()


def test_the_call_stack_gives_the_users_line_and_stays_out_of_the_listing():
    program = sw.Program.load(SAMPLES / "conv_infer.v2.pdmodel")
    lines = {op.type: (op.file, op.line) for op in program.blocks[0].operators if op.file}
    assert lines["flatten_contiguous_range"] == ("scripts/gen.py", 19)
    assert lines["feed"] == ("scripts/gen.py", 58)
    assert "site-packages" not in program.listing()


@pytest.mark.parametrize(("name", "bodies"), [("cond.v2.pdmodel", [(1,), (2,)]), ("cond.v3.json", [(1, 2)])])
def test_operators_name_their_bodies(name, bodies):
    assert [op.blocks for op in sw.Program.load(SAMPLES / name).blocks[0].operators if op.blocks] == bodies


def desc(tmp_path, vars=(), ops=()):
    message = program_message()(blocks=[{"idx": 0, "parent_idx": -1, "vars": vars, "ops": ops}])
    (tmp_path / "__model__").write_bytes(message.SerializeToString())
    return sw.Program.load(tmp_path / "__model__")


TENSOR = {"data_type": 3, "dims": [-1, 2]}


@pytest.mark.parametrize(
    ("type_", "expected"),
    [
        ({"kind": 7, "dense": {"tensor": TENSOR, "lod_level": 2}}, ("dense", "int64", (-1, 2), 2)),
        ({"kind": 13, "tensor_array": {"tensor": TENSOR, "lod_level": 1}}, ("tensor_array", "int64", (-1, 2), 1)),
        ({"kind": 8, "selected_rows": TENSOR}, ("selected_rows", "int64", (-1, 2))),
        ({"kind": 31, "sparse_csr": TENSOR}, ("sparse_csr", "int64", (-1, 2))),
        ({"kind": 9}, ("feed",)),
        ({"kind": 10}, ("fetch",)),
        ({"kind": 15}, ("reader",)),
        ({"kind": 99}, ("unknown",)),
        ({"kind": 7, "dense": {"tensor": {"data_type": 99}}}, ("dense", "unknown", ())),
    ],
)
def test_variable_kinds(tmp_path, type_, expected):
    assert variables(desc(tmp_path, vars=[{"name": b"v", "type": type_}]))["v"] == Variable("v", *expected)


def test_every_attribute_type(tmp_path):
    scalars = [
        {"kind": 1, "boolean": True},
        {"kind": 2, "long": -7},
        {"kind": 4, "complex": {"real": 1, "imaginary": 2}},
    ]
    cases = [
        ("int", -1, -1),
        ("float", 0.5, 0.5),
        ("string", b"caf\xc3\xa9 \xff", "café \\xff"),
        ("ints", [1, -2], [1, -2]),
        ("floats", [0.5], [0.5]),
        ("strings", [b"a", b""], ["a", ""]),
        ("boolean", True, True),
        ("booleans", [True, False], [True, False]),
        ("block", 0, 0),
        ("long", -(2**40), -(2**40)),
        ("blocks", [0], [0]),
        ("longs", [2**40], [2**40]),
        ("float64s", [0.1], [0.1]),
        ("var", b"x", "x"),
        ("vars", [b"x", b"y"], ["x", "y"]),
        ("float64", math.inf, math.inf),
        ("scalar", {"kind": 3, "float64": 0.1}, 0.1),
        ("scalars", scalars, [True, -7, 1 + 2j]),
    ]
    attrs = [{"name": field.encode(), "type": number, field: value} for number, (field, value, _) in enumerate(cases)]
    program = desc(tmp_path, ops=[{"type": b"f", "attrs": [*attrs, {"name": b"new", "type": 99}], "is_target": True}])
    (operator,) = program.blocks[0].operators
    assert operator.attributes == {field: read for field, _, read in cases} | {"new": "<unknown attribute type 99>"}
    assert operator.is_target
    assert sw.Program.from_json(program.to_json()) == program


@pytest.mark.parametrize(
    ("role", "phase"), [(0, "forward"), (256, "forward"), (257, "backward"), (2, "optimizer"), (16, "optimizer")]
)
def test_op_role_is_a_bit_set(tmp_path, role, phase):
    program = desc(tmp_path, ops=[{"type": b"f", "attrs": [{"name": b"op_role", "type": 0, "int": role}]}])
    assert program.blocks[0].operators[0].phase == phase


def test_a_file_from_before_op_role_has_phases_too(tmp_path):
    slots = [(b"mul", b"Out", b"y"), (b"fill_constant", b"Out", b"y@GRAD"), (b"sgd", b"ParamOut", b"w")]
    ops = [{"type": type_, "outputs": [{"name": slot, "variables": [name]}]} for type_, slot, name in slots]
    assert [op.phase for op in desc(tmp_path, ops=ops).blocks[0].operators] == ["forward", "backward", "optimizer"]


def test_a_desc_whose_second_byte_is_a_brace_is_not_taken_for_json(tmp_path):
    program = desc(tmp_path, ops=[{"type": b"x" * 106}])
    assert (tmp_path / "__model__").read_bytes().startswith(b"\n{")
    assert program.blocks[0].operators[0].type == "x" * 106


def pir(tmp_path, *ops):
    document = {"base_code": {"magic": "pir", "version": 4}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}
    (tmp_path / "model").write_text(json.dumps(document))
    return sw.Program.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"#": "0.a_f32", "VD": "-INF"}, -math.inf),
        ({"#": "0.a_c64", "D": [1, 2.0]}, 1 + 2j),
        ({"#": "1.a_scalar", "D": ["complex64", 1.0, 2.0]}, 1 + 2j),
        ({"#": "1.a_scalar", "D": ["int32", 3]}, 3),
        ({"#": "0.a_type", "D": {"#": "0.t_bf16"}}, "bfloat16"),
        ({"#": "1.a_place", "D": [2, 1, ""]}, "gpu:1"),
        ({"#": "0.a_array", "D": [{"#": "0.a_array", "D": [{"#": "0.a_str", "D": "a"}]}]}, [["a"]]),
        ({"#": "7.a_novel", "D": {"a": 1}}, "<unknown attribute type 7.a_novel>"),
    ],
)
def test_pir_attributes(tmp_path, entry, expected):
    program = pir(tmp_path, {"#": "1.f", "A": [{"N": "a", "AT": entry}]})
    assert program.blocks[0].operators[0].attributes == {"a": expected}


@pytest.mark.parametrize(
    ("type_", "expected"),
    [
        ({"#": "0.t_dtensor", "D": [{"#": "0.t_ui8"}, [-1], "NCHW", [[0, 2]], 0]}, ("dense", "uint8", (-1,), 1)),
        ({"#": "0.t_dtensor", "D": [{"#": "0.t_f4"}, [], "NCHW", [], 0]}, ("dense", "unknown(f4)", ())),
        ({"#": "1.t_dense_tensor_array", "D": [{"#": "0.t_f16"}, [2], "NCHW"]}, ("tensor_array", "float16", (2,))),
        ({"#": "1.t_selected_rows"}, ("selected_rows", "unknown")),
        ({"#": "2.t_stack"}, ("stack",)),
    ],
)
def test_pir_types(tmp_path, type_, expected):
    program = pir(tmp_path, {"#": "custom.f", "I": [{"%": 0}, {"%": 9}], "O": [{"%": 1, "TT": type_}]})
    assert variables(program)["%1"] == Variable("%1", *expected)
    assert "%1 = custom.f(%9)" in program.listing()


def test_a_damaged_pir_operator_is_named(tmp_path):
    with pytest.raises(ValueError, match='PIR program is damaged: expected a list under "I", found a str'):
        pir(tmp_path, {"#": "1.relu", "I": "x"})
