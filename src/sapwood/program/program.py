"""The public face of a record: `Program`, whose methods read and render it, and `trace`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sapwood._files import PathLike, write_bytes
from sapwood._observe.mode import OperatorMode
from sapwood._observe.sites import Models
from sapwood._text import counted
from sapwood.program.formats import export, saved
from sapwood.program.formats.load import load
from sapwood.program.record import Record
from sapwood.program.render import drawing
from sapwood.program.render.dot import dot
from sapwood.program.render.listing import listing
from sapwood.program.render.picture import picture
from sapwood.program.render.view import Patterns, View, compiled
from sapwood.program.tracing.recorder import Recorder


@dataclass(frozen=True, repr=False)
class Program(Record):
    """A training step or a model as plain data: blocks of variables and operators, and no tensors.

    >>> from sapwood.program import Block, Operator
    >>> relu = Operator("relu", {"X": ("x",)}, {"Out": ("y",)})
    >>> Program((Block(0, operators=(relu,)),), source="paddle")
    <Program from paddle: 1 block, 1 operator>
    """

    @staticmethod
    def load(path: PathLike) -> "Program":
        """Read a saved program, an ONNX model or a Paddle program. The content tells which it is."""
        return _program(load(path))

    @staticmethod
    def from_torch(program: "torch.export.ExportedProgram | torch.fx.GraphModule") -> "Program":
        """Describe what `torch.export.export` or an FX tracer made."""
        return _program(export.from_torch(program))

    @staticmethod
    def from_json(text: str) -> "Program":
        """The reverse of `to_json`."""
        return _program(saved.read(saved.parse_json(text)))

    def to_json(self) -> str:
        """The text of a saved program."""
        return saved.write(self)

    def save(self, path: PathLike) -> None:
        """Write the program as versioned JSON, for `Program.load`."""
        write_bytes(path, self.to_json().encode())

    def listing(self, *, backward: bool = False, block: int | None = None) -> str:
        """The program as pseudo-code. `backward` adds gradients and the backward and optimizer operators."""
        return listing(self, View(backward=backward, block=block))

    def to_dot(
        self, *, highlight: Patterns = (), depth: int | None = None, backward: bool = False, block: int | None = None
    ) -> str:
        """The drawing in Graphviz's DOT language. The options are those of `draw`."""
        return dot(picture(self, View(compiled(highlight), depth, backward, block)))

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
        drawing.draw(self, path, View(compiled(highlight), depth, backward, block))

    def _repr_svg_(self) -> str | None:
        return drawing.notebook_svg(self)

    def __repr__(self) -> str:
        operators = sum(len(block.operators) for block in self.blocks)
        return f"<Program from {self.source}: {counted(len(self.blocks), 'block')}, {counted(operators, 'operator')}>"


def trace(
    fn: Callable[..., object],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    model: Models = None,
) -> Program:
    """Run `fn(*args, **kwargs)` once, for real, and record each operator: forward, backward and optimizer.

    Modules and weights are named from `model`, by default from the outermost modules that are called.

    >>> program = trace(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), (torch.ones(3, 4),))
    >>> [(operator.type, operator.module) for operator in program.blocks[0].operators[:3]]
    [('aten.t.default', '0'), ('aten.addmm.default', '0'), ('aten.relu.default', '1')]
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, found a {type(args).__name__}; for one, write (value,)")
    models = model if isinstance(model, list | tuple) else [model]
    if model is not None and not all(isinstance(each, nn.Module) for each in models):
        raise TypeError(f"model must be a torch.nn.Module, a list of them or None, found a {type(model).__name__}")
    kwargs = kwargs or {}
    recorder = Recorder(model, args, kwargs, fn)
    watcher = OperatorMode([recorder], model)
    recorder.roots = watcher.locator.roots
    try:
        with watcher:
            result = fn(*args, **kwargs)
        return _program(recorder.program(result))
    finally:
        recorder.close()


def _program(record: Record) -> Program:
    return Program(record.blocks, record.source, record.file)
