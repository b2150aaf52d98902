"""The one record that every source makes and every rendering reads.

Sources and renderings import this module, so the methods of `Program` import them only when called.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from sapwood._files import PathLike, atomic_write
from sapwood.program.render.view import Patterns, View, compiled

if TYPE_CHECKING:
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


@dataclass(frozen=True, repr=False)
class Program:
    """A training step or a model as plain data: blocks of variables and operators, and no tensors.

    >>> relu = Operator("relu", {"X": ("x",)}, {"Out": ("y",)})
    >>> Program((Block(0, operators=(relu,)),), source="paddle")
    <Program from paddle: 1 block, 1 operator>
    """

    blocks: tuple[Block, ...]
    source: str = UNKNOWN

    def __post_init__(self) -> None:
        _check_blocks(self.blocks)

    @staticmethod
    def load(path: PathLike) -> "Program":
        """Read a saved program, an ONNX model or a Paddle program. The content tells which it is."""
        from sapwood.program.formats import load

        return load(path)

    @staticmethod
    def from_torch(program: "torch.export.ExportedProgram | torch.fx.GraphModule") -> "Program":
        """Describe what `torch.export.export` or an FX tracer made."""
        from sapwood.program.export import from_torch

        return from_torch(program)

    @staticmethod
    def from_json(text: str) -> "Program":
        """The reverse of `to_json`."""
        from sapwood.program import saved

        return saved.read(saved.parse_json(text))

    def to_json(self) -> str:
        """The text of a saved program."""
        from sapwood.program import saved

        return saved.write(self)

    def save(self, path: PathLike) -> None:
        """Write the program as versioned JSON, for `Program.load`."""
        with atomic_write(path) as file:
            file.write(self.to_json().encode())

    def listing(self, *, backward: bool = False, block: int | None = None) -> str:
        """The program as pseudo-code. `backward` adds gradients and the backward and optimizer operators."""
        from sapwood.program.listing import listing

        return listing(self, backward=backward, block=block)

    def to_dot(
        self, *, highlight: Patterns = (), depth: int | None = None, backward: bool = False, block: int | None = None
    ) -> str:
        """The drawing in Graphviz's DOT language. The options are those of `draw`."""
        from sapwood.program.render.drawing import to_dot

        return to_dot(self, View(compiled(highlight), depth, backward, block))

    def draw(
        self,
        path: PathLike,
        *,
        highlight: Patterns = (),
        depth: int | None = None,
        backward: bool = False,
        block: int | None = None,
    ) -> None:
        """Draw the program as .svg, .png, .pdf, .dot or an .html page.

        `highlight` holds regular expressions, searched in operator types, variable names and module names.
        `depth` folds each module that many levels down into one box; without it, a large program folds by itself.
        """
        from sapwood.program.render.drawing import draw

        draw(self, path, View(compiled(highlight), depth, backward, block))

    def _repr_svg_(self) -> str | None:
        from sapwood.program.render.drawing import notebook_svg

        return notebook_svg(self)

    def __repr__(self) -> str:
        operators = sum(len(block.operators) for block in self.blocks)
        return f"<Program from {self.source}: {counted(len(self.blocks), 'block')}, {counted(operators, 'operator')}>"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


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


def _check_blocks(blocks: tuple[Block, ...]) -> None:
    if not blocks:
        raise ValueError("expected at least one block, found none")
    depths = {-1: -1}
    for index, block in enumerate(blocks):
        if block.index != index:
            raise ValueError(f"expected block {index} next, found block {block.index}")
        if block.parent not in depths:
            raise ValueError(f"expected -1 or an earlier block as the parent of block {index}, found {block.parent}")
        depths[index] = depths[block.parent] + 1
        check_nesting(depths[index], "blocks")
        for operator in block.operators:
            for body in operator.blocks:
                if not 0 <= body < len(blocks):
                    raise ValueError(f"truncated or damaged: block {index} runs block {body}, which is missing")
