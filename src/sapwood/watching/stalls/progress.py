"""Counts what a loop does, for a thread that wants to know whether it still moves.

A healthy step pays for a few additions, and for two readings of the clock around its batch.
"""

import time
import traceback
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from sapwood import _stacks
from sapwood._loop.events import Backward, Batch, Event, Forward, Listener, Update
from sapwood._observe.frames import variables_of

_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer", "transformers.trainer")
"""The modules of the trainers that keep a count of their own, which goes on after a resume."""


@dataclass(slots=True)
class Pass:
    """One pass over a data loader."""

    iterator: "weakref.ref[Any]"
    line: str | None
    drawn: int = 0
    has_ended: bool = False


class Activity(Listener):
    wants = (Batch, Forward, Backward, Update)

    def __init__(self) -> None:
        self.events = 0
        self.updates = 0
        self.backward_passes = 0
        """How many have begun."""
        self.training_pass: Pass | None = None
        """The pass that gave the last batch before the latest backward pass."""
        self.waited = 0.0
        """Seconds spent waiting for batches. The first does not count, since it waits for workers to start."""
        self.looped = 0.0
        """Seconds from the first batch to the latest."""
        self._passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()
        self._latest: Pass | None = None
        self._asked_at = 0.0
        self._first_at: float | None = None
        self._trainer: weakref.ref[Any] | None = None

    def before(self, event: Event) -> None:
        self.events += 1
        if type(event) is Batch:
            self._asked_at = time.perf_counter()
        elif type(event) is Backward and event.trains:
            if self.training_pass is not self._latest or not self.backward_passes:
                self.training_pass = self._latest
                self._find_trainer(event.call.frame)
            self.backward_passes += 1

    def after(self, event: Event, result: Any) -> None:
        self.events += 1
        if type(event) is Update and event.outer is None:
            self.updates += 1
        if type(event) is not Batch:
            return
        now = time.perf_counter()
        if self._first_at is None:
            self._first_at = now
        else:
            self.waited += now - max(self._asked_at, self._first_at + self.looped)  # one loader may draw from another
            self.looped = now - self._first_at
        self._latest = self._pass_of(event)
        self._latest.drawn += 1

    def raised(self, event: Event, error: BaseException | None) -> None:
        if type(event) is Batch and isinstance(error, StopIteration):
            self._pass_of(event).has_ended = True

    def failed(self, error: Exception) -> None:
        """Go on. What is lost is a detail of a report that may never be needed."""

    def trainers_step(self) -> int | None:
        """Give the `global_step` of the Lightning or transformers trainer that runs the loop, if one does."""
        trainer = self._trainer and self._trainer()
        for holder in (trainer, getattr(trainer, "state", None)):
            if isinstance(step := getattr(holder, "global_step", None), int):
                return step
        return None

    def _pass_of(self, event: Batch) -> Pass:
        found = self._passes.get(event.iterator)
        if found is None or found.has_ended:  # persistent workers keep one iterator for all epochs
            stack = _stacks.stack_of(frame for frame, _ in traceback.walk_stack(event.call.frame))
            own = _stacks.users_lines([call for call in stack if "-packages" not in call.file])
            found = self._passes[event.iterator] = Pass(weakref.ref(event.iterator), next(iter(own), None))
        return found

    def _find_trainer(self, innermost: FrameType) -> None:
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_globals.get("__name__") in _TRAINERS:
                trainer = variables_of(frame).get("self")
                if trainer is not None:
                    self._trainer = weakref.ref(trainer)
                    return
