"""What is usual for one number of a run, and what is far above that."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, Literal, NamedTuple

What = Literal["loss", "gradient"]

NEGLIGIBLE = 0.01
"""The share of a number's earlier size below which a rise means nothing, as in a loss that has converged."""
FEWEST = 12
"""How many values it takes to know what is usual."""

_LEAST: dict[What, float] = {"loss": 1.14, "gradient": 10.0}
"""However smooth the curve, a spike is at least this many times the usual value."""
_WINDOW, _RECENT, _LATEST = 48, 32, 9
"""How many values give the trend and the noise, how many the usual value, and how many a floor for it in a fall."""
_COMMON = 7
"""A height that this many values of the window reach is no spike, be it a new level or a part of a mixture."""
_FORGETTING = 0.998
"""The decay of `Series.size` at each step, so that it remembers a few hundred steps."""
_REFRESH = 16
_MAD_TO_SIGMA = 1.4826


class Band(NamedTuple):
    usual: float
    limit: float


def band_of(values: Sequence[float], what: What, size: float = 0.0) -> Band:
    """The usual value after `values`, and the limit above which the next is a spike. `size` is an earlier size.

    The usual value is the median of the recent values, adjusted for a downward trend. A spike must pass every one of:

    - `_LEAST` times the usual value.
    - Six standard deviations above it on a logarithmic scale, or ten on a plain one if any value is 0 or less. The
      deviation comes from medians around the trend, so neither a warm-up nor an earlier spike moves it.
    - A margin above the `_COMMON`-th highest value of the window. So a new phase of the data is a spike about seven
      times and then usual, as is a task that makes up a sixth of a mixture.
    - A rise of `NEGLIGIBLE` times `size`, so that a converged loss is left alone.

    Nothing is a spike while the usual value is exactly 0.
    """
    values = values[-_WINDOW:]
    usual, latest = median(values[-_RECENT:]), median(values[-_LATEST:])
    is_positive = min(values) > 0
    values = [math.log(value) for value in values] if is_positive else values
    slope, noise = _line(values)
    lag = slope * min(len(values), _RECENT) / 2  # a median lags behind a trend
    if slope < 0:  # the usual value follows a fall that is beyond the noise, and the old values are not common
        fall = min(lag + 2 * noise, 0)
        usual = min(usual, max(latest, usual * math.exp(fall) if is_positive else usual + fall))
        values = [value + slope * age for age, value in enumerate(reversed(values))]
    common = sorted(values)[-min(_COMMON, len(values))]
    if is_positive:
        level, margin = math.log(usual), max(6 * noise, math.log(_LEAST[what]))
    else:  # with no logarithm to shorten it, the upper tail is long
        level, margin = usual, max(10 * noise, 5 * (common - usual), (_LEAST[what] - 1) * abs(usual))
    limit = max(level + max(lag, 0) + margin, common + 0.6 * margin)
    limit = max(math.exp(min(limit, 700)) if is_positive else limit, usual + NEGLIGIBLE * size)
    return Band(usual, limit if usual else math.inf)


def _line(values: Sequence[float]) -> tuple[float, float]:
    """The slope, and the standard deviation around it. They come from medians, which a spike does not move."""
    half = len(values) // 2
    if not half:
        return 0.0, 0.0
    slope = (median(values[-half:]) - median(values[:half])) / (len(values) - half)
    level = [value - slope * position for position, value in enumerate(values)]
    middle = median(level)
    spread = median([abs(value - middle) for value in level])
    jitter = median([abs(b - a) for a, b in itertools.pairwise(level)])  # a bend of a smooth curve is no noise
    return slope, _MAD_TO_SIGMA * min(spread, 2 * jitter)


class Series:
    """The latest values of a loss or of a gradient norm, spikes included. `calm` counts those since the last spike.

    `size` is that of the usual value some hundred steps ago, and `top` the largest that it has been.
    """

    def __init__(
        self, what: What, values: Sequence[float] = (), size: float = 0.0, calm: int = _WINDOW, top: float = 0.0
    ) -> None:
        self.what, self.size, self.calm, self.top = what, size, calm, top
        self._values = deque(values, _WINDOW)
        self._plain = self._surely_plain()

    def band(self) -> Band | None:
        """None while there are too few values to tell."""
        return band_of(list(self._values), self.what, self.size) if len(self._values) >= FEWEST else None

    def exceeded_by(self, value: float) -> Band | None:
        """The band, if `value` is a spike."""
        band = self.band() if value > self._plain and value > self._surely_plain() else None
        return band if band is not None and value > band.limit else None

    def add(self, value: float) -> Band | None:
        """Take in a finite value. The band, if it was a spike."""
        band = self.exceeded_by(value) if value > self._plain else None
        self.calm = 0 if band else self.calm + 1
        self._values.append(value)
        if len(self._values) >= FEWEST:
            self.size *= _FORGETTING
            if self.calm % _REFRESH and len(self._values) == _WINDOW:  # no median falls below both itself and `value`
                self._plain = min(self._plain, max(value, value * _LEAST[self.what]))
            else:
                self._plain = self._surely_plain()
                self.size = max(self.size, abs(self._plain) / _LEAST[self.what])
                self.top = max(self.top, self.size)
        return band

    def state_dict(self) -> dict[str, Any]:
        return {"what": self.what, "values": list(self._values), "size": self.size, "calm": self.calm, "top": self.top}

    def _surely_plain(self) -> float:
        """A quick bound on the limit, which spares most values the band."""
        values = list(self._values)
        recent = sorted(values[-_RECENT:])
        if len(recent) < FEWEST:
            return math.inf
        low = min(recent[len(recent) // 2 - 1], sorted(values[-_LATEST:])[_LATEST // 2])
        return low + (_LEAST[self.what] - 1) * abs(low)
