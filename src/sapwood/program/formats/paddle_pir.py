"""PaddlePaddle's PIR JSON, the default since Paddle 3, read without Paddle."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from sapwood.program.formats.common import begin_block, source_line
from sapwood.program.formats.paddle_desc import phase_of_role, scope_module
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


def read_pir(document: dict[str, Any]) -> Record:
    reader = _Reader()
    roots = reader.regions(_get(document, "program", dict), -1)
    return Record(_with_phases(reader.blocks, roots), "paddle")


def _get(holder: Any, key: str, expected: type[T], default: T | None = None) -> T:
    value = holder.get(key, default) if isinstance(holder, dict) else None
    if not isinstance(value, expected):
        found = "none" if value is None else kind(type(value))
        raise ValueError(f'the PIR program is damaged: expected {kind(expected)} under "{key}", found {found}')
    return value


class _Reader:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.names: dict[int, str] = {}

    def regions(self, owner: Any, parent: int) -> tuple[int, ...]:
        """Read the blocks in the regions of `owner`, and give their indices."""
        regions = _get(owner, "regions", list, [])
        return tuple(self._block(block, parent) for region in regions for block in _get(region, "blocks", list))

    def _block(self, block: Any, parent: int) -> int:
        index = begin_block(self.blocks, parent)
        arguments = [(_get(argument, "#", int), argument) for argument in _get(block, "args", list, [])]
        variables = [self._declare(id, f"%arg{abs(id)}", value, "input") for id, value in arguments]
        operators = [self._operator(op, variables, index) for op in _get(block, "ops", list)]
        self.blocks[index] = Block(index, parent, tuple(variables), tuple(operators))
        return index

    def _operator(self, op: Any, variables: list[Variable], block: int) -> Operator:
        """Read one operator, and add its results to `variables`."""
        dialect, dot, name = _get(op, "#", str).partition(".")
        if (dialect, dot) == ("p", ""):
            variables.append(parameter := self._parameter(op))
            return Operator("builtin.parameter", {}, {"0": (parameter.name,)})
        type_ = _DIALECTS.get(dialect, dialect) + dot + name
        attributes = _attributes(_get(op, "A", list, []))
        operands = [_get(operand, "%", int) for operand in _get(op, "I", list, [])]
        given = {str(slot): id for slot, id in enumerate(operands) if id}  # 0 stands for an operand that is left out
        inputs: Slots = {slot: (self.names.get(id, f"%{id}"),) for slot, id in given.items()}
        bodies = self.regions(op, block)

        persistable = _attributes(_get(op, "OA", list, [])).get("persistable")
        named = attributes.get("name") if type_ in ("pd_op.data", "pd_op.feed", "pd_op.fetch") else None
        outputs: Slots = {}
        for slot, result in enumerate(_get(op, "O", list, [])):
            if _get(_get(result, "TT", dict), "#", str) == "NULL":
                continue
            id = _get(result, "%", int)
            # An unnamed result that is marked persistable is a parameter written in place, not another parameter.
            keeps = isinstance(persistable, list) and persistable[slot : slot + 1] == [True]
            role: Role | None = None if not named or type_ == "pd_op.fetch" else "buffer" if keeps else "input"
            variables.append(self._declare(id, str(named or f"%{id}"), result, role, role == "buffer"))
            outputs[str(slot)] = (variables[-1].name,)

        file, line = source_line(attributes.get("op_callstack"))
        module = scope_module(attributes.get("struct_name"))
        return Operator(type_, inputs, outputs, attributes, module=module, file=file, line=line, blocks=bodies)

    def _parameter(self, op: Any) -> Variable:
        match _get(op, "A", list), _get(op, "OA", list, []):
            case [_, _, _, str(name), *_], flags:
                result = _get(op, "O", dict)
                role: Role = "buffer" if flags[2:3] == [0] else "parameter"
                return self._declare(_get(result, "%", int), name, result, role, flags[:1] != [0])
        raise ValueError('the PIR program is damaged: expected a parameter\'s name as the fourth item of "A"')

    def _declare(self, id: int, name: str, value: Any, role: Role | None, persistable: bool = False) -> Variable:
        self.names[id] = name
        return Variable(name, *_type(_get(value, "TT", dict)), persistable, role)


def _type(type_: Any) -> tuple[str, str | None, tuple[int, ...] | None, int]:
    """Kind, dtype, shape and LoD level."""
    tag = _get(type_, "#", str).partition(".t_")[2]
    if tag not in _KINDS:
        return {"vec": "vector", "": UNKNOWN}.get(tag, tag), None, None, 0
    match type_.get("D"):
        case [element, list(dims), *rest] if all(type(size) is int for size in dims):
            lod_level = len(rest[1]) if tag == "dtensor" and rest[1:] and isinstance(rest[1], list) else 0
            return _KINDS[tag], _dtype(element), tuple(dims), lod_level
    return _KINDS[tag], UNKNOWN, None, 0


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


def _with_phases(blocks: list[Block], roots: tuple[int, ...]) -> tuple[Block, ...]:
    """PIR seldom records phases: work them out from the operators' names and from the data that flows between them."""
    made_in: dict[str, Phase] = {}

    def phases_of(block: Block, around: Phase) -> Iterator[Phase]:
        for op in block.operators:
            inherited = {around, *(made_in.get(name, "forward") for name in op.reads)}
            phase = phase_of_role(op.attributes.get("op_role")) or _phase(op.type, inherited)
            bodies = {body: list(phases_of(blocks[body], phase)) for body in op.blocks}
            if phase == "forward" and any("backward" in phases for phases in bodies.values()):
                phase = "backward"  # the gradient of control flow is more control flow
            for body, phases in bodies.items():
                blocks[body] = _phased(blocks[body], phases, phase)
            made_in.update(dict.fromkeys(op.writes, phase))
            yield phase

    for root in roots:
        blocks[root] = _phased(blocks[root], list(phases_of(blocks[root], "forward")), "forward")
    return tuple(blocks)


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
