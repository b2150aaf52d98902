"""The search for a fault's samples, over replays of parts of the batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sapwood._text import listed, plural
from sapwood.guard.blame.taint import Origin, Rows
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.samples.batch import Batch, micro_batches
from sapwood.guard.samples.bisect import BUDGET, GuiltyRows, Search
from sapwood.guard.step.inputs import Arguments, Rerun

Fails = Callable[[Arguments, bool], bool | None]
"""Whether the step fails on these arguments: in any like way, or `exactly` as it did. None if it cannot run on them."""

_READINGS = 2
"""How many ways of reading the arguments as rows are tried."""


class Samples(NamedTuple):
    rows: list[int] | None = None
    indices: list[int] | None = None
    lines: tuple[str, ...] = ()


@dataclass
class SampleSearch:
    """`pointed` are the rows that the bad elements lie in. With no `fails`, nothing is replayed."""

    rerun: Rerun
    fails: Fails | None
    pointed: Rows | None
    origin: Origin | None
    layouts: Layouts
    fixed_shapes: bool
    has_innocent_rows: bool = False
    """Whether the search has named some rows, and not all."""

    def run(self) -> Samples:
        if not self.rerun.has_rows:
            return Samples()
        arguments, indices, where = self.rerun.inputs.kept(), self.rerun.indices, ""
        leaf = self.origin.leaf if self.origin is not None and self.origin.phase == "input" else None
        parts = micro_batches(self.rerun, self.layouts)
        if len(indices) > 1:
            indices = indices if len(indices) == len(parts) else []
        if self.fails is not None and 1 < len(parts) <= BUDGET:
            guilty = [position for position, part in enumerate(parts) if self.fails(part, True)]
            if len(guilty) == 1:
                where = f"micro-batch {guilty[0]} of {len(parts)}"
                arguments, indices = parts[guilty[0]], indices[guilty[0] : guilty[0] + 1] or indices
            elif 0 < len(guilty) < len(parts):
                return Samples(lines=(f"micro-batches {listed(guilty, 8)} of {len(parts)}",))
        batch, found = self._search(arguments, leaf)
        if batch is None or not found.rows:
            return Samples(lines=tuple(filter(None, (where, found.note))))
        return self._described(batch, found.rows, indices, where, found.note)

    def run_within(self, whole: Batch, rows: range) -> Samples:
        """For a `rerun` that has only these `rows` of the `whole` batch."""
        found = self.run().rows
        note = "other rows, which were not replayed, may fail too"
        return self._described(whole, [rows[r] for r in found], self.rerun.indices, "", note) if found else Samples()

    def _described(
        self, batch: Batch, rows: list[int], indices: Sequence[list[int]], where: str, note: str | None
    ) -> Samples:
        self.has_innocent_rows = len(rows) < batch.size
        known = indices[0] if len(indices) == 1 and len(indices[0]) == batch.size else None
        lines = batch.describe(rows, self.rerun.caption, known, micro_batch=bool(where))
        lines = [f"{where}, {line}" for line in lines[:1] if where] + lines[bool(where) :]
        known = known or batch.indices()
        return Samples(rows, known and [known[row] for row in rows], (*lines, *filter(None, [note])))

    def _search(self, arguments: Arguments, leaf: str | None) -> tuple[Batch | None, GuiltyRows]:
        budget, first = BUDGET, None
        for batch in Batch.readings(arguments, self.layouts)[:_READINGS]:
            suspects = None
            if leaf is not None and self.origin is not None:
                suspects = batch.bad_rows(leaf, masks=self.origin.deliberate) or batch.bad_rows(leaf, masks=True)
                if not suspects and getattr(self.origin.values, "ndim", 0) > 1:
                    continue
                if not suspects:  # a vector of another length is a setting, such as the classes' weights
                    break
            if self.fails is None:
                return batch, GuiltyRows(suspects)
            search = Search(batch.size, functools.partial(self._fails, batch), budget, self.fixed_shapes)
            found = search.run(suspects, self._hints(batch.size))
            if found.rows:
                return batch, found
            budget, first = budget - search.spent, first or found
            if not found.everywhere:  # else the guilty sample may lie in a part that was left whole
                break
        pointed = self.pointed
        is_elsewhere = first.everywhere if first else leaf is None and self.fails is not None
        is_elsewhere &= first is not None or not self.layouts.samples
        if is_elsewhere and pointed is not None and 0 < 2 * len(pointed.bad) <= pointed.size:
            why = "every part of them fails" if first else "they have no rows"
            rows = f"{plural(len(pointed.bad), 'row')} {listed(pointed.bad, 8)} of {pointed.size}"
            return None, GuiltyRows(
                note=f"not among the arguments, since {why}; at the origin, the bad values lie in {rows}"
            )
        return None, first or GuiltyRows()

    def _fails(self, batch: Batch, rows: list[int], exactly: bool) -> bool | None:
        assert self.fails is not None
        return self.fails(batch.take(rows), exactly)

    def _hints(self, size: int) -> list[int]:
        """The samples that the bad elements point to, if their tensor has one row, or several, for each."""
        if self.pointed is None or self.pointed.size % size:
            return []
        return sorted({row // (self.pointed.size // size) for row in self.pointed.bad})
