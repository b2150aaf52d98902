"""Tells a GradScaler's routine overflow from a NaN that no scale cures, as far as that needs no replay.

A scaler raises its scale until the gradients overflow float16, leaves that update out, and halves the scale. So bad
gradients are routine, and a replay for each would slow a healthy run down. But the backward of `sqrt(0)` is NaN at any
scale. An overflow is therefore doubted when the run's own numbers say that it cannot be one. Say that the last
gradients had a norm of 0.5, and that the scale is 256: scaled, they come to 128, far below float16's 65,504. One replay
at a low scale then decides. So it does if the loss has an infinite slope of a kind that healthy steps did not have.
"""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.verdict import Overflow

_FAR_BELOW_OVERFLOW = 65504 / 32
"""An activation's gradient can be larger than the norm of the weights' gradients. The factor leaves room for that in
`test_telling_an_overflow_from_a_fault_leaves_no_trace`."""
_FIRST_STEPS = 4
_THEN_EVERY = 100
"""The healthy steps in which infinite slopes are looked for, to learn which are harmless. It costs a wait."""


@dataclass
class Overflows:
    norm: float | None = None
    """The gradients' norm in the latest updates."""
    loss: float | None = None
    floor: float = 16.0
    """An overflow at a scale as low as this is always doubted."""
    trusts_norm: bool = True
    healthy_calls: int = 0
    harmless: list[str] = field(default_factory=list)
    """The kinds of infinite slope that did no harm, as one does behind a mask."""

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def note_healthy(self, record: StepRecord) -> None:
        if record.has_backward:
            if self.healthy_calls < _FIRST_STEPS or self.healthy_calls % _THEN_EVERY == 0:
                self.harmless = sorted({*self.harmless, *self._new_slopes(record)})
            self.healthy_calls += 1
        if record.updates:  # a falling norm counts slowly, so that it stands for the larger of the recent ones
            self.norm = max(0.9 * (self.norm or 0), *(update.norm for update in record.updates))
            self.loss = record.backward_loss

    def is_doubtful(self, overflow: Overflow, record: StepRecord) -> bool:
        if self.healthy_calls and self._new_slopes(record):
            return True
        saw_inf = any(not damage.nan for damage in overflow.damage)  # which is how an overflow begins
        floor = self.floor / 16 if saw_inf else self.floor
        if overflow.scale <= floor:
            return True
        if not self.trusts_norm or self.norm is None or saw_inf:
            return False
        jump = 1.0
        if record.backward_loss is not None and self.loss:
            jump = abs(record.backward_loss / self.loss)
        return math.isfinite(jump) and overflow.scale * self.norm * max(1, jump) < _FAR_BELOW_OVERFLOW

    def note_routine(self, overflow: Overflow, record: StepRecord) -> None:
        """Learn that a doubted overflow was routine after all, so that the same doubt costs no further replay."""
        if overflow.scale <= self.floor:
            self.floor = overflow.scale / 256
        if slopes := self._new_slopes(record):
            self.harmless = sorted({*self.harmless, *slopes})
        else:
            self.trusts_norm = False

    def _new_slopes(self, record: StepRecord) -> set[str]:
        return set() if record.slopes is None else record.slopes.infinite_kinds().difference(self.harmless)
