"""One side of a comparison: its command, its seed, and the runs that have been made of it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from sapwood._text import counted
from sapwood.diff.command import Command, DiffError
from sapwood.diff.compare.bits import Bits, first_unequal
from sapwood.diff.compare.limits import Side
from sapwood.diff.plan import Plan
from sapwood.diff.records import Step
from sapwood.diff.runs import Run

Runner = Callable[[Command, Plan, str], Run]
"""Makes one run. It is also told what the run is for, in words."""

_LAST_LINES = 12


class Script:
    """Steps are numbered here as they are compared, from the first step that both sides have."""

    def __init__(self, side: Side, command: Command, plan: Plan, runner: Runner) -> None:
        """Make the first run, which only hashes."""
        self.side, self.command = side, command
        self._plan, self._runner = plan, runner
        self.offset = 0
        """How many steps this side makes before the other's first, since the other resumes from a checkpoint."""
        self.first = self._make(plan, "hashes")
        self.repeats = True
        """Whether each of its runs so far has had the bits of the first."""
        self.second: Run | None = None
        """A run that should have had the bits of the first."""

    @property
    def seed(self) -> int:
        return self._plan.seed

    @property
    def length(self) -> int:
        return self.first.length - self.offset

    def run_at_least(self, steps: int) -> None:
        """Make the first run again with more steps, unless it has them or has ended by itself."""
        if not self.first.length == self.first.plan.steps < steps:
            return
        longer = self._make(dataclasses.replace(self._plan, steps=steps), "hashes, up to the other's checkpoint")
        self._check_start(longer)
        self.first = longer

    def sketch(self, first: int, end: int) -> Run:
        run = self.run(end, "sketches", sketch_from=first)
        self._check_start(run)
        self.second = run
        self.repeats = self.repeats and first_unequal(self.first.steps(), run.steps()) is None
        return run

    def trace(self, first: int, number: int, purpose: str = "operators", **changes: Any) -> Run:
        """Sketch from step `first` on, and record the operators of step `number`."""
        own = self.offset + number
        marks = self.first.step(own - 1).marks if own else 0
        return self.run(number + 1, f"{purpose} of step {own}", sketch_from=first, trace_after=marks, **changes)

    def run(self, end: int, purpose: str, sketch_from: int | None = None, **changes: Any) -> Run:
        """Run up to step `end`, and not that one."""
        start = None if sketch_from is None else self.offset + sketch_from
        return self._make(
            dataclasses.replace(self._plan, steps=self.offset + end, sketch_from=start, **changes), purpose
        )

    def steps(self, run: Run, first: int = 0) -> Iterator[Step]:
        return run.steps(self.offset + first)

    def refuse_if_cut_short(self, run: Run) -> None:
        """Raise if the script has failed before it made the steps that it was asked for."""
        if run.status and run.length < run.plan.steps:
            ending = f"failed with status {run.status} after {counted(run.length, 'update')}"
            raise DiffError(f"{self._name()} {ending}. Its last output:", run.last_output()[-_LAST_LINES:])

    def _make(self, plan: Plan, purpose: str) -> Run:
        run = self._runner(self.command, plan, f"{self.side}, {purpose}")
        if failures := run.notes("failure"):
            raise DiffError(f"Sapwood could not follow {self._name()}: {failures[0].text}")
        if not run.length:
            self.refuse_if_cut_short(run)
            raise DiffError(
                f"{self._name()} ended with no update of weights that Sapwood could see. It must train in the main "
                "thread of a Python of 3.11 or newer, which is not started with -I, -E or -S."
            )
        return run

    def _check_start(self, run: Run) -> None:
        """Raise if the script has resumed from a checkpoint that one of our own runs has written or changed."""
        earlier, now = self.first.step(0), run.step(0)
        has_same_seeds = self.first.notes("seed") == run.notes("seed")
        if now.has_loaded and has_same_seeds and Bits.of(earlier).before != Bits.of(now).before:
            raise DiffError(
                f"{self._name()} loads weights, and started from other ones than in its first run. It may be reading a "
                "checkpoint that a run has since written. Have it save to another place than it loads from."
            )

    def _name(self) -> str:
        return f"{self.side} ({self.command.text})"
