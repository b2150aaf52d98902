"""What is kept of a step, for the history and for explaining a fault."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sapwood._loop.training import Training
from sapwood._ranks import Group
from sapwood.guard.step.damage import DamagedTensors, OnPurpose
from sapwood.guard.step.inputs import Source
from sapwood.guard.step.results import Results
from sapwood.guard.step.slopes import Slopes
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.guard.step.verdict import Verdict


class AppliedUpdate(NamedTuple):
    """An update that went ahead, with what was read before it."""

    optimizer: Optimizer
    parameters: list[Tensor]
    """Those that had gradients."""
    norm: float
    """The norm of all the gradients, unscaled."""
    is_certain: bool
    """Whether it cannot have made a NaN or Inf."""
    settings: dict[str, Any]
    """Those of an optimizer's group that has a NaN or Inf among them, if there is one."""


class Measure(NamedTuple):
    """The numbers of one update, or of a step that made none."""

    optimizer: int
    loss: float | None = None
    norm: float | None = None
    """Unscaled, and from before any clipping where that can be had."""
    lr: float | None = None
    parameters: Sequence[Tensor] = ()
    squares: Sequence[float] = ()
    rates: Sequence[float] = ()
    """The learning rate of each group. `lr` is the first."""


class StepRecord(NamedTuple):
    """A step: how it began, how far it came, and its verdict."""

    training: Training
    number: int
    source: Source
    results: Results
    on_purpose: OnPurpose
    start: StartState
    snapshot: WeightSnapshot | None
    gradients: list[tuple[Tensor, Tensor]]
    """With a snapshot, those that the step began with."""
    group: Group | None
    """The ranks that have reached this verdict together."""
    meet: Callable[[str], Group | None]
    """Brings the ranks together at a named point, where they are not yet."""
    updates: list[AppliedUpdate]
    has_backward: bool
    reached: int
    """How often an optimizer has been about to update."""
    loss: float | None
    backward_loss: float | None
    """The largest size of a loss that a backward pass began from, on this rank."""
    slopes: Slopes | None
    """Kept under a scaler."""
    scale: float | None
    verdict: Verdict
    damaged: DamagedTensors
    measures: Sequence[Measure]
    """One for each update, or one for a step that only ran backward. An evaluation has none."""
    left_out: bool
    """Whether an update with finite gradients was left out."""
    largest: float
    """The largest norm of a weight or of an optimizer's state, as far as they were read."""

    def together(self, point: str) -> "StepRecord":
        """Give the same record with the ranks that can replay the step together. All of them must call this."""
        return self if self.group is not None else self._replace(group=self.meet(point))
