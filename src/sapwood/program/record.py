"""The one record that every source makes and every rendering reads. It is data: nothing here reads or renders."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

MAX_NESTING = 32
"""How deep blocks may lie inside blocks, and lists inside an attribute."""

UNKNOWN = "unknown"
UNTYPED = "untyped"
"""The kind of a variable whose source says nothing about it."""

Phase = Literal["forward", "backward", "optimizer"]
Role = Literal["input", "parameter", "buffer", "gradient", "state", "constant"]
Slots = dict[str, tuple[str, ...]]


@dataclass(frozen=True, slots=True)
class Variable:
    """A named value. A size in `shape` is -1 when unknown and a string when symbolic.

    `dtype` and `shape` are None where the source gives none, and `role` is None for an intermediate result.
    """

    name: str
    kind: str = "dense"
    dtype: str | None = None
    shape: tuple[int | str, ...] | None = None
    lod_level: int = 0
    persistable: bool = False
    role: Role | None = None


@dataclass(frozen=True, slots=True)
class Operator:
    """One call. `inputs` and `outputs` give the names of the variables in each slot; `blocks`, the bodies it runs.

    An attribute is None, a bool, a number, a string, or a list of these.
    """

    type: str
    inputs: Slots = field(default_factory=dict)
    outputs: Slots = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    is_target: bool = False
    phase: Phase = "forward"
    module: str | None = None
    file: str | None = None
    line: int | None = None
    blocks: tuple[int, ...] = ()
    name: str | None = None
    """Its own name, where the source gives one, as ONNX does."""

    @property
    def reads(self) -> list[str]:
        """The names in all input slots."""
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        """The names in all output slots."""
        return [name for names in self.outputs.values() for name in names]


@dataclass(frozen=True, slots=True)
class Block:
    """Operators in the order they run. They may also use the variables of the blocks around this one."""

    index: int
    parent: int = -1
    variables: tuple[Variable, ...] = ()
    operators: tuple[Operator, ...] = ()
    results: tuple[str, ...] = ()


@dataclass(frozen=True)
class Record:
    """Blocks in the order of their indices, each after its parent, and the kind of source that they came from."""

    blocks: tuple[Block, ...]
    source: str = UNKNOWN
    file: str | None = field(default=None, compare=False)
    """The name of the file that it was loaded from. It is not saved."""

    def __post_init__(self) -> None:
        if not self.blocks:
            raise ValueError("expected at least one block, found none")
        depths = {-1: -1}
        for index, block in enumerate(self.blocks):
            if block.index != index:
                raise ValueError(f"expected block {index} next, found block {block.index}")
            if block.parent not in depths:
                raise ValueError(
                    f"expected -1 or an earlier block as the parent of block {index}, found {block.parent}"
                )
            depths[index] = depths[block.parent] + 1
            check_nesting(depths[index], "blocks")
            for operator in block.operators:
                for body in operator.blocks:
                    if not 0 <= body < len(self.blocks):
                        raise ValueError(f"truncated or damaged: block {index} runs block {body}, which is missing")


def described(tensor: torch.Tensor) -> Variable:
    """The kind, dtype and shape of a real or fake tensor, without a name."""
    if tensor.is_nested:
        return Variable("", "nested", attribute(tensor.dtype))
    kind = "dense" if tensor.layout == torch.strided else attribute(tensor.layout).strip("_")
    return Variable("", kind, attribute(tensor.dtype), tuple(n if type(n) is int else str(n) for n in tensor.size()))


def check_nesting(depth: int, what: str) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"{what} are nested deeper than the limit of {MAX_NESTING} levels")


def attribute(value: object, depth: int = 0) -> Any:
    """`value` as an operator's attribute: numbers stay, sequences become lists, and the rest becomes text.

    >>> attribute((1, [2.5, None], b"same", slice(2)))
    [1, [2.5, None], 'same', 'slice(None, 2, None)']
    """
    if value is None or type(value) in (bool, int, str, complex):
        return value
    if isinstance(value, float):
        return math.nan if math.isnan(value) else float(value)  # one NaN object, so that equal records compare equal
    if isinstance(value, list | tuple):
        check_nesting(depth + 1, "the lists of an attribute")
        return [attribute(item, depth + 1) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).removeprefix("torch.")
