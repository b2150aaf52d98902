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
_TRUSTED_FOR = 32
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
    values = [math.log(value) for value in values] if is_positive else values
    slope, noise = _line(values)
    if is_positive:
        level, margin = math.log(usual), max(6 * noise, math.log(LEAST[what]))
    else:  # with no logarithm to shorten it, the upper tail is long
        level, margin = usual, max(10 * noise, (LEAST[what] - 1) * abs(usual))
    level += max(slope, 0) * min(len(values), _RECENT) / 2  # a median lags behind a rise
    common = sorted(values)[-min(_COMMON, len(values))]
    limit = max(level + margin, common + 0.6 * margin)
    limit = max(math.exp(min(limit, 700)) if is_positive else limit, usual + NEGLIGIBLE * size)
    return Band(usual, limit if margin else math.inf)


def _line(values: Sequence[float]) -> tuple[float, float]:
    """The slope, and the standard deviation around it. They come from medians, which a spike does not move."""
    half = len(values) // 2
    if not half:
        return 0.0, 0.0
    slope = (median(values[-half:]) - median(values[:half])) / (len(values) - half)
    level = [value - slope * position for position, value in enumerate(values)]
    middle = median(level)
    return slope, _MAD_TO_SIGMA * median([abs(value - middle) for value in level])


class Series:
    """The latest values of a loss or of a gradient norm, spikes included.

    A band is worked out only for a value among the highest. Values up to `plain`, which is half way to the limit of
    the last such band, are then taken as they come, for the next `trusted` values.
    """

    def __init__(
        self,
        what: What,
        values: Sequence[float] = (),
        size: float = 0.0,
        calm: int = _WINDOW,
        plain: float = 0.0,
        trusted: int = 0,
    ) -> None:
        self.what, self.size, self._plain, self._trusted = what, size, plain, trusted
        self.calm = calm
        """How many values have come since the last spike."""
        self._values, self._sorted = deque(values), sorted(values)
        self._share = LEAST[what] ** 0.6 - 1

    def band(self) -> Band | None:
        """None while there are too few values to tell."""
        return band_of(list(self._values), self.what, self.size) if len(self._values) >= _FEWEST else None

    def exceeded_by(self, value: float) -> Band | None:
        """The band, if `value` is a spike."""
        band = self.band() if self._is_high(value) else None
        return band if band is not None and value > band.limit else None

    def add(self, value: float) -> Band | None:
        """Take in a finite value. The band, if it was a spike."""
        band, values, ordered = self.band() if self._is_high(value) else None, self._values, self._sorted
        self._trusted -= self._trusted > 0
        if band is not None and value <= band.limit:
            self._plain, self._trusted, band = (
                (band.usual + band.limit) / 2,
                _TRUSTED_FOR * (band.limit < math.inf),
                None,
            )
        self.calm = 0 if band else self.calm + 1
        values.append(value)
        bisect.insort(ordered, value)
        if len(values) > _WINDOW:
            del ordered[bisect.bisect_left(ordered, values.popleft())]
        if len(values) >= _FEWEST:
            self.size = max(self.size * _FORGETTING, abs(ordered[len(ordered) // 2]))
        return band

    def state_dict(self) -> dict[str, Any]:
        learnt = {"size": self.size, "calm": self.calm, "plain": self._plain, "trusted": self._trusted}
        return {"what": self.what, "values": list(self._values), **learnt}

    def _is_high(self, value: float) -> bool:
        ordered = self._sorted
        if len(ordered) < _FEWEST or (self._trusted and value <= self._plain):
            return False
        return value > ordered[-_COMMON] * (1 + self._share * (ordered[0] > 0))
