import importlib
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import sapwood as sw
from sapwood.program import Variable, dtypes
from tests.program.helpers import ONNX_DATA, variables


def graphs(graph, parent=-1, found=None):
    found = [] if found is None else found
    index = len(found)
    found.append((graph, parent))
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                graphs(attribute.g, index, found)
    return found


def check_agrees(program, model):
    for block, (graph, parent) in zip(program.blocks, graphs(model.graph), strict=True):
        assert block.parent == parent
        assert {v.name for v in block.variables if v.persistable} == {tensor.name for tensor in graph.initializer}
        assert block.results == tuple(value.name for value in graph.output)
        for operator, node in zip(block.operators, graph.node, strict=True):
            assert operator.type == node.op_type
            assert (operator.reads, operator.writes) == ([*filter(None, node.input)], [*filter(None, node.output)])
            assert list(operator.attributes) == [attribute.name for attribute in node.attribute]
            for attribute in node.attribute:
                if attribute.type in (attribute.INT, attribute.INTS, attribute.FLOAT, attribute.FLOATS):
                    assert operator.attributes[attribute.name] == helper.get_attribute_value(attribute)
        declared = variables(program, block.index)
        for tensor in graph.initializer:
            assert declared[tensor.name].shape == tuple(tensor.dims)


def loaded(tmp_path, model):
    (tmp_path / "model").write_bytes(model.SerializeToString())
    return sw.Program.load(tmp_path / "model")


def model_of(nodes, inputs=(), **graph):
    return helper.make_model(helper.make_graph(nodes, "graph", list(inputs), [], **graph))


def test_agrees_with_onnx_on_the_models_that_it_ships():
    paths = sorted(ONNX_DATA.rglob("*.onnx"))
    assert len(paths) > 20
    for path in paths:
        check_agrees(sw.Program.load(path), onnx.load(path))


@pytest.mark.parametrize("operator", ["If", "Loop", "Scan"])
def test_agrees_with_onnx_on_its_control_flow_cases(tmp_path, operator):
    from onnx.backend.test.case import node

    with warnings.catch_warnings(action="ignore"):  # importing a module of cases generates them
        importlib.import_module(f"{node.__name__}.{'if_' if operator == 'If' else operator.lower()}")
    models = [case.model for case in node._NodeTestCases if case.model.graph.node[0].op_type == operator]
    assert len(models) > 1
    for model in models:
        program = loaded(tmp_path, model)
        check_agrees(program, model)
        assert program.blocks[0].operators[0].blocks[0] == 1
        assert 'label="block 1"' in program.to_dot()


def test_dtype_names_cover_onnxs():
    aliases = {"FLOAT": "float32", "DOUBLE": "float64"}
    expected = {number: aliases.get(name, name.lower()) for name, number in TensorProto.DataType.items() if number}
    assert {number: dtypes.ONNX.get(number, "").replace("_", "") for number in expected} == expected


def test_external_weights_are_not_opened(tmp_path):
    weight = numpy_helper.from_array(np.ones((2, 3), np.float16), "w")
    model = model_of([helper.make_node("Constant", [], ["c"], value=weight)], initializer=[weight])
    onnx.save(model, tmp_path / "m", save_as_external_data=True, size_threshold=0, convert_attribute=True, location="w")
    (tmp_path / "w").unlink()
    program = sw.Program.load(tmp_path / "m")
    assert variables(program)["w"] == Variable("w", "dense", "float16", (2, 3), persistable=True, role="parameter")
    assert "c = <float16[2, 3]>" in program.listing()


def test_types(tmp_path):
    odd = helper.make_tensor_value_info("odd", TensorProto.FLOAT, None)
    odd.type.tensor_type.elem_type = 999
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.BFLOAT16, ["batch", None, 0]),
        helper.make_tensor_sequence_value_info("s", TensorProto.INT8, [2]),
        odd,
    ]
    assert [(v.kind, v.dtype, v.shape) for v in loaded(tmp_path, model_of([], inputs)).blocks[0].variables] == [
        ("dense", "bfloat16", ("batch", -1, 0)),
        ("sequence", "int8", (2,)),
        ("dense", "unknown", None),
    ]


def test_slots_constants_dtypes_and_modules_in_the_listing(tmp_path):
    nodes = [
        helper.make_node("Constant", [], ["top"], value=numpy_helper.from_array(np.array(6, np.float32))),
        helper.make_node("Clip", ["x", "", "top"], ["y"], name="/encoder/act/Clip"),
        helper.make_node("Concat", ["x", "y"], ["z"], axis=0),
        helper.make_node("Cast", ["z"], ["i"], to=TensorProto.INT64),
        helper.make_node("Mine", ["i", "z"], ["o"], domain="org.example", mode="a b"),
    ]
    assert [" ".join(line.split()) for line in loaded(tmp_path, model_of(nodes)).listing().splitlines()[-5:]] == [
        "top = 6.0 [shape=[], dtype=float32]",
        "y = Clip(input=x, max=top) # encoder.act",
        "z = Concat(inputs=[x, y]) [axis=0]",
        "i = Cast(input=z) [to=int64]",
        'o = Mine(i, z) [mode="a b"]',
    ]


@pytest.mark.parametrize(("levels", "readable"), [(30, True), (33, False), (300, False)])
def test_nesting_limit(tmp_path, levels, readable):
    model = model_of([])
    graph = model.graph
    for _ in range(levels):
        graph = graph.node.add(op_type="Loop").attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.name = "body"
    if readable:
        assert len(loaded(tmp_path, model).blocks) == levels + 1
    else:
        with pytest.raises(ValueError, match="limit of 32 levels"):
            loaded(tmp_path, model)
