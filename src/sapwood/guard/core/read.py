"""A core: one file with everything that a failed step needs to fail again."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sapwood._files import PathLike
from sapwood._loop.training import Training
from sapwood._state import encoding
from sapwood._state import file as stored
from sapwood._text import printable
from sapwood.guard.core import contents
from sapwood.guard.core.rerun import rerun
from sapwood.guard.core.restore import restore_into
from sapwood.guard.finding import Finding
from sapwood.guard.history import steps
from sapwood.program import Program


@dataclass(frozen=True, repr=False)
class Core:
    """A failed step, read from its file onto the CPU. Reading runs no code and needs none of the user's.

    `program` is the traced step, empty if there was no trace, and `way` has the positions of its operators from the
    origin to the damage. `sources` has the lines around the finding's, by file and number.
    """

    path: str
    finding: Finding
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    program: Program
    way: tuple[int, ...]
    sources: dict[str, dict[int, str]]
    versions: dict[str, str]
    contents: dict[str, Any] = field(compare=False)
    """All that the file holds, by the keys of its format."""

    @staticmethod
    def load(path: PathLike) -> "Core":
        """Read a core. A foreign, damaged or newer file is a ValueError."""
        name = os.fspath(path)
        content = stored.read(path, contents.KIND, contents.VERSION)
        try:
            content = contents.DEFAULTS | encoding.decode(content)
            known = {f.name for f in dataclasses.fields(Finding)}
            finding = Finding(
                **{k: v for k, v in content["finding"].items() if k in known}, core_path=contents.location(name)
            )
            program = Program.from_json(content["program"])
            parts = tuple(content["way"]), content["sources"], content["versions"], content
            return Core(name, finding, tuple(content["args"]), dict(content["kwargs"]), program, *parts)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"{printable(name)} is damaged: a core's part is missing or wrong ({error!r})") from error

    def __repr__(self) -> str:
        return f"<Core {self.path}: {self.finding.headline}>"

    @property
    def operator(self) -> str | None:
        """The operator that made the value, as torch names it: `aten.div.Tensor` in the backward of sqrt."""
        return (self.contents["origin"] or {}).get("operator")

    @property
    def origin_inputs(self) -> dict[str, Any]:
        """That operator's arguments by name, as they were before it ran."""
        return dict((self.contents["origin"] or {}).get("named", {}))

    @property
    def forward_inputs(self) -> dict[str, Any]:
        """For an origin in the backward pass, the input of the forward call, if autograd kept it."""
        return dict(self.contents["forward_inputs"])

    @property
    def history(self) -> list[steps.Step]:
        """The steps that led up to this one, as `guard.history` had them."""
        try:
            return steps.from_text(self.contents["history"])
        except (KeyError, TypeError, IndexError, ValueError) as error:
            raise ValueError(f"{printable(self.path)} is damaged: its history cannot be read ({error!r})") from error

    def restore(
        self, model: nn.Module | Sequence[nn.Module], optimizer: Optimizer | Sequence[Optimizer] | None = None
    ) -> None:
        """Load the weights, buffers, optimizer state and random state with which the step failed."""
        restore_into(Training.of(model, optimizer), self.contents, printable(self.path))

    def rerun_op(self) -> Any:
        """Run the origin alone, on copies of its recorded inputs, and return its outputs.

        It runs on the device that it ran on, if this machine has one, and otherwise on the CPU.
        What it writes in place and does not return, such as BatchNorm's statistics, comes after them.
        """
        return rerun(self.contents["origin"], printable(self.path))
