"""A CSV file as typed rows."""

import contextlib
import csv
import dataclasses
import math
import warnings
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from sapwood._files import PathLike
from sapwood.data.errors import described, quoted
from sapwood.data.manifests.cells import read_columns
from sapwood.data.manifests.layout import find_layout
from sapwood.data.manifests.source import TextFile, load
from sapwood.data.manifests.splitting import long_cells
from sapwood.data.manifests.table import read_table
from sapwood.data.values.fields import Field, fields_of, row_builder

Row = TypeVar("Row")
Key = str | tuple[str, ...]

_SUMMED = (int, float, Decimal)


class _Format(TypedDict, total=False):
    header: bool
    delimiter: str | None
    encoding: str | None
    quoting: bool | int | None


@overload
def read_csv(
    path: PathLike, row_type: type[Row], *, key: None = None, many: Literal[False] = False, **format: Unpack[_Format]
) -> list[Row]: ...
@overload
def read_csv(
    path: PathLike, row_type: type[Row], *, key: Key, many: bool = False, **format: Unpack[_Format]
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
    quoting: bool | int | None = None,
) -> list[Row] | dict[Any, Any]:
    """The rows of a CSV file as instances of a dataclass, filled by column name or, without `header`, by position.

    The result is a list; with `key` (a field's name, or a tuple of names) a dict from each row's key to the row;
    with `many` too, to the list of its rows. The delimiter, the encoding, and whether quotes enclose cells or are
    text (`quoting=False`) are found unless given. A file that is broken or ambiguous is a ManifestError.
    """
    fields = fields_of(row_type)
    _check_arguments(row_type, fields, key, many, delimiter)
    quoting = _as_bool(quoting)
    source = load(path, encoding)
    with long_cells():
        layout = find_layout(source, fields, header, delimiter, quoting)
        table = read_table(source, layout)
    columns = read_columns(source, layout, table)
    rows: list[Row] = []
    try:
        rows.extend(map(row_builder(row_type, [column.field for column in layout.columns]), *columns))
    except Exception as error:
        cause = f"{row_type.__name__} refused the row with {described(error)}"
        raise source.error(cause, table.lines[len(rows)]) from error
    if table.fault:
        raise table.fault
    if len(rows) > 2 and table.says_total and any(map(_ends_with_sum, columns)):
        last = quoted(layout.dialect.delimiter.join(table.last))
        cause = f"the last row, {last}, looks like a total; it was kept, so remove it if it is not a sample"
        warnings.warn(str(source.error(cause, table.lines[-1])), stacklevel=2)
    return rows if key is None else _keyed(source, table.lines, rows, key, many)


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


def _as_bool(quoting: object) -> bool | None:
    """The csv module's constants are taken too, since QUOTE_NONE is true and QUOTE_MINIMAL is false."""
    if quoting is None or isinstance(quoting, bool):
        return quoting
    if quoting not in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, csv.QUOTE_NONE):
        raise ValueError(
            f"quoting must be True (quotes enclose cells), False (they are text) or None, found {quoted(quoting)}"
        )
    return quoting != csv.QUOTE_NONE


def _ends_with_sum(column: Sequence[Any]) -> bool:
    with contextlib.suppress(OverflowError, ValueError):  # no float holds it
        if type(column[-1]) in _SUMMED:
            *above, total = (float(number) for number in column if type(number) in _SUMMED)
            return total != 0 and math.isclose(sum(above), total, rel_tol=1e-3)
    return False


def _keyed(source: TextFile, lines: list[int], rows: list[Row], key: Key, many: bool) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    column = key if isinstance(key, str) else ", ".join(key)
    for index, row in enumerate(rows):
        value = getattr(row, key) if isinstance(key, str) else tuple(getattr(row, name) for name in key)
        try:
            kept = result.setdefault(value, [] if many else row)
        except TypeError:
            cause = f"expected a key that can be hashed, found {quoted(value)}; make its field a tuple"
            raise source.error(cause, lines[index], column) from None
        if many:
            kept.append(row)
        elif kept is not row:
            first = lines[list(result).index(value)]
            cause = f"duplicate key {quoted(value)}, first seen on line {first}; pass many=True to keep every row"
            raise source.error(cause, lines[index], column)
    return result
