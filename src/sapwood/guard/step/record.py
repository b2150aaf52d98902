"""What is kept of a call that has ended, for the history and for explaining a fault."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sapwood._loop.training import Training
from sapwood._ranks import Group
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.inputs import Source
from sapwood.guard.step.results import Results
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.guard.step.verdict import Verdict


class Update(NamedTuple):
    """An update that went ahead, with what was read before it."""

    optimizer: Optimizer
    parameters: list[Tensor]
    """Those that had gradients."""
    squares: Sequence[float]
    """The sum of the squares of each of these gradients, on this rank and still under any loss scale."""
    norm: float
    """The norm of all the gradients, unscaled."""
    is_certain: bool
    """Whether it cannot have made a NaN or Inf."""
    settings: dict[str, Any]
    """Those of the optimizer's first group, or of one that has a NaN or Inf among them."""


class Measure(NamedTuple):
    """The numbers of one update, or of a call that made none. Ranks agree on `loss` and `norm`."""

    optimizer: int
    loss: float | None = None
    norm: float | None = None
    """Unscaled, and from before any clipping where that can be had."""
    lr: float | None = None
    parameters: Sequence[Tensor] = ()
    squares: Sequence[float] = ()


class StepRecord(NamedTuple):
    """A call that has ended: how it began, how far it came, and its verdict."""

    training: Training
    number: int
    source: Source
    results: Results
    start: StartState
    snapshot: WeightSnapshot | None
    gradients: list[tuple[Tensor, Tensor]]
    """With a snapshot, those that the step began with."""
    group: Group | None
    """The ranks that have reached this verdict together."""
    updates: list[Update]
    reached: int
    loss: float | None
    scale: float | None
    verdict: Verdict
    damaged: DamagedTensors
    measures: Sequence[Measure] = ()
    """One for each update, or one for a call that only ran backward. An evaluation has none."""
    left_out: bool = False
    """Whether an update with finite gradients was left out."""
    largest: float = 0.0
    """The largest norm of a weight or of an optimizer's state, as far as they were read."""
