"""The rows below the header, checked for shape and turned into columns of text."""

import csv
import itertools
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood.data.errors import ManifestError, quoted
from sapwood.data.manifests.layout import Layout
from sapwood.data.manifests.source import TextFile
from sapwood.data.manifests.splitting import is_blank, unreadable

_TOTAL = re.compile(r"(?i)\s*(?:grand |sub)?(?:total[se]?|sum(?:me|a)?|gesamt\w*|totaal|итого|合计|合計)\b")


class _QuotedEmpty(str):
    pass


QUOTED_EMPTY = _QuotedEmpty()
"""Stands for `""` where the file uses quotes sparingly, so that it means empty text, not a missing value."""


@dataclass(frozen=True)
class CsvTable:
    """The rows that are not blank, as far as the first broken one. A bad cell above it is reported before `fault`."""

    lines: list[int]  # on which each row begins
    cells: list[Sequence[str]]  # for each of the layout's columns; in tuples, which the garbage collector passes over
    last: list[str]  # all the cells of the last row
    fault: ManifestError | None

    @property
    def says_total(self) -> bool:
        """Whether the last row is labelled as the total that a spreadsheet often ends with."""
        return any(map(_TOTAL.match, self.last))


def read_table(source: TextFile, layout: Layout) -> CsvTable:
    # Quotes tell empty text from None, and a row of empty texts from a blank line.
    may_be_blank = all(column.field.accepts("") for column in layout.columns)
    has_two_empties = any(c.field.optional and c.field.cast("") is not None for c in layout.columns)
    sparing = layout.dialect.quoting and not layout.quotes_all
    quoting: Iterator[list[bool]] = itertools.repeat([])
    if sparing and (b'"' in source.data if may_be_blank else has_two_empties and b'""' in source.data):
        quoting = layout.dialect.quoted_cells(source.lines(layout.start))

    indices = [column.index for column in layout.columns]
    pick = operator.itemgetter(*indices) if len(indices) > 1 else lambda row: [row[indices[0]]]
    reader = layout.dialect.reader(source.lines(layout.start))
    size = min(layout.width, layout.titled)
    line = first = layout.start + 1
    lines, last, fault = [], [], None
    cells: list[str] = []
    try:
        for row, quotes in zip(reader, quoting, strict=False):
            if quotes and any(quotes):
                row = [cell or (QUOTED_EMPTY if quote else "") for cell, quote in zip(row, quotes, strict=True)]
            if (row and row[0].strip()) or not is_blank(row) or (may_be_blank and any(quotes)):
                if len(row) != size and (fault := _wrong_length(source, layout, line, row)):
                    break
                lines.append(line)
                cells += pick(row)
                last = row
            line = first + reader.line_num
    except csv.Error as error:
        fault = unreadable(source, line, error)
    if layout.aligned:
        cells = [cell.rstrip(" ") for cell in cells]
    return CsvTable(lines, [tuple(cells[start :: len(indices)]) for start in range(len(indices))], last, fault)


def _wrong_length(source: TextFile, layout: Layout, line: int, row: list[str]) -> ManifestError | None:
    delimiter = layout.dialect.delimiter
    may_trail = is_blank(row) or delimiter == " " or len(row) in (layout.width, layout.titled)
    if len(row) >= min(layout.width, layout.titled) and may_trail and is_blank(row[layout.titled :]):
        return None
    counts = f"expected {layout.titled} cells, found {len(row)} in {quoted(delimiter.join(row))}"
    if len(row) > layout.titled:
        advice = f"put quotes around a cell that holds {quoted(delimiter)}"
        return source.error(f"the row is too long: {counts}; {advice}", line)
    lacking = min((c for c in layout.columns if c.index >= len(row)), key=lambda c: c.index, default=None)
    cause = f"the row is too short: {counts}; complete it or remove it"
    return source.error(cause, line, lacking.title if lacking else None)
