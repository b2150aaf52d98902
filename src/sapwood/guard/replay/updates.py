"""What becomes of updates during a replay: the gradients are read, and no optimizer's update stays."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sapwood import _torch
from sapwood._loop.index import ModelIndex, gradients_of, parameters_of
from sapwood._loop.training import Training
from sapwood._observe.calls import Call, Observer
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard.replay.undo import CopyOnWrite
from sapwood.guard.step import damage
from sapwood.guard.step.closures import when_gradients_exist
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.gate import Stop
from sapwood.guard.step.snapshots import WeightSnapshot


@dataclass
class ReplayGate(Observer):
    """Ends a replay at bad gradients, or before update number `stop_at`, counted from 1.

    With `hold`, the training's own updates are left out. Those of any other optimizer always are. With `scaled`, the
    gradients are also read when a scaler reads them, since it would keep bad ones from the optimizer. With
    `ends_at_backward`, the replay ends where its first backward pass begins.
    """

    training: Training
    index: ModelIndex
    writes: CopyOnWrite
    hold: bool
    stop_at: int | None
    scaled: bool
    ends_at_backward: bool

    def __post_init__(self) -> None:
        self.damaged: DamagedTensors = {}
        self.losses: list[Tensor] = []
        self.reached = 0
        self.optimizers = set(self.training.optimizers)
        """These, and every other that has been stepped."""
        self._thread = threading.get_ident()
        self._left_out: dict[Optimizer, tuple[int, WeightSnapshot, list[tuple[Tensor, Tensor]]]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        try:
            with register_optimizer_step_pre_hook(self._before_step), register_optimizer_step_post_hook(self._after):
                yield
        finally:
            for optimizer in list(self._left_out):
                self._after(optimizer)

    def before(self, call: Call) -> None:
        if self.ends_at_backward and call.site.phase == "backward":
            raise Stop(self)
        if call.seeds_backward():
            self.losses.append(call.args[0].detach())
        elif self.scaled and call.site.op == "amp_foreach_non_finite_check_and_unscale":
            self._read(gradients_of(self.index.parameters))
            if self.stop_at == 0:
                raise Stop(self)

    def _read(self, gradients: list[Tensor]) -> None:
        self.damaged = self.damaged or damage.in_gradients(self.training, gradients)
        if self.damaged:
            raise Stop(self)

    @_torch.uncompiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _torch.leave_graph()
        if threading.get_ident() != self._thread:
            return None
        return when_gradients_exist(lambda: self._before_update(optimizer), args, kwargs)

    @_torch.uncompiled
    def _before_update(self, optimizer: Optimizer) -> None:
        with _torch.unwatched():
            self.optimizers.add(optimizer)
            parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
            if is_own := optimizer in self.training.optimizers:
                self.reached += 1
                self._read(gradients_of(parameters))
                if self.reached == self.stop_at:
                    raise Stop(self)
            if (self.hold or not is_own) and optimizer not in self._left_out:
                # Torch's optimizers pass over a parameter with no gradient. Any other runs, and is undone.
                hidden = list(zip(parameters, gradients_of(parameters), strict=True)) * is_torchs_own(optimizer)
                self._left_out[optimizer] = self.writes.mark(), WeightSnapshot((), [optimizer], values=False), hidden
                for parameter, _ in hidden:
                    parameter.grad = None

    @_torch.uncompiled
    def _after(self, optimizer: Optimizer, *_: object) -> None:
        _torch.leave_graph()
        if threading.get_ident() == self._thread and optimizer in self._left_out:
            mark, outline, hidden = self._left_out.pop(optimizer)
            with _torch.unwatched():
                self.writes.undo(mark)
                outline.restore()
            for parameter, gradient in hidden:
                parameter.grad = gradient
