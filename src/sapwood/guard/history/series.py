"""What is usual for one number of a run, and what is far above that."""

import bisect
import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, Literal, NamedTuple

What = Literal["loss", "gradient"]

LEAST: dict[What, float] = {"loss": 1.14, "gradient": 10.0}
"""However smooth the curve, a spike is at least this many times the usual value."""
NEGLIGIBLE = 0.01
"""The share of a number's earlier size below which a rise means nothing, as in a loss that has converged."""

_WINDOW, _RECENT, _FEWEST = 48, 32, 12
_COMMON = 7
"""A height that this many values of the window reach is no spike, be it a new level or a part of a mixture."""
_FORGETTING = 0.998
_MAD_TO_SIGMA = 1.4826


class Band(NamedTuple):
    usual: float
    limit: float


def band_of(values: Sequence[float], what: What, size: float = 0.0) -> Band:
    """The usual value after `values`, and the limit above which the next is a spike. `size` is an earlier size."""
    values = values[-_WINDOW:]
    usual = median(values[-_RECENT:])
    is_positive = min(values) > 0
    if is_positive:
        values = [math.log(value) for value in values]
        level, margin = math.log(usual), max(6 * _noise(values), math.log(LEAST[what]))
    else:  # with no logarithm to shorten it, the upper tail is long
        level, margin = usual, max(10 * _noise(values), (LEAST[what] - 1) * abs(usual))
    common = sorted(values)[-min(_COMMON, len(values))]
    limit = max(level + margin, common + 0.6 * margin)
    limit = max(math.exp(min(limit, 700)) if is_positive else limit, usual + NEGLIGIBLE * size)
    return Band(usual, limit if margin else math.inf)


def _noise(values: Sequence[float]) -> float:
    """The standard deviation around a line, by medians, so that neither a trend nor a spike widens it."""
    half = len(values) // 2
    if not half:
        return 0.0
    slope = (median(values[-half:]) - median(values[:half])) / (len(values) - half)
    level = [value - slope * position for position, value in enumerate(values)]
    middle = median(level)
    return _MAD_TO_SIGMA * median([abs(value - middle) for value in level])


class Series:
    """The latest values of a loss or of a gradient norm, spikes included."""

    def __init__(self, what: What, values: Sequence[float] = (), size: float = 0.0, calm: int = _WINDOW) -> None:
        self.what, self.size = what, size
        self.calm = calm
        """How many values have come since the last spike."""
        self._values, self._sorted = deque(values), sorted(values)
        self._share = LEAST[what] ** 0.6 - 1

    def band(self) -> Band | None:
        """None while there are too few values to tell."""
        return band_of(list(self._values), self.what, self.size) if len(self._values) >= _FEWEST else None

    def exceeded_by(self, value: float) -> Band | None:
        """The band, if `value` is a spike."""
        ordered = self._sorted
        if len(ordered) < _FEWEST or value <= ordered[-_COMMON] * (1 + self._share * (ordered[0] > 0)):
            return None  # most values end here, at no cost
        band = self.band()
        return band if band is not None and value > band.limit else None

    def add(self, value: float) -> Band | None:
        """Take in a finite value. The band, if it was a spike."""
        band, values, ordered = self.exceeded_by(value), self._values, self._sorted
        self.calm = 0 if band else self.calm + 1
        values.append(value)
        bisect.insort(ordered, value)
        if len(values) > _WINDOW:
            del ordered[bisect.bisect_left(ordered, values.popleft())]
        if len(values) >= _FEWEST:
            self.size = max(self.size * _FORGETTING, abs(ordered[len(ordered) // 2]))
        return band

    def state_dict(self) -> dict[str, Any]:
        return {"what": self.what, "values": list(self._values), "size": self.size, "calm": self.calm}
