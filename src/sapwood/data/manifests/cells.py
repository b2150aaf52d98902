"""From the cells of each column to the values of its field."""

import contextlib
import enum
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Literal, get_origin

from sapwood.data.errors import described
from sapwood.data.manifests.layout import Layout
from sapwood.data.manifests.notation import COMMA, POINT, Notation, notation_of
from sapwood.data.manifests.source import TextFile
from sapwood.data.manifests.spelling import unescape
from sapwood.data.manifests.table import QUOTED_EMPTY, CsvTable
from sapwood.data.values.fields import Field
from sapwood.data.values.hints import native
from sapwood.data.values.scalars import SCALARS


def read_columns(source: TextFile, layout: Layout, table: CsvTable) -> list[Sequence[Any]]:
    """The values of each of the layout's columns."""
    notations = _notations(layout, table)
    try:
        fields = (column.field for column in layout.columns)
        return list(map(tuple, map(_read_cells, fields, table.cells, notations)))
    except Exception:  # again row by row, to report the first bad cell of the file and not of a column
        for line, *cells in zip(table.lines, *table.cells, strict=True):
            for column, cell, notation in zip(layout.columns, cells, notations, strict=True):
                try:
                    _read_cell(column.field, cell, notation)
                except Exception as error:
                    cause = described(error) + _advice(cell, column.title, line == table.lines[-1] and table.says_total)
                    raise source.error(cause, line, column.title) from error.__cause__
        raise


def _advice(cell: str, title: str, is_total: bool) -> str:
    if is_total:
        return "; this line looks like a total, so remove it"
    if not cell.strip():
        return "; fill it in, or add `| None` to the field's type"
    return "; this line looks like a header" if cell.strip().casefold() == title.casefold() else ""


def _notations(layout: Layout, table: CsvTable) -> list[Notation | None]:
    notations = [None if column.field.parse else notation_of(column.field.hint) for column in layout.columns]
    telling = [
        (native(column.field.kind) is int, notation, cells)
        for column, notation, cells in zip(layout.columns, notations, table.cells, strict=True)
        if notation and not (notation.default and "".join(cells).replace("-", "").isdigit())  # integers show nothing
    ]
    for _, notation, cells in telling:
        notation.observe(table.lines, cells)
    shown = {notation.convention for _, notation, _ in telling}
    semicolons = layout.dialect.delimiter == ";"
    for is_int, notation, cells in telling:
        # Beside decimal commas, 1.234 is as doubtful as 1,234. So is the integer 45.000 where semicolons are used.
        if COMMA in shown or (is_int and semicolons):
            notation.default = None
        # A mark that is a decimal one elsewhere in the file is not taken for a group's, whatever the field's type.
        if is_int and not notation.convention and COMMA not in shown:
            notation.observe_integers(table.lines, cells, POINT, zeros=not semicolons)
        if is_int and not notation.convention and POINT not in shown and (semicolons or COMMA in shown):
            notation.observe_integers(table.lines, cells, COMMA, zeros=False)
    return notations


def _read_cell(field: Field, cell: str, notation: Notation | None) -> Any:
    if not cell:
        return None if field.optional and cell is not QUOTED_EMPTY else field.convert("")
    return field.convert(notation.plain(cell) if notation else unescape(cell))


def _read_cells(field: Field, cells: Sequence[str], notation: Notation | None) -> Sequence[Any]:
    """`_read_cell` of each cell, for the common types with no Python call per cell."""
    kind = None if field.parse else field.kind
    if kind is str and "'" not in "".join(cells):
        if all(cells):
            return cells
        return [cell or (None if field.optional and cell is not QUOTED_EMPTY else "") for cell in cells]
    if kind is int or kind is float:
        with contextlib.suppress(ValueError):
            texts = notation.plain_floats(cells) if notation and kind is float else cells
            numbers = list(map(kind, filter(None, texts) if field.optional else texts))
            if kind is int or math.isfinite(sum(numbers)):  # `float` takes 1e999 for infinity
                remaining = iter(numbers)
                return numbers if len(numbers) == len(cells) else [next(remaining) if c else None for c in cells]
    if _is_immutable(kind) and not (field.optional and any(cell is QUOTED_EMPTY for cell in cells)):
        values = {cell: _read_cell(field, cell, notation) for cell in set(cells)}
        return list(map(values.__getitem__, cells))
    return [_read_cell(field, cell, notation) for cell in cells]


def _is_immutable(kind: Any) -> bool:
    """Whether rows may share one value."""
    return get_origin(kind) is Literal or (isinstance(kind, type) and issubclass(kind, (*SCALARS, enum.Enum, PurePath)))
