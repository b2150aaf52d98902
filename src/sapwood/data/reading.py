"""A CSV file as typed rows."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, overload

from sapwood._files import PathLike
from sapwood.data.building import rows_builder
from sapwood.data.cells import read_cell, read_cells
from sapwood.data.chunks import Chunk, chunks
from sapwood.data.errors import described, manifest_error, quoted
from sapwood.data.fields import Field, fields_of
from sapwood.data.layout import Layout, find_layout
from sapwood.data.notation import COMMA, Notation, notation_of
from sapwood.data.source import Source, load

Row = TypeVar("Row")
Key = str | tuple[str, ...]


@overload
def read_csv(
    path: PathLike,
    row_type: type[Row],
    *,
    key: None = None,
    many: Literal[False] = False,
    header: bool = True,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> list[Row]: ...
@overload
def read_csv(
    path: PathLike,
    row_type: type[Row],
    *,
    key: Key,
    many: bool = False,
    header: bool = True,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> dict[Any, Any]: ...
def read_csv(
    path: PathLike,
    row_type: type[Row],
    *,
    key: Key | None = None,
    many: bool = False,
    header: bool = True,
    delimiter: str | None = None,
    encoding: str | None = None,
) -> list[Row] | dict[Any, Any]:
    """The rows of a CSV file as instances of a dataclass, filled by column name or, without `header`, by position.

    The result is a list; with `key` (a field's name, or a tuple of names) a dict from each row's key to the row;
    with `many` too, to the list of its rows. The delimiter and the encoding are found unless given. A file that is
    broken or ambiguous is a ManifestError.
    """
    fields = fields_of(row_type)
    _check_arguments(row_type, fields, key, many, delimiter)
    source = load(path, encoding)
    layout = find_layout(source, fields, header, delimiter)
    try:
        lines, rows = _read(source, layout, row_type, _first_guess(layout), surveyed=False)
    except _LocalNotation:
        lines, rows = _read(source, layout, row_type, _survey(source, layout), surveyed=True)
    return rows if key is None else _keyed(path, lines, rows, key, many)


class _LocalNotation(Exception):
    """A cell has a notation that only its whole column explains, and that may change how earlier cells read."""


def _check_arguments(row_type: Any, fields: Sequence[Field], key: Key | None, many: bool, delimiter: Any) -> None:
    if not fields:
        raise TypeError(f"{row_type.__name__} has no fields to fill; annotate them, and decorate it with @dataclass")
    if many and key is None:
        raise ValueError("many=True groups the rows by a key; pass key= too")
    known = [field.name for field in dataclasses.fields(row_type)]
    for name in () if key is None else key if isinstance(key, tuple) else [key]:
        if not (isinstance(name, str) and (name in known or hasattr(row_type, name))):
            raise ValueError(f"key must name a field of {row_type.__name__} ({', '.join(known)}), found {quoted(name)}")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, not a quote or a line break, found {quoted(delimiter)}")


def _read(
    source: Source, layout: Layout, row_type: type[Row], notations: list[Notation | None], surveyed: bool
) -> tuple[Iterator[int], list[Row]]:
    """The line of each row, and the rows."""
    fields = [column.field for column in layout.columns]
    build = rows_builder(row_type, fields)
    lines = []
    rows: list[Row] = []
    for chunk in chunks(source, layout):
        lines.append(chunk.lines)
        done = len(rows)
        try:
            values = list(map(read_cells, fields, chunk.cells, notations))
        except Exception:  # again row by row, to report the first bad cell of the file and not of a column
            values = list(zip(*_row_by_row(source, layout, chunk, notations, surveyed), strict=True))
        try:
            rows.extend(build(*values))
        except Exception as error:
            cause = f"{row_type.__name__} refused the row with {described(error)}"
            raise manifest_error(source.path, cause, chunk.lines[len(rows) - done]) from error
    return itertools.chain.from_iterable(lines), rows


def _row_by_row(
    source: Source, layout: Layout, chunk: Chunk, notations: list[Notation | None], surveyed: bool
) -> Iterator[list[Any]]:
    for line, *cells in zip(chunk.lines, *chunk.cells, strict=True):
        values = []
        for column, cell, notation in zip(layout.columns, cells, notations, strict=True):
            try:
                values.append(read_cell(column.field, cell, notation))
            except Exception as error:
                if not surveyed and (local := _notation(column.field)) and local.readings(cell):
                    raise _LocalNotation from None
                cause = described(error)
                if not cell.strip():
                    cause += "; fill it in, or add `| None` to the field's type"
                elif cell.strip().casefold() == column.title.casefold():
                    cause += "; this line looks like a header"
                raise manifest_error(source.path, cause, line, column.title) from error.__cause__
        yield values


def _notation(field: Field) -> Notation | None:
    return None if field.parse else notation_of(field.kind)


def _first_guess(layout: Layout) -> list[Notation | None]:
    """Plain notation, except that where semicolons are used, the integer 45.000 may well be 45000."""
    notations = [
        _notation(column.field) if column.field.kind is int and layout.dialect.delimiter == ";" else None
        for column in layout.columns
    ]
    for notation in filter(None, notations):
        notation.default = None
    return notations


def _survey(source: Source, layout: Layout) -> list[Notation | None]:
    """Each column's notation, from a pass over the whole file."""
    notations = [guess or _notation(c.field) for guess, c in zip(_first_guess(layout), layout.columns, strict=True)]
    for chunk in chunks(source, layout):
        for notation, cells in zip(notations, chunk.cells, strict=True):
            if notation:
                notation.observe(chunk.lines, cells)
    if any(notation and notation.convention == COMMA for notation in notations):
        for notation in filter(None, notations):
            notation.default = None  # beside a column with decimal commas, 1.234 is as doubtful as 1,234
    return notations


def _keyed(path: PathLike, lines: Iterator[int], rows: list[Row], key: Key, many: bool) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for index, row in enumerate(rows):
        value = getattr(row, key) if isinstance(key, str) else tuple(getattr(row, name) for name in key)
        if many:
            result.setdefault(value, []).append(row)
        elif result.setdefault(value, row) is not row:
            line_of = list(lines)
            first = line_of[list(result).index(value)]
            cause = f"duplicate key {quoted(value)}, first seen on line {first}; pass many=True to keep every row"
            raise manifest_error(path, cause, line_of[index], key if isinstance(key, str) else ", ".join(key))
    return result
