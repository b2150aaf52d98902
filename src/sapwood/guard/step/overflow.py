"""Tells a GradScaler's routine overflow from a NaN that no scale cures, as far as that needs no replay."""

import dataclasses
import math
from dataclasses import dataclass

from sapwood.guard.step.call import StepRecord
from sapwood.guard.step.verdict import Overflow

_FAR_BELOW_OVERFLOW = 65504 / 32


@dataclass
class Overflows:
    """A healthy step must run once, so an overflow is routine unless the run's own numbers say that it cannot be.

    They say so when the scale is down to `floor`, or when the last update's gradients would be far from float16's
    limit at this scale and the loss has not jumped. A replay at a low scale then decides.
    """

    norm: float | None = None
    loss: float | None = None
    floor: float = 16.0
    trusts_norm: bool = True

    def note_healthy(self, record: StepRecord) -> None:
        if record.updates:  # a falling norm counts slowly, so that it stands for the larger of the recent ones
            self.norm = max(0.9 * (self.norm or 0), *(update.norm for update in record.updates))
            self.loss = record.loss

    def is_doubtful(self, overflow: Overflow, loss: float | None) -> bool:
        saw_inf = any(not damage.nan for damage in overflow.damage)  # which is how an overflow begins
        if overflow.scale <= self.floor / (16 if saw_inf else 1):
            return True
        if not self.trusts_norm or self.norm is None or saw_inf:
            return False
        jump = abs(loss / self.loss) if loss is not None and self.loss else 1
        return math.isfinite(jump) and overflow.scale * self.norm * max(1, jump) < _FAR_BELOW_OVERFLOW

    def note_routine(self, overflow: Overflow) -> None:
        """A doubtful overflow was routine after all, so the reason for the doubt does not hold in this run."""
        if overflow.scale <= self.floor:
            self.floor = overflow.scale / 256
        self.trusts_norm = False

    def state_dict(self) -> dict[str, float | None]:
        return dataclasses.asdict(self)
