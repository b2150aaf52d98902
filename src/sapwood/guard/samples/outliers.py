"""The samples that make a loss or a gradient norm too high, found by measuring parts of the batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.samples.batch import RowBatch
from sapwood.guard.samples.bisect import BUDGET, GiveUp
from sapwood.guard.samples.scope import Samples, SearchScope
from sapwood.guard.step.inputs import Arguments, Rerun

_FIRST_PARTS, _PARTS = 8, 4
_Rows = tuple[int, ...]


@dataclass
class OutlierSearch:
    """`measure` gives the number on other arguments, or None. It is `usual` on most, and too high above `limit`.

    A search by halves that only asks yes or no would take any hard sample for guilty, since one row varies far more
    than a batch does. So parts are ranked by what they add, and the fewest that explain the excess are split further.
    """

    rerun: Rerun
    measure: Callable[[Arguments], float | None]
    usual: float
    limit: float
    layouts: Layouts

    def run(self) -> Samples:
        if not self.rerun.has_rows:
            return Samples()
        for draw in self.rerun.draws:  # the update is left out, so this is not the run that it would have been
            draw.may_fetch = True
        scope = SearchScope.of(self.rerun)
        try:
            if parts := scope.micro_batches(self.layouts):
                scope = max(parts, key=lambda part: self._value(part.arguments))
            readings = [each for each in scope.readings(self.layouts) if scope.counts_samples(each, self.layouts)]
            return scope.samples(readings[0], self._search(readings[0])) if readings else scope.no_samples()
        except GiveUp as reason:
            return scope.no_samples(str(reason))

    def _search(self, batch: RowBatch) -> list[int]:
        if batch.size < 2:
            return list(range(batch.size))
        values: dict[_Rows, float] = {}
        rows, count, spent = tuple(range(batch.size)), _FIRST_PARTS, 0
        while rows:
            values.pop(rows, None)
            width = math.ceil(len(rows) / count)
            for start in range(0, len(rows), width):
                values[rows[start : start + width]] = self._on(batch, rows[start : start + width])
                spent += 1
            if min(values.values()) > self.limit and (count == _PARTS or width == 1):
                raise GiveUp("every part of the batch shows the spike, so no sample stands out")
            guilty = self._fewest(values, batch.size)
            rows, count = next((part for part in guilty if len(part) > 1), ()), _PARTS
            if rows and spent >= BUDGET:
                raise GiveUp(f"too many rows show the spike to name them in {BUDGET} replays")
        found = sorted(part[0] for part in guilty)
        rest = tuple(row for row in range(batch.size) if row not in found)
        if not found or not rest or self._on(batch, rest) > self.limit:
            raise GiveUp("no small set of rows explains it: rows interact, or it does not depend on the data")
        return found

    def _fewest(self, values: dict[_Rows, float], size: int) -> list[_Rows]:
        """The parts without which the batch is no spike, and any that add at least half as much as one of those."""
        added = {part: (value - self.usual) * len(part) / size for part, value in values.items()}
        ranked = sorted(added, key=added.__getitem__, reverse=True)
        least = math.inf
        for position, part in enumerate(ranked):
            if position == 0 or sum(added[other] for other in ranked[position:]) > self.limit - self.usual:
                least = added[part]
        return [part for part in ranked if added[part] >= least / 2 and values[part] > self.limit]

    def _on(self, batch: RowBatch, rows: _Rows) -> float:
        """The batch keeps its size, so a loss that is a sum compares as one that is a mean does."""
        return self._value(batch.take([rows[position % len(rows)] for position in range(batch.size)]))

    def _value(self, arguments: Arguments) -> float:
        value = self.measure(arguments)
        if value is None or not math.isfinite(value):
            raise GiveUp("the step does not run on a part of the batch, so the samples are not known")
        return value
