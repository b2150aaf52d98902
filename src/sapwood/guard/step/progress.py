"""How far an open step has come. `OpenStep` alone writes it, and the functions that end the step read it."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from sapwood import _torch
from sapwood._loop.index import gradients_of
from sapwood._loop.training import Training
from sapwood.guard.step.damage import DamagedTensors, OnPurpose
from sapwood.guard.step.losses import Losses
from sapwood.guard.step.plan import Plan
from sapwood.guard.step.readings import Clipping, UpdateNumbers
from sapwood.guard.step.record import AppliedUpdate, Measure
from sapwood.guard.step.slopes import Slopes
from sapwood.guard.step.snapshots import StartState, WeightSnapshot


class Subject(NamedTuple):
    """What a step trains, and what the guard has learnt of that."""

    training: Training
    plan: Plan
    on_purpose: OnPurpose


class GradientMark:
    """Tells whether a parameter's gradient is still the one that it had."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameter = parameter
        self._gradient = weakref.ref(gradient)
        self._version = _torch.version(gradient)

    def is_current(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and self._gradient() is gradient and self._version == _torch.version(gradient)


@dataclass(slots=True)
class Progress:
    start: StartState
    losses: Losses
    snapshot: WeightSnapshot | None = None
    first_gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """With a snapshot, those that the step began with."""
    old_gradients: list[GradientMark] = field(default_factory=list)
    """Those that the step began with, of the parameters that it may leave alone: a teacher's, or another trial's."""

    has_backward: bool = False
    is_unread: bool = False
    """Whether there has been a backward pass, and no reading since."""
    read_optimizers: set[int] = field(default_factory=set)
    """The ids of those whose gradients have been read since the latest backward pass."""
    clippings: list[Clipping] = field(default_factory=list)
    slopes: Slopes | None = None

    reached: int = 0
    """How often an optimizer has been about to update."""
    latest: UpdateNumbers | None = None
    """What was read before the latest update, unless a backward pass has followed."""
    updates: list[AppliedUpdate] = field(default_factory=list)
    sizes_after_update: list[float] | None = None
    """While the plan learns, the weights' sums of squares after the latest update."""
    measures: list[Measure] = field(default_factory=list)
    loss: float | None = None
    scale: float | None = None

    damaged: DamagedTensors = field(default_factory=dict)
    stopped: bool = False
    """Whether bad gradients have been kept from the weights."""
    overflowed: bool = False
    left_out: bool = False
    """Whether an update with finite gradients has been left out."""
    has_warned: bool = False
    """Whether a fault of this step has been explained under `on_fault="warn"`."""

    def new_gradients(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Give the gradients of `parameters`, without those that an earlier step has left and this one not touched."""
        untouched = {id(mark.parameter) for mark in self.old_gradients if mark.is_current()}
        return gradients_of(parameter for parameter in parameters if id(parameter) not in untouched)
