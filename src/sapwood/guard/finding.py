"""What the guard found, as plain data and as a report."""

import os
import pathlib
import shlex
from dataclasses import dataclass, field, replace
from typing import Literal

from sapwood._text import printable

Phase = Literal["input", "forward", "backward", "optimizer", "state"]
Weights = Literal["intact", "updated", "damaged"]


@dataclass(frozen=True)
class Finding:
    """One failed step. `str(finding)` is its report.

    Unless the fault was `reproduced`, no origin is claimed: `op`, `file`, `line` and `module` are None, and so is
    `phase`, except for an update that was seen to damage the weights. An `error` that is a mistake in the code has no
    `phase`, and may have its line from the live step alone, as a lack of memory does.
    """

    step: int
    rank: int = 0
    phase: Phase | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    leaf: str | None = None
    rows: list[int] | None = None
    weights: Weights = "intact"
    reproduced: bool = False

    # The parts of the report, as text.
    headline: str = ""
    origin: str | None = None
    source: tuple[str, ...] = ()
    because: str | None = None
    then: str | None = None
    samples: tuple[str, ...] = ()
    fix: str | None = None
    notes: tuple[str, ...] = ()
    core_path: pathlib.Path | str | None = field(default=None, compare=False)

    error: str | None = None
    """The name of the exception's type, if the step raised."""
    indices: list[int] | None = None
    """The dataset's indices of the guilty rows, where they are known."""
    diverged_since: int | None = None
    """If the run is at fault and not the batch: the step since which the loss or the gradients have been growing."""
    rolled_back_to: int | None = None
    """After a roll-back: the first step whose update was undone."""
    history: tuple[str, ...] = ()
    undone: tuple[str, ...] = ()
    survived: bool = False
    """Whether the step was only explained: nothing was stopped or undone, and the run went on."""
    seen: tuple[str, ...] = ()
    """For a mistake in the code, such as a wrong shape: the evidence, with the other lines that play a part."""

    def sections(self) -> list[tuple[str, list[str]]]:
        """The report below its headline: each label with its lines."""
        core = self.core_path and os.fspath(self.core_path)
        parts = {
            "origin": [self.origin, *self.source],
            "because": [self.because],
            "seen": self.seen,
            "then": [self.then],
            "samples": self.samples,
            "history": self.history,
            "undone": self.undone,
            "try": [self.fix],
            "note": self.notes,
            "core": [core and f"{core}      sapwood show {shlex.quote(core)}"],
        }
        return [(label, lines) for label, texts in parts.items() if (lines := [printable(t) for t in texts if t])]

    def __str__(self) -> str:
        lines = [f"  {'' if i else label:9}{t}" for label, texts in self.sections() for i, t in enumerate(texts)]
        return "\n".join([printable(self.headline), "", *lines]).rstrip()


def noted(finding: Finding, note: str) -> Finding:
    """`finding` with one more note."""
    return replace(finding, notes=(*finding.notes, note))


class NonFiniteError(FloatingPointError):
    """A guarded step went NaN or Inf."""

    __module__ = "sapwood"

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
        self.core_path = finding.core_path
