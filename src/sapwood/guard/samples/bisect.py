"""Which rows of a batch cause a fault, found by replaying parts of it."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

BUDGET = 64
"""The most replays that one search may take."""

_PATIENCE = 8
"""After this many parts have failed and none has passed, a batch larger than this is given up."""


class GuiltyRows(NamedTuple):
    rows: list[int] | None = None
    note: str | None = None
    everywhere: bool = False
    """Whether no part of the batch was free of the fault."""


class GiveUp(Exception):
    """Says why a search names no row."""


class Search:
    """Halves the batch until single rows remain.

    `replay(rows, exactly)` says whether those rows fail: in any way that gives the same damage, which is quick, or
    `exactly` at the same origin. None means that the step could not run on them. A batch of `fixed` size
    is never cut: the other rows are overwritten with those that are tried.
    """

    def __init__(
        self, size: int, replay: Callable[[list[int], bool], bool | None], budget: int = BUDGET, fixed: bool = False
    ) -> None:
        self.size, self._replay, self._budget = size, replay, budget
        self._tile = fixed
        self._innocent: list[int] = []
        self._all_failed = self._all_ran = True
        self._needed: int | None = None
        """The one hinted row, if the step is healthy without it."""
        self.spent = 0

    def run(self, suspects: list[int] | None = None, hints: Sequence[int] = ()) -> GuiltyRows:
        """The guilty rows. `suspects` are rows known to hold bad input, of which some may be masked out.

        `hints` are rows to try first.
        """
        try:
            if suspects:
                return self._among(suspects)
            if self.size < 2:
                return GuiltyRows([0]) if self.size else GuiltyRows()
            if 0 < len(hints) < self.size and (hinted := self._hinted(list(hints))):
                return hinted
            found = self._within(list(range(self.size)))
            if len(found) == self.size:
                raise GiveUp("every row fails on its own, so no sample is to blame")
            guilty = [row for row, company in found if self._is_guilty(row, company)]
            if not guilty and self._tile and self._needed is not None:
                # A row that fails for lack of a partner, as in a contrastive loss, finds one in its own copies.
                return GuiltyRows([self._needed], _NEEDED)
            if not guilty or self._fails([row for row in range(self.size) if row not in guilty], exactly=True):
                raise GiveUp(_INTERACT if self._all_ran else _NOT_RUN)
        except GiveUp as reason:
            return GuiltyRows(None, str(reason), everywhere=self._all_failed)
        return GuiltyRows(guilty)

    def _among(self, suspects: list[int]) -> GuiltyRows:
        if len(suspects) == self.size > 1:
            raise GiveUp("every row holds such a value, so no sample is to blame")
        if len(suspects) == 1:
            return GuiltyRows(suspects)
        if len(suspects) > BUDGET // 2:
            return GuiltyRows(suspects, "these rows hold the bad values; they are too many to replay one by one")
        clean = [row for row in range(self.size) if row not in suspects][:2]
        return GuiltyRows(
            [row for row in suspects if self._fails([row, *clean], exactly=True) is not False] or suspects
        )

    def _hinted(self, hints: list[int]) -> GuiltyRows | None:
        rest = sorted(set(range(self.size)).difference(hints))
        if self._fails(rest) is not False:
            return None
        if len(hints) > BUDGET // 2:
            return GuiltyRows(hints, "the step is healthy without these rows; they are too many to replay one by one")
        if len(hints) == 1:
            self._needed = hints[0]
        self._innocent = rest
        guilty = [row for row in hints if self._is_guilty(row, ())]
        if guilty == hints or (guilty and self._fails([r for r in range(self.size) if r not in guilty]) is False):
            return GuiltyRows(guilty)
        self._innocent = []
        return None

    def _within(self, rows: list[int], company: Sequence[int] = ()) -> list[tuple[int, Sequence[int]]]:
        """Of rows that fail together, each that fails without the others, and the innocent row that it needs."""
        if len(rows) == 1:
            return [(rows[0], company)]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        outcomes = [self._fails([*half, *company]) for half in halves]
        if outcomes == [None, None]:
            raise GiveUp(_NOT_RUN)
        if not any(outcomes):
            # An outlier needs another row to stand out from. Any will do, which tells it from one of a pair.
            others = [row for row in self._innocent if row not in rows]
            company = others[:1]
            outcomes = [len(others) > 1 and all(self._fails([*h, o]) for o in (others[0], others[-1])) for h in halves]
            if not any(outcomes):
                return []
        self._innocent += [row for half, fails in zip(halves, outcomes, strict=True) if fails is False for row in half]
        if not self._innocent and self.spent >= _PATIENCE < self.size:
            raise GiveUp("every part of the batch that was tried fails, so no sample is to blame")
        return [
            found
            for half, fails in zip(halves, outcomes, strict=True)
            if fails
            for found in self._within(half, company)
        ]

    def _is_guilty(self, row: int, company: Sequence[int]) -> bool:
        """Whether `row` fails at the origin. Alone it may fail earlier for another reason, as a spread of one does."""
        if self._fails([row, *company], exactly=True):
            return True
        others = self._innocent
        outcomes = set()  # a step with lengths of its own may not run beside one of them, which shows nothing
        for other in (others[0], others[-1]) if len(others) > 1 else ():
            outcomes.add(self._fails([row, other], exactly=True))
            if False in outcomes:
                return False
        return True in outcomes

    def _fails(self, rows: list[int], exactly: bool = False) -> bool | None:
        outcome = None if self._tile else self._spend(rows, exactly)
        if outcome is None:  # the step wants a batch of its usual size, or at least of two
            self._tile |= len(rows) > 1
            kept, filling = set(rows), itertools.cycle(rows)  # in their places, so that an index of a row still holds
            outcome = self._spend([row if row in kept else next(filling) for row in range(self.size)], exactly)
        self._all_ran &= outcome is not None
        return outcome

    def _spend(self, rows: list[int], exactly: bool) -> bool | None:
        if self.spent >= self._budget:
            raise GiveUp(f"too many rows fail to name them in {BUDGET} replays")
        self.spent += 1
        outcome = self._replay(rows, exactly)
        self._all_failed &= outcome is not False
        return outcome


_NOT_RUN = "the step does not run on a part of the batch, so the samples to blame are not known"
_NEEDED = "the bad value arises in this row, and the step is healthy without it; it could not be replayed alone"
_INTERACT = "no row fails on its own: rows interact, or the fault does not depend on the data"
