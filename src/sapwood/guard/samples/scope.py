"""The arguments in which samples are looked for, and the lines that name the samples found there."""

from collections.abc import Sequence
from typing import NamedTuple

from sapwood import tree
from sapwood._text import counted, listed, printable
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.samples.batch import RowBatch, micro_batches
from sapwood.guard.samples.bisect import BUDGET
from sapwood.guard.samples.draws import Draw
from sapwood.guard.step.inputs import Arguments, Rerun

_SHOWN = 8
"""So many samples get a line of their own, as so many rows do."""


class Samples(NamedTuple):
    rows: list[int] | None = None
    indices: list[int] | None = None
    lines: tuple[str, ...] = ()
    stand_out: bool = False
    """Whether these are some of the rows, and not all."""


class SearchScope(NamedTuple):
    """The arguments in which samples are looked for: the step's, or those of the micro-batch that has this `name`."""

    rerun: Rerun
    arguments: Arguments
    draw: Draw | None
    name: str = ""

    @classmethod
    def of(cls, rerun: Rerun) -> "SearchScope":
        arguments = rerun.inputs.kept()
        draw = rerun.draws[0] if len(rerun.draws) == 1 else None
        if draw is not None and not draw.fields and draw.places_among(tree.leaves(arguments)) is None:
            draw = None  # the step's inputs are not from that batch
        return cls(rerun, arguments, draw)

    def micro_batches(self, layouts: Layouts) -> list["SearchScope"]:
        parts = micro_batches(self.rerun, layouts)
        if len(parts) > BUDGET:
            return []
        draws: Sequence[Draw | None] = self.rerun.draws
        if len(draws) != len(parts):
            draws = [self.draw] * len(parts)
        return [
            SearchScope(self.rerun, part, draw, f"micro-batch {position} of {len(parts)}")
            for position, (part, draw) in enumerate(zip(parts, draws, strict=True))
        ]

    def readings(self, layouts: Layouts) -> list[RowBatch]:
        return RowBatch.readings(self.arguments, layouts, len(self.draw.indices) if self.draw else None)

    def counts_samples(self, batch: RowBatch, layouts: Layouts) -> bool:
        """Tell whether the rows of `batch` can be the loader's samples, and are not their tokens or their nodes."""
        if self.draw is None:
            return True
        drawn = len(self.draw.indices)
        if batch.size == drawn:
            return True
        return batch.size in layouts.sizes and (batch.size < drawn or batch.size % drawn == 0)

    def samples(self, batch: RowBatch, rows: list[int], note: str | None = None) -> Samples:
        """Name these rows, with their indices in the dataset if all of those are confirmed."""
        if self.draw is None:
            own = batch.indices()
            return self._named(batch, rows, [own[row] for row in rows] if own else None, note)
        leaves = tree.leaves(self.arguments)
        found = [self.draw.index_of(row, batch.size, leaves) for row in rows]
        indices = [index for index in found if index is not None]
        if len(indices) == len(rows):
            return self._named(batch, rows, indices, note)
        if batch.indices():
            return self._replace(draw=None).samples(batch, rows, note)
        drawn = f"the loader drew indices {listed(self.draw.indices, 4 * _SHOWN)}; which row each became is not known"
        named = self._named(batch, rows, None, note)
        return named._replace(lines=(*named.lines, drawn))

    def drawn_samples(self, positions: list[int], layouts: Layouts) -> Samples:
        """Name the samples at these positions of the loader's draw, by their rows if the batch has one for each."""
        draw = self.draw
        assert draw is not None and draw.samples is not None
        count = len(draw.indices)
        batch = next((each for each in self.readings(layouts) if each.size == count), None)
        by_row = {row: draw.indices[each] for each in positions if (row := draw.row_of(each)) is not None}
        if batch is not None and len(by_row) == len(positions):
            return self._named(batch, sorted(by_row), [by_row[row] for row in sorted(by_row)], None)

        lines = []
        for position in positions[:_SHOWN]:
            texts = [repr(leaf) for leaf in tree.leaves(draw.samples[position]) if isinstance(leaf, str)]
            details = [draw.describe(draw.indices[position]), *(printable(text, 120) for text in texts[:2])]
            lines.append(f"sample {position} of the {count} that the loader drew: {', '.join(details)}")
        if len(positions) > _SHOWN:
            lines.append(f"and {counted(len(positions) - _SHOWN, 'more sample')}")
        indices = [draw.indices[position] for position in positions]
        return Samples(None, indices, self._with_name(lines), stand_out=True)

    def _named(self, batch: RowBatch, rows: list[int], indices: list[int] | None, note: str | None) -> Samples:
        described = {}
        if self.draw is not None and indices is not None:
            described = {row: self.draw.describe(index) for row, index in zip(rows, indices, strict=True)}
        lines = batch.describe(rows, self.rerun.caption, described, micro_batch=bool(self.name))
        if note:
            lines.append(note)
        return Samples(rows, indices, self._with_name(lines), len(rows) < batch.size)

    def _with_name(self, lines: list[str]) -> tuple[str, ...]:
        if not self.name:
            return tuple(lines)
        return f"{self.name}, {lines[0]}", *lines[1:]

    def no_samples(self, note: str | None = None) -> Samples:
        return Samples(lines=tuple(filter(None, (self.name, note))))
