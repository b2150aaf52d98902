"""Tells a GradScaler's routine overflow from a NaN that no scale cures, as far as that needs no replay."""

import math
import threading
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sapwood._finite import exact
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.scaled import Scaled
from sapwood.guard.step.verdict import Overflow

_FAR_BELOW_OVERFLOW = 65504 / 32
_FIRST_CALLS, _THEN_EVERY = 4, 100
"""The healthy calls in which infinite slopes are looked for, to learn which are harmless."""


@dataclass
class Overflows:
    """A healthy step must run once, so an overflow is routine unless the run's own numbers say that it cannot be.

    They say so when the backward pass met an infinite slope of a kind that healthy calls have not; when the scale is
    down to `floor`; or when the last update's gradients would be far from float16's limit at this scale and the loss
    has not jumped. A replay at a low scale then decides.
    """

    norm: float | None = None
    loss: float | Tensor | None = None
    floor: float = 16.0
    trusts_norm: bool = True
    healthy_calls: int = 0
    harmless: list[str] = field(default_factory=list)
    _scaled: dict[int, Scaled] = field(default_factory=dict)

    def watching(self, scaler: torch.amp.GradScaler) -> AbstractContextManager[None]:
        """The block of one live call."""
        scaled = self._scaled[threading.get_ident()] = Scaled()
        return scaled.noted_from(scaler)

    def note_healthy(self, record: StepRecord) -> None:
        scaled = self._scaled.pop(threading.get_ident(), None) or Scaled()
        if scaled.losses:
            if self.healthy_calls < _FIRST_CALLS or self.healthy_calls % _THEN_EVERY == 0:
                self.harmless = sorted({*self.harmless, *scaled.infinite_slopes()})
            self.healthy_calls += 1
        if record.updates:  # a falling norm counts slowly, so that it stands for the larger of the recent ones
            self.norm = max(0.9 * (self.norm or 0), *(update.norm for update in record.updates))
            self.loss = scaled.losses[-1] if scaled.losses else record.loss

    def has_bad_loss(self) -> bool:
        """Whether a loss was not finite before it was scaled, which leaves no doubt."""
        return any(exact.find(self._latest().losses))

    def is_doubtful(self, overflow: Overflow, loss: float | None) -> bool:
        scaled = self._latest()
        if self.healthy_calls and scaled.infinite_slopes() - {*self.harmless}:
            return True
        saw_inf = any(not damage.nan for damage in overflow.damage)  # which is how an overflow begins
        if overflow.scale <= self.floor / (16 if saw_inf else 1):
            return True
        if not self.trusts_norm or self.norm is None or saw_inf:
            return False
        now = max(abs(float(each)) for each in scaled.losses) if scaled.losses else loss
        jump = abs(now / float(self.loss)) if now is not None and self.loss else 1
        return math.isfinite(jump) and overflow.scale * self.norm * max(1, jump) < _FAR_BELOW_OVERFLOW

    def note_routine(self, overflow: Overflow) -> None:
        """A doubtful overflow was routine after all, so the reason for the doubt does not hold in this run."""
        if overflow.scale <= self.floor:
            self.floor = overflow.scale / 256
        slopes = self._latest().infinite_slopes() - {*self.harmless}
        self.harmless = sorted({*self.harmless, *slopes})
        self.trusts_norm &= bool(slopes)

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_scaled"}
        return state | {"loss": None if self.loss is None else float(self.loss)}

    def _latest(self) -> Scaled:
        return self._scaled.get(threading.get_ident()) or Scaled()
