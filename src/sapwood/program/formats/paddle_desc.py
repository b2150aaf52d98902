"""PaddlePaddle's ProgramDesc (`.pdmodel`, `__model__`), read without Paddle."""

from typing import Any

from sapwood.program import dtypes
from sapwood.program.formats.common import source_line
from sapwood.program.formats.paddle_schema import ATTRIBUTE_FIELDS, program_message
from sapwood.program.record import UNKNOWN, Block, Operator, Phase, Record, Role, Slots, Variable, attribute

_KINDS = {
    7: "dense",
    8: "selected_rows",
    9: "feed",
    10: "fetch",
    11: "step_scopes",
    12: "lod_rank_table",
    13: "tensor_array",
    14: "place_list",
    15: "reader",
    17: "raw",
    18: "tuple",
    25: "string",
    26: "strings",
    27: "vocab",
    28: "feed_list",
    30: "sparse_coo",
    31: "sparse_csr",
}
_BACKWARD, _OPTIMIZER, _LR_SCHEDULE = 1, 2, 16  # bits of `op_role`


def read_program_desc(content: bytes) -> Record:
    from google.protobuf.message import DecodeError

    try:
        program = program_message().FromString(content)
    except DecodeError:
        raise ValueError("it starts like a Paddle ProgramDesc, but is truncated or damaged") from None
    return Record(tuple(map(_block, program.blocks)), "paddle")


def _block(block: Any) -> Block:
    operators = tuple(map(_operator, block.ops))
    fed = {name for operator in operators if operator.type == "feed" for name in operator.writes}
    variables = tuple(_variable(variable, fed) for variable in block.vars)
    return Block(block.idx, block.parent_idx, variables, operators)


def _variable(variable: Any, fed: set[str]) -> Variable:
    name, kind = attribute(variable.name), _KINDS.get(variable.type.kind, UNKNOWN)
    dtype, shape, lod_level = None, None, 0
    if kind in variable.type.DESCRIPTOR.fields_by_name and variable.type.HasField(kind):
        tensor = getattr(variable.type, kind)
        if kind in ("dense", "tensor_array"):
            tensor, lod_level = tensor.tensor, tensor.lod_level
        dtype, shape = dtypes.PADDLE.get(tensor.data_type, UNKNOWN), tuple(tensor.dims)
    role: Role | None = None
    if "@GRAD" in name:
        role = "gradient"
    elif variable.is_parameter or (variable.persistable and dtype):  # older files do not say which are parameters
        role = "parameter" if variable.is_parameter or not variable.HasField("is_parameter") else "buffer"
    elif variable.need_check_feed or name in fed:
        role = "input"
    return Variable(name, kind, dtype, shape, lod_level, variable.persistable, role)


def _operator(op: Any) -> Operator:
    if not op.type:
        raise ValueError("the Paddle ProgramDesc is damaged: an operator has no type")
    name, outputs = attribute(op.type), _slots(op.outputs)
    attributes = {attribute(attr.name): _value(attr) for attr in op.attrs}
    bodies = [
        index
        for attr in op.attrs
        for index in {"block": [attr.block], "blocks": attr.blocks}.get(ATTRIBUTE_FIELDS.get(attr.type, ""), ())
    ]
    file, line = source_line(attributes.get("op_callstack"))
    phase = phase_of_role(attributes.get("op_role")) or _phase_from_names(name, op)
    module = scope_module(attributes.get("op_namescope"))
    return Operator(
        name, _slots(op.inputs), outputs, attributes, op.is_target, phase, module, file, line, tuple(bodies)
    )


def phase_of_role(role: object) -> Phase | None:
    """The phase that an `op_role` attribute gives, if the operator has one."""
    if not isinstance(role, int):
        return None
    return "optimizer" if role & (_OPTIMIZER | _LR_SCHEDULE) else "backward" if role & _BACKWARD else "forward"


def scope_module(scope: object) -> str | None:
    """A scope with slashes as a module's dotted name.

    >>> scope_module("/Sequential/Linear_1/"), scope_module("/")
    ('Sequential.Linear_1', None)
    """
    return scope.strip("/").replace("/", ".") or None if isinstance(scope, str) else None


def _phase_from_names(name: str, op: Any) -> Phase:
    """Files from before `op_role` tell the phase only by what an operator is called and what it writes."""
    if any(slot.name == b"ParamOut" for slot in op.outputs):
        return "optimizer"
    writes_gradient = any(b"@GRAD" in variable for slot in op.outputs for variable in slot.variables)
    return "backward" if writes_gradient or name.endswith("_grad") else "forward"


def _slots(slots: Any) -> Slots:
    return {attribute(slot.name): tuple(map(attribute, slot.variables)) for slot in slots}


def _value(attr: Any) -> Any:
    field = ATTRIBUTE_FIELDS.get(attr.type)
    if field is None:
        return f"<unknown attribute type {attr.type}>"
    value = getattr(attr, field)
    if field.startswith("scalar"):
        return attribute(_scalar(value) if field == "scalar" else list(map(_scalar, value)))
    return attribute(list(value) if field.endswith("s") else value)


def _scalar(scalar: Any) -> object:
    values = {
        1: scalar.boolean,
        2: scalar.long,
        3: scalar.float64,
        4: complex(scalar.complex.real, scalar.complex.imaginary),
    }
    return values.get(scalar.kind, f"<unknown scalar type {scalar.kind}>")
