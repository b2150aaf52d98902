"""What becomes of updates during a replay: the gradients are read, and no optimizer's update stays."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._loop.events import Backward, Event, Listener, Update
from sapwood._loop.index import ModelIndex, gradients_of
from sapwood._loop.listeners import listening
from sapwood._loop.training import Training
from sapwood._observe.calls import Call, Observer
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard.replay.undo import CopyOnWrite
from sapwood.guard.step import damage
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.snapshots import WeightSnapshot


class Stop(BaseException):
    """Ends a step before its update. It is no Exception, so that the step's own handlers let it through."""


@dataclass(frozen=True, kw_only=True)
class Extent:
    """How far a replay goes."""

    holds_updates: bool = True
    """Whether the training's own updates are left out. Those of any other optimizer always are."""
    stop_at: int | None = None
    """The update before which it ends, counted from 1, or 0 for a scaler's reading of the gradients."""
    is_scaled: bool = False
    """Whether the gradients are also read when a scaler reads them, since it would keep bad ones from the optimizer."""
    reads_each_backward: bool = False
    """Whether they are also read after each backward pass, since the script goes on to clean or clear them."""
    ends_at_backward: bool = False


class _LeftOut(NamedTuple):
    """How to undo what was done to keep an optimizer from updating."""

    mark: int
    outline: WeightSnapshot
    gradients: list[tuple[Tensor, Tensor]]


class ReplayGate(Listener):
    """Ends a replay at bad gradients, or where its `extent` says. `observer` has to be among the replay's."""

    wants = (Backward, Update)

    def __init__(self, training: Training, index: ModelIndex, writes: CopyOnWrite, extent: Extent) -> None:
        self.index = index
        self.damaged: DamagedTensors = {}
        self.losses: list[Tensor] = []
        self.reached = 0
        self.optimizers = set(training.optimizers)
        """These, and every other that has been stepped."""
        self.observer = _ScalersReading(self)
        self._training, self._writes, self._extent = training, writes, extent
        self._own = set(training.optimizers)
        self._left_out: dict[Optimizer, _LeftOut] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with listening(self):
                yield
        finally:
            for optimizer in list(self._left_out):
                self._undo_update(optimizer)

    def before(self, event: Event) -> None:
        if type(event) is Backward and not event.is_nested:
            if self._extent.ends_at_backward:
                raise Stop(self)
            with _torch.unwatched():
                self.losses += [loss.detach() for loss in event.losses]
        elif type(event) is Update and event.optimizer is not None:
            with _torch.unwatched():
                self._before_update(event, event.optimizer)

    def after(self, event: Event, result: Any) -> None:
        if type(event) is Update and event.optimizer in self._left_out:
            self._undo_update(event.optimizer)
        elif type(event) is Backward and event.trains and self._extent.reads_each_backward:
            returned = [] if event.accumulates else [gradient for gradient in result if gradient is not None]
            with _torch.unwatched():
                self._read(gradients_of(self.index.parameters) + returned)

    def scaler_reads(self) -> None:
        if self._extent.is_scaled:
            self._read(gradients_of(self.index.parameters))
            if self._extent.stop_at == 0:
                raise Stop(self)

    def _read(self, gradients: list[Tensor]) -> None:
        self.damaged = self.damaged or damage.in_gradients(self._training, gradients)
        if self.damaged:
            raise Stop(self)

    def _before_update(self, event: Update, optimizer: Optimizer) -> None:
        self.optimizers.add(optimizer)
        is_own = optimizer in self._own
        if is_own and event.outer not in self._own:
            self.reached += 1
            self._read(gradients_of(event.parameters))
            if self.reached == self._extent.stop_at:
                raise Stop(self)
        is_part_of_own = event.outer in self._own
        may_run = not self._extent.holds_updates and (is_own or is_part_of_own)
        if not may_run and optimizer not in self._left_out:
            self._leave_out(optimizer, event.parameters)

    def _leave_out(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Give the optimizer nothing to update. It may write through a kernel that no mode sees, and none can undo.

        Torch's own pass over a parameter with no gradient. Another may count on its gradients, and so gets no
        parameters; putting its outline back restores them.
        """
        outline = WeightSnapshot((), [optimizer], values=False)
        hidden = []
        if is_torchs_own(optimizer):
            hidden = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        self._left_out[optimizer] = _LeftOut(self._writes.mark(), outline, hidden)
        for parameter, _ in hidden:
            parameter.grad = None
        if not is_torchs_own(optimizer):
            for group in optimizer.param_groups:
                group["params"] = []

    def _undo_update(self, optimizer: Optimizer) -> None:
        left_out = self._left_out.pop(optimizer)
        with _torch.unwatched():
            self._writes.undo(left_out.mark)
            left_out.outline.restore()
        for parameter, gradient in left_out.gradients:
            parameter.grad = gradient


class _ScalersReading(Observer):
    """Tells the gate of the operator by which a scaler looks for an overflow."""

    def __init__(self, gate: ReplayGate) -> None:
        self._gate = gate

    def before(self, call: Call) -> None:
        if call.site.op == "amp_foreach_non_finite_check_and_unscale":
            self._gate.scaler_reads()
