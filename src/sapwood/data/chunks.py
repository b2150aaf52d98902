"""The rows below the header, a few hundred at a time, checked for shape and turned into columns."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood.data.errors import ManifestError, manifest_error, quoted
from sapwood.data.layout import Layout
from sapwood.data.source import Source, line_breaks
from sapwood.data.splitting import CELL_LIMIT, is_blank, parser, unreadable

# Few enough that a chunk stays in the CPU's cache, and that its rows are gone before the garbage collector,
# which starts after 700 new containers, looks at them.
_ROWS = 256


class _QuotedEmpty(str):
    pass


QUOTED_EMPTY = _QuotedEmpty()
"""Stands for `""` where the file uses quotes sparingly, so that it means empty text, not a missing value."""


@dataclass(frozen=True)
class Chunk:
    lines: Sequence[int]  # on which each row begins
    cells: list[Sequence[str]]  # for each of the layout's columns


def chunks(source: Source, layout: Layout) -> Iterator[Chunk]:
    """Every row that is not blank. The rows above a broken one come before its error."""
    reader = layout.dialect.reader(source.lines(layout.start))
    quoting = layout.dialect.quoting(source.lines(layout.start)) if _quotes_matter(source, layout) else None
    blank_can_be_row = all(column.field.accepts("") for column in layout.columns)
    while True:
        first = layout.start + reader.line_num + 1
        rows: list[list[str]] = []
        broken = None
        try:
            rows.extend(itertools.islice(reader, _ROWS))
        except parser(CELL_LIMIT).Error as error:
            broken = error
        if not rows and not broken:
            return
        lines: Sequence[int] = range(first, layout.start + reader.line_num + 2)
        if broken or len(lines) != len(rows) + 1:
            lines = list(itertools.accumulate((1 + line_breaks(",".join(row)) for row in rows), initial=first))
        fault = unreadable(source, lines[-1], broken) if broken else None
        lines = lines[:-1]

        on_purpose: set[int] = set()
        if quoting:
            for line, row, quotes in zip(lines, rows, quoting, strict=False):
                if any(quotes):
                    row[:] = [cell or (QUOTED_EMPTY if q else "") for cell, q in zip(row, quotes, strict=True)]
                    on_purpose.update([line] * blank_can_be_row)
        columns = _regular_columns(rows, layout)
        if columns is None:
            lines, rows, misshapen = _regular_rows(source, layout, lines, rows, on_purpose)
            columns, fault = list(zip(*rows, strict=True)), misshapen or fault
        if rows:
            cells = [columns[column.index] for column in layout.columns]
            yield Chunk(lines, [[cell.rstrip(" ") for cell in c] for c in cells] if layout.aligned else cells)
        if fault:
            raise fault


def _quotes_matter(source: Source, layout: Layout) -> bool:
    """Quotes tell empty text from None, and a row of empty texts from a blank line."""
    if layout.quotes_all or b'"' not in source.data:
        return False
    fields = [column.field for column in layout.columns]
    return all(field.accepts("") for field in fields) or (
        b'""' in source.data and any(field.optional and field.cast("") is not None for field in fields)
    )


def _regular_columns(rows: list[list[str]], layout: Layout) -> list[Sequence[str]] | None:
    """The columns, if it is plain without a look at each row that none is short, long or blank."""
    if set(map(len, rows)) != {layout.width}:
        return None
    cells: list[str] = functools.reduce(operator.iadd, rows, [])  # `zip(*rows)` would make an iterator for each row
    columns: list[Sequence[str]] = [cells[index :: layout.width] for index in range(layout.width)]
    regular = any(all(map(str.strip, column)) for column in columns) and all(map(is_blank, columns[layout.titled :]))
    return columns if regular else None


def _regular_rows(
    source: Source, layout: Layout, lines: Sequence[int], rows: list[list[str]], on_purpose: set[int]
) -> tuple[list[int], list[list[str]], ManifestError | None]:
    """The rows that are not blank and their lines, as far as the first of the wrong length; and its error."""
    kept_lines: list[int] = []
    kept: list[list[str]] = []
    size = min(layout.width, layout.titled)
    for line, row in zip(lines, rows, strict=True):
        blank = is_blank(row)
        if blank and line not in on_purpose:
            continue
        may_trail = blank or layout.dialect.delimiter == " " or len(row) in (layout.width, layout.titled)
        if len(row) < size or not (may_trail and is_blank(row[layout.titled :])):
            return kept_lines, kept, _misshapen(source, layout, line, row)
        kept_lines.append(line)
        kept.append(row[:size])
    return kept_lines, kept, None


def _misshapen(source: Source, layout: Layout, line: int, row: list[str]) -> ManifestError:
    delimiter = layout.dialect.delimiter
    counts = f"expected {layout.titled} cells, found {len(row)} in {quoted(delimiter.join(row))}"
    if len(row) > layout.titled:
        advice = f"put quotes around a cell that holds {quoted(delimiter)}"
        return manifest_error(source.path, f"the row is too long: {counts}; {advice}", line)
    lacking = min((c for c in layout.columns if c.index >= len(row)), key=lambda c: c.index, default=None)
    cause = f"the row is too short: {counts}; complete it or remove it"
    return manifest_error(source.path, cause, line, lacking.title if lacking else None)
