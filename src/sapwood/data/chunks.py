"""The rows below the header, a few hundred at a time, checked for shape and turned into columns."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
    text = source.lines(layout.start)
    quoting = layout.dialect.quoting(source.lines(layout.start)) if _quotes_matter(source, layout) else None
    first = layout.start + 1
    while block := list(itertools.islice(text, _ROWS)):
        cells = None if quoting else layout.dialect.split(block, layout.width)
        if cells and (columns := _regular_columns(cells, layout)):
            yield _chunk(layout, range(first, first + len(block)), columns)
            first += len(block)
        else:
            reader = layout.dialect.reader(itertools.chain(block, text))  # a quoted cell may go on past the block
            yield from _parsed(source, layout, reader, quoting, first)
            first += reader.line_num


def _parsed(
    source: Source, layout: Layout, reader: Any, quoting: Iterator[list[bool]] | None, first: int
) -> Iterator[Chunk]:
    """The next rows of `reader`, which stands at line `first`."""
    rows: list[list[str]] = []
    broken = None
    try:
        rows.extend(itertools.islice(reader, _ROWS))
    except parser(CELL_LIMIT).Error as error:
        broken = error
    lines: Sequence[int] = range(first, first + len(rows) + 1)
    if reader.line_num != len(rows):
        lines = list(itertools.accumulate((1 + line_breaks(",".join(row)) for row in rows), initial=first))
    fault = unreadable(source, lines[-1], broken) if broken else None
    lines = lines[:-1]

    with_quotes = set()
    for line, row, quotes in zip(lines, rows, quoting or (), strict=False):
        if any(quotes):
            row[:] = [cell or (QUOTED_EMPTY if q else "") for cell, q in zip(row, quotes, strict=True)]
            with_quotes.add(line)
    columns = None
    if set(map(len, rows)) == {layout.width}:
        columns = _regular_columns(functools.reduce(operator.iadd, rows, []), layout)
    if not columns:
        on_purpose = with_quotes if with_quotes and _may_be_all_empty(layout) else set()
        lines, rows, misshapen = _regular_rows(source, layout, lines, rows, on_purpose)
        columns, fault = list(zip(*rows, strict=True)), misshapen or fault
    if rows:
        yield _chunk(layout, lines, columns)
    if fault:
        raise fault


def _chunk(layout: Layout, lines: Sequence[int], columns: list[Sequence[str]]) -> Chunk:
    cells = [columns[column.index] for column in layout.columns]
    return Chunk(lines, [[cell.rstrip(" ") for cell in column] for column in cells] if layout.aligned else cells)


def _quotes_matter(source: Source, layout: Layout) -> bool:
    """Quotes tell empty text from None, and a row of empty texts from a blank line."""
    if layout.quotes_all or b'"' not in source.data:
        return False
    tells_none_from_empty = any(c.field.optional and c.field.cast("") is not None for c in layout.columns)
    return _may_be_all_empty(layout) or (tells_none_from_empty and b'""' in source.data)


def _may_be_all_empty(layout: Layout) -> bool:
    return all(column.field.accepts("") for column in layout.columns)


def _regular_columns(cells: list[str], layout: Layout) -> list[Sequence[str]] | None:
    """The columns of rows laid end to end, if it is plain without a look at each row that none is long or blank."""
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
