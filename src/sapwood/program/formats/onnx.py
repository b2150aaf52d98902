"""ONNX models. Weights kept in other files are never opened."""

import contextlib
import math
import re
from typing import Any

from sapwood.program import dtypes
from sapwood.program.formats.common import begin_block, source_line
from sapwood.program.record import MAX_NESTING, UNKNOWN, UNTYPED, Block, Operator, Record, Slots, Variable, attribute

_MAX_SHOWN_ELEMENTS = 64
_NO_TYPE = UNTYPED, None, None
_KINDS = {"tensor_type": "dense", "sparse_tensor_type": "sparse_coo"}


def read_onnx(content: bytes) -> Record:
    import onnx
    from google.protobuf.message import DecodeError

    problem = (
        f"it starts like an ONNX model, but is truncated, damaged, or nested past the limit of {MAX_NESTING} levels"
    )
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ValueError(problem) from None
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        missing = "operator set" if model.HasField("graph") else "graph"
        raise ValueError(
            f"it starts like an ONNX model, but has no {missing}: it is truncated, or another kind of file"
        )
    blocks: list[Block] = []
    _graph(model.graph, -1, blocks, {_domain(opset.domain): opset.version for opset in model.opset_import})
    return Record(tuple(blocks), "onnx")


def _domain(name: str | bytes) -> str:
    return "" if name == "ai.onnx" else str(attribute(name))


def _graph(graph: Any, parent: int, blocks: list[Block], opsets: dict[str, int]) -> int:
    """Add a graph and the graphs inside it to `blocks`, and give its index."""
    index = begin_block(blocks, parent)
    operators = tuple(_operator(node, index, blocks, opsets) for node in graph.node)

    types = {attribute(value.name): _type(value.type) for value in (*graph.value_info, *graph.output)}
    declared = [Variable(attribute(value.name), *_type(value.type), role="input") for value in graph.input]
    declared += [_weight(tensor, "dense", tensor.dims) for tensor in graph.initializer]
    declared += [_weight(sparse.values, "sparse_coo", sparse.dims) for sparse in graph.sparse_initializer]
    declared += [Variable(name, *types.get(name, _NO_TYPE)) for operator in operators for name in operator.writes]
    declared += [variable for node in graph.node if node.op_type == "Constant" for variable in _constant(node)]
    variables = {variable.name: variable for variable in declared}  # old models list their weights as inputs too

    results = tuple(attribute(value.name) for value in graph.output)
    blocks[index] = Block(index, parent, tuple(variables.values()), operators, results)
    return index


def _dtype(number: int) -> str:
    return dtypes.ONNX.get(number, UNKNOWN)


def _weight(tensor: Any, kind: str, dims: Any) -> Variable:
    return Variable(
        attribute(tensor.name), kind, _dtype(tensor.data_type), tuple(dims), persistable=True, role="parameter"
    )


def _constant(node: Any) -> list[Variable]:
    tensors = [attr.t for attr in node.attribute if attr.HasField("t")]
    return [
        Variable(attribute(name), "dense", _dtype(tensor.data_type), tuple(tensor.dims))
        for name, tensor in zip(node.output, tensors, strict=False)
    ]


def _type(type_: Any) -> tuple[str, str | None, tuple[int | str, ...] | None]:
    """Kind, dtype and shape. A container has the dtype and shape of its elements."""
    which = type_.WhichOneof("value")
    if which is None:
        return _NO_TYPE
    inner = getattr(type_, which)
    if which in _KINDS:
        sizes = (d.dim_value if d.HasField("dim_value") else attribute(d.dim_param) or -1 for d in inner.shape.dim)
        return _KINDS[which], _dtype(inner.elem_type), tuple(sizes) if inner.HasField("shape") else None
    element = getattr(inner, "elem_type", None) or getattr(inner, "value_type", None)
    return (which.removesuffix("_type"), *(_type(element)[1:] if element else (None, None)))


def _operator(node: Any, block: int, blocks: list[Block], opsets: dict[str, int]) -> Operator:
    attributes: dict[str, Any] = {}
    bodies: list[int] = []
    for attr in node.attribute:
        if graphs := [attr.g] if attr.HasField("g") else attr.graphs:
            indices = [_graph(graph, block, blocks, opsets) for graph in graphs]
            attributes[attribute(attr.name)] = indices[0] if attr.HasField("g") else indices
            bodies += indices
        else:
            attributes[attribute(attr.name)] = attribute(_value(attr))
    notes = {entry.key: attribute(entry.value) for entry in node.metadata_props}
    file, line = source_line(notes.get("pkg.torch.onnx.stack_trace") or attribute(node.doc_string))
    input_slots, output_slots = _slot_names(node, opsets)
    inputs, outputs = _slots(node.input, input_slots), _slots(node.output, output_slots)
    module = _module(attribute(node.name), notes.get("pkg.torch.onnx.name_scopes"))
    return Operator(
        type=attribute(node.op_type),
        inputs=inputs,
        outputs=outputs,
        attributes=attributes,
        module=module,
        file=file,
        line=line,
        blocks=tuple(bodies),
        name=attribute(node.name) or None,
    )


def _module(node_name: str, name_scopes: str | None) -> str | None:
    """The module that an exporter noted: in a list of scopes, or as a path in the node's name.

    >>> _module("node_7", "['', 'encoder', 'encoder.fc', 'linear']"), _module("/layer1/layer1.0/conv1/Conv", None)
    ('encoder.fc', 'layer1.0.conv1')
    """
    if name_scopes and len(scopes := re.findall(r"'([^']*)'", name_scopes)) > 1:
        return str(scopes[-2])
    parts = [part for part in node_name.split("/")[:-1] if part]
    # The items of a Sequential repeat its name.
    kept = [part for part, inner in zip(parts, [*parts[1:], ""], strict=False) if not inner.startswith(f"{part}.")]
    return ".".join(kept) or None


def _slot_names(node: Any, opsets: dict[str, int]) -> tuple[list[str], list[str]]:
    from onnx import defs

    domain = _domain(node.domain)
    try:
        schema = defs.get_schema(attribute(node.op_type), min(max(opsets.get(domain, 1), 1), 2**31 - 1), domain)
    except defs.SchemaError:  # an operator of the model's own
        return [], []
    return [slot.name for slot in schema.inputs], [slot.name for slot in schema.outputs]


def _slots(names: Any, slot_names: list[str]) -> Slots:
    """The last slot takes all names that are left. An empty name is an optional value that was not given."""
    slots: dict[str, list[str]] = {}
    for position, name in enumerate(names):
        if name:
            slot = slot_names[min(position, len(slot_names) - 1)] if slot_names else str(position)
            slots.setdefault(slot, []).append(attribute(name))
    return {slot: tuple(held) for slot, held in slots.items()}


def _value(attr: Any) -> object:
    if attr.type in (attr.FLOAT, attr.INT, attr.STRING):
        return {attr.FLOAT: attr.f, attr.INT: attr.i, attr.STRING: attr.s}[attr.type]
    if attr.type in (attr.FLOATS, attr.INTS, attr.STRINGS, attr.GRAPHS):
        return [*attr.floats, *attr.ints, *attr.strings]
    if attr.type in (attr.TENSOR, attr.TENSORS):
        return _tensor(attr.t) if attr.type == attr.TENSOR else list(map(_tensor, attr.tensors))
    if attr.type in (attr.SPARSE_TENSOR, attr.SPARSE_TENSORS):
        sparse = [attr.sparse_tensor] if attr.type == attr.SPARSE_TENSOR else attr.sparse_tensors
        return ", ".join(f"<sparse {_summary(tensor.values, tensor.dims)}>" for tensor in sparse)
    if attr.type in (attr.TYPE_PROTO, attr.TYPE_PROTOS):
        types = map(_type, [attr.tp] if attr.type == attr.TYPE_PROTO else attr.type_protos)
        return ", ".join(f"<{kind} {dtype or UNKNOWN}>" for kind, dtype, _ in types)
    return f"<unknown attribute type {attr.type}>"


def _summary(tensor: Any, dims: Any) -> str:
    return f"{_dtype(tensor.data_type)}{list(dims[:MAX_NESTING])}"


def _tensor(tensor: Any) -> object:
    """The values of a small tensor that the file itself holds; the dtype and shape of any other."""
    from onnx import numpy_helper

    small = len(tensor.dims) <= 8 and math.prod(max(size, 1) for size in tensor.dims) <= _MAX_SHOWN_ELEMENTS
    if small and tensor.data_location != tensor.EXTERNAL:
        with contextlib.suppress(ValueError, TypeError, KeyError, IndexError):  # data that fits no dtype or shape
            return numpy_helper.to_array(tensor).tolist()
    return f"<{_summary(tensor, tensor.dims)}>"
