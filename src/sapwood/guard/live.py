"""One guarded call, from what is kept when it begins to what is read when it ends."""

import contextlib
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from sapwood import _torch
from sapwood._observe.mode import Watcher
from sapwood.guard import damage
from sapwood.guard.attempt import Attempt
from sapwood.guard.batch import Caption
from sapwood.guard.census import Census
from sapwood.guard.inputs import Arguments, Inputs
from sapwood.guard.moment import Moment
from sapwood.guard.replay import Stage, Step, Tracer
from sapwood.guard.snapshot import Snapshot
from sapwood.guard.subject import Subject

_THOROUGH_EVERY = 100
"""The optimizers' state is read at least this often, in case something other than an update has changed it."""


@dataclass(eq=False)
class Live:
    """A context around the live run of `step`, which is also what a replay calls.

    A framework's loop cannot be unwound, so its integration sets `unwind=False`. `first` says that the weights have
    not been read before. `caption` gives a row's text where the batch itself has none.
    """

    subject: Subject
    census: Census
    step: Step
    arguments: Arguments
    number: int
    keep_weights: bool = False
    every_op: bool = False
    first: bool = False
    unwind: bool = True
    caption: Caption | None = None

    def __post_init__(self) -> None:
        subject, census = self.subject, self.census
        self.began_damaged = False
        if self.first:
            subject.masked_parameters = damage.masked_parameters(subject)
            self.began_damaged = bool(damage.in_parameters(subject) or damage.in_optimizer_state(subject))
        self.inputs = Inputs(self.arguments, census)
        self.entry = Moment(subject, census)
        self.snapshot: Snapshot | None = None
        self.gradients: list[tuple[Tensor, Tensor]] = []
        # LBFGS moves the weights between calls of its closure, so stopping it does not keep them intact.
        if self.keep_weights or subject.has_lbfgs:
            self.snapshot = Snapshot(subject, census)
            self.gradients = [(p, p.grad.detach().clone()) for p in census.parameters if p.grad is not None]
        self.tracer = Tracer(subject, self.step, self.arguments, record=True) if self.every_op else None
        thorough = self.first or self.number % _THOROUGH_EVERY == 0
        self.attempt = Attempt(subject, census, self.entry, self.every_op, thorough, self.unwind)
        self._watcher = Watcher(self.tracer.observers, subject.models) if self.tracer else None

    @_torch.uncompiled
    def __enter__(self) -> Self:
        self.attempt.__enter__()
        if self._watcher is not None:
            self._watcher.__enter__()
        return self

    @_torch.uncompiled
    def __exit__(self, *error: Any) -> bool:
        if self._watcher is not None and self.tracer is not None:
            with contextlib.closing(self.tracer):
                self._watcher.__exit__(*error)
        return self.attempt.__exit__(*error)

    def stage(self) -> Stage:
        """Where this step can be run again."""
        attempt = self.attempt
        stop_at = attempt.updates if attempt.stopped else None
        hold = self.snapshot is None
        return Stage(
            self.subject, self.step, self.inputs, self.entry, self.gradients, hold, stop_at, attempt.overflowed
        )
