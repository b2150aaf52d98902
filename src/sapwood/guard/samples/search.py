"""The search for a fault's samples, over replays of parts of the batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sapwood._text import listed, plural
from sapwood.guard.blame import raised
from sapwood.guard.blame.taint import Rows
from sapwood.guard.blame.trace import Trace, find_origin
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.samples.batch import RowBatch
from sapwood.guard.samples.bisect import BUDGET, Search
from sapwood.guard.samples.collated import Collated
from sapwood.guard.samples.scope import Samples, SearchScope
from sapwood.guard.samples.written import written_rows
from sapwood.guard.step.damage import Damage
from sapwood.guard.step.inputs import Arguments, Inputs

__all__ = ["Narrowed", "SampleSearch", "Samples", "narrowed"]

_READINGS = 2
"""How many ways of reading the arguments as rows are tried."""
_PARTS = (2, 8, 32)
"""Into how many parts a batch is cut, in turn, when its replay does not fit in memory."""


@dataclass(frozen=True)
class SampleSearch:
    """The live step did `damage`, or raised `error`, as the `trace` shows.

    Unless it `replays`, only rows that hold a bad input are found. With `rivals`, other ranks fail by themselves.
    """

    replayer: Replayer
    trace: Trace
    damage: Sequence[Damage]
    error: BaseException | None
    replays: bool
    rivals: bool

    def run(self, *, may_fetch: bool = True) -> Samples:
        """Search. Unless it `may_fetch`, none of a dataset's own code runs."""
        if not self.replayer.rerun.has_rows:
            return Samples()
        for draw in self.replayer.rerun.draws:
            draw.may_fetch = may_fetch
        scope = SearchScope.of(self.replayer.rerun)
        parts = scope.micro_batches(self.trace.outcome.layouts) if self.replays else []
        guilty = [position for position, part in enumerate(parts) if self.fails(part.arguments, exactly=True)]
        if 1 < len(guilty) < len(parts):
            return Samples(lines=(f"micro-batches {listed(guilty, 8)} of {len(parts)}",))
        if len(guilty) == 1:
            scope = parts[guilty[0]]
        return self._among_drawn(scope) or self._within(scope)

    def fails(self, part: Arguments, exactly: bool) -> bool | None:
        """Whether the step fails on `part`: in any like way, or `exactly` as it did. None if it cannot run on it."""
        replayer, error, origin = self.replayer, self.error, self.trace.origin
        if error is not None or not (exactly or self.rivals):
            with replayer.run(arguments=replayer.arguments(part)) as outcome:
                if error is not None and raised.is_alike(outcome.error, error):
                    return True
                return None if outcome.error else error is None and bool(outcome.like(self.damage or None))
        trace = find_origin(replayer, self.damage or None, part)
        if trace.failure or trace.origin is None or origin is None:
            return None if trace.failure else bool(trace.damage)
        # In a list of samples, an input's path changes with its place.
        return (trace.origin.phase, trace.origin.site) == (origin.phase, origin.site)

    def _among_drawn(self, scope: SearchScope) -> Samples | None:
        """Search among the loader's own samples, where a `collate_fn` has laid them out in some way of its own."""
        if scope.draw is None or not self.replays or self.replayer.group is not None:
            return None
        collated = Collated.of(scope.arguments, scope.draw)
        if collated is None:
            return None

        def fails_on(positions: list[int], exactly: bool) -> bool | None:
            arguments = collated.take(positions)
            return None if arguments is None else self.fails(arguments, exactly)

        found = Search(len(scope.draw.indices), fails_on, fixed=True).run()
        return scope.drawn_samples(found.rows, self.trace.outcome.layouts) if found.rows else None

    def _within(self, scope: SearchScope) -> Samples:
        origin, layouts, pointed = self.trace.origin, self.trace.outcome.layouts, self._pointed()
        leaf = origin.leaf if origin is not None and origin.phase == "input" else None
        # A rank that cut its batch would have one like no other's.
        is_fixed = scope.rerun.fixed_shapes or self.replayer.group is not None
        readings = [batch for batch in scope.readings(layouts) if scope.counts_samples(batch, layouts)][:_READINGS]
        budget, first = BUDGET, None
        for batch in readings:
            suspects = None
            if leaf is not None and origin is not None:
                suspects = batch.bad_rows(leaf, masks=origin.deliberate) or batch.bad_rows(leaf, masks=True)
                if not suspects and getattr(origin.values, "ndim", 0) > 1:
                    continue
                if not suspects:  # a vector of another length is a setting, such as the classes' weights
                    break
            if not self.replays:
                return scope.samples(batch, suspects) if suspects else scope.no_samples()
            search = Search(batch.size, functools.partial(self._fails_on, batch), budget, is_fixed)
            found = search.run(suspects, pointed.samples(batch.size) if pointed else ())
            if found.rows:
                return scope.samples(batch, found.rows, found.note)
            budget, first = budget - search.spent, first or found
            if not found.everywhere:  # else the guilty sample may lie in a part that was left whole
                break
        may_be_written = first is not None and first.everywhere and self._is_born_in_the_loop()
        if may_be_written and (written := written_rows(self.replayer, readings[0])):
            return scope.samples(readings[0], written, "the step itself wrote the value there; it was not in the data")
        is_elsewhere = first.everywhere if first else leaf is None and self.replays and not layouts.samples
        # Another first dimension counts something else, such as matrices or positions.
        sizes = layouts.sizes | {batch.size for batch in readings}
        if is_elsewhere and pointed is not None and pointed.size in sizes and 0 < 2 * len(pointed.bad) <= pointed.size:
            why = "every part of them fails" if first else "they have no rows"
            rows = f"{plural(len(pointed.bad), 'row')} {listed(pointed.bad, 8)} of {pointed.size}"
            return scope.no_samples(
                f"not among the arguments, since {why}; at the origin, the bad values lie in {rows}"
            )
        return scope.no_samples(first and first.note)

    def _is_born_in_the_loop(self) -> bool:
        origin = self.trace.origin
        return (
            origin is not None and origin.phase == "forward" and origin.site is not None and origin.site.module is None
        )

    def _fails_on(self, batch: RowBatch, rows: list[int], exactly: bool) -> bool | None:
        return self.fails(batch.take(rows), exactly)

    def _pointed(self) -> Rows | None:
        """Where the bad elements lie in their own tensor."""
        origin, refused = self.trace.origin, self.trace.refusal and self.trace.refusal.value
        return origin.rows if origin else refused and Rows.of(refused.bad.contiguous())


class Narrowed(NamedTuple):
    """A replayer of some `rows` of a batch, and its trace."""

    replayer: Replayer
    trace: Trace
    batch: RowBatch
    rows: range

    def in_whole_batch(self, found: Samples) -> Samples:
        if not found.rows:
            return Samples()
        note = "other rows, which were not replayed, may fail too"
        return SearchScope.of(self.replayer.rerun).samples(self.batch, [self.rows[row] for row in found.rows], note)


def narrowed(replayer: Replayer, damage: Sequence[Damage], layouts: Layouts, *, record: bool) -> Narrowed | None:
    """The first part of the batch that fits in memory and fails as the whole did."""
    if replayer.rerun.fixed_shapes or replayer.group is not None:
        return None
    for batch in RowBatch.readings(replayer.rerun.inputs.kept(), layouts)[:1]:
        for length in dict.fromkeys(max(2, -(-batch.size // count)) for count in _PARTS):
            for start in range(0, batch.size if length < batch.size else 0, length):
                rows = range(min(start, batch.size - length), min(start + length, batch.size))
                inputs = Inputs(batch.take(rows), replayer.training.index())
                part = replace(replayer, rerun=replayer.rerun._replace(inputs=inputs))
                trace = find_origin(part, damage or None, record=record)
                if trace.link is not None:
                    return Narrowed(part, trace, batch, rows)
                if trace.is_out_of_memory:
                    break
            else:
                return None
    return None
