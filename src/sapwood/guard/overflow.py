"""Tells a GradScaler's routine overflow from a NaN that no scale cures."""

from collections.abc import Iterator

from sapwood.guard.live import Live
from sapwood.guard.surroundings import keeping_tallies, surroundings

_SEARCHING_ABOVE = 2.0**13
_COLLAPSING_BELOW = 2.0**4


class Overflows:
    """Only a replay at a low scale can tell the two apart, and a run that is healthy must not be changed by it.

    So the step's tallies are put back afterwards, and there is no replay while the scaler is searching: while its
    scale is high, and above any that has worked. Nor is there one, until the scale is about to collapse, of a step
    that draws from an iterator of its own.
    """

    def __init__(self) -> None:
        self._worked = _SEARCHING_ABOVE

    def is_incurable(self, live: Live) -> bool:
        """Whether a call with a scaler, which showed nothing worse than an overflow, is a fault."""
        assert live.entry.scaler
        attempt, scale = live.attempt, live.entry.scaler["scale"]
        if not attempt.overflowed:
            self._worked = max(self._worked, scale) if attempt.updated else self._worked
            return False
        draws = any(
            isinstance(value, Iterator) and not hasattr(value, "write") for value in surroundings(live.step).values()
        )
        if not attempt.doubtful and scale > (_COLLAPSING_BELOW if draws else self._worked):
            return False
        with keeping_tallies(live.step), live.stage() as stage:
            stage.hold = True
            return stage.replay(blame=False, gradients_only=True).failed
