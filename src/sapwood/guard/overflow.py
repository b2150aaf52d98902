"""Tells a GradScaler's routine overflow from a NaN that no scale cures."""

from sapwood.guard.live import Live

_SEARCHING_ABOVE = 2.0**13


class Overflows:
    """Only a replay at a low scale can tell the two apart, and a replay repeats the step's side effects.

    So a scaler that is searching is left to it: while its scale is high, and above any that has worked.
    """

    def __init__(self) -> None:
        self._worked = _SEARCHING_ABOVE

    def is_incurable(self, live: Live) -> bool:
        """Whether a call that showed nothing worse than an overflow is a fault."""
        if not live.entry.scaler:
            return False
        scale = live.entry.scaler["scale"]
        if not live.attempt.overflowed:
            self._worked = max(self._worked, scale) if live.attempt.updated else self._worked
            return False
        if scale > self._worked:
            return False
        with live.stage() as stage:
            stage.hold = True
            return stage.replay(blame=False).failed
