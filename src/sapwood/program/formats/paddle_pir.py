"""PaddlePaddle's PIR JSON, the default since Paddle 3, read without Paddle."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from sapwood.program.formats.paddle_desc import phase_of_role
from sapwood.program.formats.stacks import scope_module, source_line
from sapwood.program.record import (
    UNKNOWN,
    Block,
    Operator,
    Phase,
    Record,
    Role,
    Slots,
    Variable,
    attribute,
    check_nesting,
)
from sapwood.tree.paths import kind

T = TypeVar("T")

_DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op", "4": "pd_dist"}
_KINDS = {
    "dtensor": "dense",
    "dense_tensor_array": "tensor_array",
    "selected_rows": "selected_rows",
    "sparse_coo_tensor": "sparse_coo",
    "sparse_csr_tensor": "sparse_csr",
}
_DTYPES = {
    **{f"{short}{bits}": f"{long}{bits}" for short, long in [("i", "int"), ("ui", "uint")] for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bool": "bool",
    "bf16": "bfloat16",
    "c64": "complex64",
    "c128": "complex128",
}
_PLAIN_ATTRIBUTES = {"bool", "i32", "i64", "f32", "f64", "str", "index", "tensorname", "intarray", "dtype", "layout"}
_PLACES = {0: "undefined", 1: "cpu", 2: "gpu", 3: "pinned", 4: "xpu", 9: "custom"}
_OPTIMIZER_NAMES = """
    adadelta adagrad adam adamax adamw asgd decayed_adagrad dgc_momentum dpsgd ftrl fused_adam lamb lars_momentum
    merged_adam merged_momentum momentum nadam radam rmsprop rprop sgd
"""
_OPTIMIZERS = {f"pd_op.{name}" for name in _OPTIMIZER_NAMES.split()}
_FILLS = {"pd_op.full", "pd_op.full_like", "pd_op.full_int_array", "builtin.combine"}
_NOT_GIVEN = 0  # as the id of an operand


@dataclass
class _Reading:
    blocks: dict[int, Block] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    indices: "itertools.count[int]" = field(default_factory=itertools.count)


def is_pir(document: Any) -> bool:
    match document:
        case {"base_code": {"magic": "pir"}}:
            return True
    return False


def read_pir(document: dict[str, Any]) -> Record:
    reading = _Reading()
    _regions(_get(document, "program", dict), reading, parent=-1, depth=0)
    return Record(_with_phases([reading.blocks[index] for index in sorted(reading.blocks)]), "paddle")


def _get(holder: Any, key: str, expected: type[T], default: T | None = None) -> T:
    value = holder.get(key, default) if isinstance(holder, dict) else None
    if not isinstance(value, expected):
        found = "none" if value is None else kind(type(value))
        raise ValueError(f'the PIR program is damaged: expected {kind(expected)} under "{key}", found {found}')
    return value


def _regions(owner: Any, reading: _Reading, parent: int, depth: int) -> tuple[int, ...]:
    """Read the blocks in the regions of `owner`, and give their indices."""
    indices = []
    for region in _get(owner, "regions", list, []):
        for block in _get(region, "blocks", list):
            check_nesting(depth, "blocks")
            index = next(reading.indices)
            arguments = [(_get(argument, "#", int), argument) for argument in _get(block, "args", list, [])]
            variables = [_declare(reading, id, f"%arg{abs(id)}", value, role="input") for id, value in arguments]
            operators = [_operator(op, reading, variables, index, depth) for op in _get(block, "ops", list)]
            reading.blocks[index] = Block(index, parent, tuple(variables), tuple(operators))
            indices.append(index)
    return tuple(indices)


def _operator(op: Any, reading: _Reading, variables: list[Variable], block: int, depth: int) -> Operator:
    """Read one operator, and add its results to `variables`."""
    dialect, dot, name = _get(op, "#", str).partition(".")
    if (dialect, dot) == ("p", ""):
        variables.append(parameter := _parameter(op, reading))
        return Operator("builtin.parameter", {}, {"0": (parameter.name,)})
    type_ = _DIALECTS.get(dialect, dialect) + dot + name
    attributes = _attributes(_get(op, "A", list, []))
    operands = [_get(operand, "%", int) for operand in _get(op, "I", list, [])]
    inputs: Slots = {
        str(slot): (reading.names.get(id, f"%{id}"),) for slot, id in enumerate(operands) if id != _NOT_GIVEN
    }
    bodies = _regions(op, reading, block, depth + 1)

    persistable = _attributes(_get(op, "OA", list, [])).get("persistable")
    named = attributes.get("name") if type_ in ("pd_op.data", "pd_op.feed", "pd_op.fetch") else None
    outputs: Slots = {}
    for slot, result in enumerate(_get(op, "O", list, [])):
        if _get(_get(result, "TT", dict), "#", str) == "NULL":
            continue
        id = _get(result, "%", int)
        # An unnamed result that is marked persistable is a parameter written in place, not another parameter.
        keeps = bool(named) and isinstance(persistable, list) and persistable[slot : slot + 1] == [True]
        role: Role | None = None if not named or type_ == "pd_op.fetch" else "buffer" if keeps else "input"
        variables.append(_declare(reading, id, str(named or f"%{id}"), result, keeps and role is not None, role))
        outputs[str(slot)] = (variables[-1].name,)

    file, line = source_line(attributes.get("op_callstack"))
    module = scope_module(attributes.get("struct_name"))
    return Operator(type_, inputs, outputs, attributes, module=module, file=file, line=line, blocks=bodies)


def _parameter(op: Any, reading: _Reading) -> Variable:
    match _get(op, "A", list), _get(op, "OA", list, []):
        case [_, _, _, str(name), *_], flags:
            result = _get(op, "O", dict)
            role: Role = "buffer" if flags[2:3] == [0] else "parameter"
            return _declare(reading, _get(result, "%", int), name, result, flags[:1] != [0], role)
    raise ValueError('the PIR program is damaged: expected a parameter\'s name as the fourth item of "A"')


def _declare(
    reading: _Reading, id: int, name: str, value: Any, persistable: bool = False, role: Role | None = None
) -> Variable:
    reading.names[id] = name
    type_ = _get(value, "TT", dict)
    tag = _get(type_, "#", str).partition(".t_")[2]
    if tag not in _KINDS:
        return Variable(name, {"vec": "vector", "": UNKNOWN}.get(tag, tag), persistable=persistable, role=role)
    match type_.get("D"):
        case [element, list(dims), *rest] if all(type(size) is int for size in dims):
            lod_level = len(rest[1]) if tag == "dtensor" and rest[1:] and isinstance(rest[1], list) else 0
            return Variable(name, _KINDS[tag], _dtype(element), tuple(dims), lod_level, persistable, role)
    return Variable(name, _KINDS[tag], UNKNOWN, persistable=persistable, role=role)


def _dtype(type_: Any) -> str:
    tag = _get(type_, "#", str).partition(".t_")[2]
    return _DTYPES.get(tag) or f"{UNKNOWN}({tag})"


def _attributes(entries: list[Any]) -> dict[str, Any]:
    return {_get(entry, "N", str): attribute(_value(_get(entry, "AT", dict), 0)) for entry in entries}


def _value(entry: Any, depth: int) -> object:
    tag = _get(entry, "#", str)
    match tag.partition(".a_")[2], entry.get("D"):
        case "f32" | "f64", None if entry.get("VD") in ("NaN", "INF", "-INF"):
            return float(entry["VD"])
        case "array", list(items):
            check_nesting(depth + 1, "the lists of an attribute")
            return [_value(item, depth + 1) for item in items]
        case ("c64" | "c128", [real, imaginary]) | ("scalar", [_, real, imaginary]):
            with contextlib.suppress(TypeError, OverflowError):
                return complex(real, imaginary)
        case "scalar", [_, int() | float() | str() as value]:
            return value
        case "type", dict(type_):
            return _dtype(type_)
        case "place", [int(place), int(device), *_]:
            return _PLACES.get(place, UNKNOWN) + (f":{device}" if place > 1 else "")
        case name, int() | float() | str() | list() as value if name in _PLAIN_ATTRIBUTES:
            return value
    return f"<unknown attribute type {tag}>"


def _with_phases(blocks: list[Block]) -> tuple[Block, ...]:
    """PIR seldom records phases: work them out from the operators' names and from the data that flows between them."""
    made_in: dict[str, Phase] = {}
    phases: dict[int, list[Phase]] = {}
    phase_of_body: dict[int, Phase] = {}

    def visit(block: Block, around: Phase) -> None:
        own = phases[block.index] = []
        for op in block.operators:
            inherited = {around, *(made_in.get(name, "forward") for name in op.reads)}
            phase = phase_of_role(op.attributes.get("op_role")) or _phase(op.type, inherited)
            for body in op.blocks:
                visit(blocks[body], phase)
            if phase == "forward" and any("backward" in phases[body] for body in op.blocks):
                phase = "backward"  # the gradient of control flow is more control flow
            phase_of_body.update(dict.fromkeys(op.blocks, phase))
            made_in.update(dict.fromkeys(op.writes, phase))
            own.append(phase)

    for block in blocks:
        if block.parent == -1:
            visit(block, "forward")
    return tuple(_phased(block, phases[block.index], phase_of_body.get(block.index, "forward")) for block in blocks)


def _phase(type_: str, inherited: set[Phase]) -> Phase:
    if type_.removesuffix("_") in _OPTIMIZERS or "optimizer" in inherited:
        return "optimizer"
    return "backward" if type_.removesuffix("_").endswith("_grad") or "backward" in inherited else "forward"


def _phased(block: Block, phases: list[Phase], around: Phase) -> Block:
    """`block` with its phases. A constant takes that of its first reader, so the seed of the gradient is backward."""
    first_read_in: dict[str, Phase] = {}
    operators = []
    for op, phase in zip(reversed(block.operators), reversed(phases), strict=True):
        if phase == "forward" and "op_role" not in op.attributes:
            seeds = op.type in _FILLS and op.writes
            phase = first_read_in.get(op.writes[0], around) if seeds else around
        first_read_in.update(dict.fromkeys(op.reads, phase))
        operators.append(replace(op, phase=phase))
    gradients = {name for op in operators if op.phase == "backward" for name in op.writes}
    variables = (replace(v, role="gradient") if v.name in gradients and not v.role else v for v in block.variables)
    return replace(block, variables=tuple(variables), operators=tuple(reversed(operators)))
