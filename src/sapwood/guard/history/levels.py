"""Whether a finite loss has left its best level for good, so that the weights are worth comparing with earlier ones."""

import math
from collections.abc import Sequence
from statistics import median

from sapwood.guard.history.series import NEGLIGIBLE, Band, Series

LASTING = 4
"""For how many steps in a row a loss must be high before the good weights are tried on the same batch."""
SURGE = 3
"""A learning rate this many times the usual one is a surge."""

_REFRESH, _SETTLING = 8, 32


class Level:
    """`best` never rises by itself, so a slow drift passes its limit too. `above` and `spikes` count losses in a row.

    While a new level `settles`, only ten times the latest loss is high.
    """

    def __init__(self, settles: bool = False) -> None:
        self.best = Band(math.inf, math.inf)
        self.above = self.spikes = 0
        self._losses = -_SETTLING * settles

    def add(self, loss: float, series: Series, has_rivals: bool) -> None:
        """Take in the latest loss of `series`. High is 1.5 times the best usual value, or 10 times with rivals.

        Where optimizers compete, as in a GAN, one's loss rises whenever the other gains.
        """
        self.above = self.above + 1 if loss > self.best.limit else 0
        self.spikes = 0 if series.calm else self.spikes + 1
        if not self.above and self._losses % _REFRESH == 0:
            band = series.band() if self._losses >= 0 else None
            usual, limit = band or (loss, loss + 9 * abs(loss) or math.inf)
            limit = max(limit, usual + (9 if has_rivals else 0.5) * abs(usual), usual + 10 * NEGLIGIBLE * series.size)
            if limit < self.best.limit:
                self.best = Band(usual, limit)
        self._losses += 1

    def is_suspect(self, rates: Sequence[float], known: float) -> bool | None:
        """None if the level is a new one on purpose. `known` is the highest learning rate that the good weights had.

        A schedule that goes back up to such a rate, as with warm restarts, raises the loss and means to. After a
        surge beyond it, any lasting spike is suspect.
        """
        usual, top = median(rates or [0.0]), max(rates[-2 * LASTING :], default=0.0)
        if 1.05 * usual < top <= known:
            return None
        return self.above >= LASTING or top > SURGE * usual
