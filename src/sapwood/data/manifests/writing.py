"""Typed rows as a CSV file."""

import dataclasses
import gzip
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sapwood._files import PathLike, atomic_write
from sapwood.data.errors import described, manifest_error, quoted
from sapwood.data.manifests.quoting import has_quoting
from sapwood.data.manifests.source import EXPANSION_RULE, expansion_limit
from sapwood.data.manifests.spelling import as_cell, spell
from sapwood.data.values.fields import Field, fields_of, row_builder, same


def write_csv(
    path: PathLike, rows: Iterable[Any], *, row_type: type | None = None, spreadsheet_safe: bool = True
) -> None:
    """Write instances of one dataclass so that `read_csv` gives them back equal, or else leave `path` as it was.

    `row_type` is needed only if there may be no rows. With `spreadsheet_safe`, text that a spreadsheet would run as
    a formula gets an apostrophe in front, which `read_csv` takes off. A name that ends in `.tsv` is written with
    tabs, and one that ends in `.gz` is compressed.
    """
    if isinstance(rows, Mapping):
        raise TypeError("expected rows, found a dict; pass its values()")
    rows = iter(rows)
    first = list(itertools.islice(rows, 1))
    if row_type is None and not first:
        raise ValueError("there are no rows to take the column names from; pass row_type=")
    row_type = row_type or type(first[0])
    name = os.fspath(path).lower()
    fields = _columns(row_type)
    # A header of one name shows no delimiter, and is read as having commas.
    delimiter = "\t" if name.removesuffix(".gz").endswith(".tsv") and len(fields) > 1 else ","
    body = "".join(_lines(path, itertools.chain(first, rows), row_type, fields, delimiter, spreadsheet_safe))
    titles = [as_cell(field.title, spreadsheet_safe) for field in fields]
    if has_quoting(body, delimiter, len(fields)) is not True and not titles[-1].startswith('"'):
        titles[-1] = f'"{titles[-1]}"'  # a quoted title settles it for the reader
    text = f"{delimiter.join(titles)}\n{body}"
    data = text.encode("utf-8-sig" if "\0" in text else "utf-8")  # unmarked text with NULs can pass for UTF-16
    stored = gzip.compress(data, 6, mtime=0) if name.endswith(".gz") else data
    if len(data) > expansion_limit(len(stored)):
        raise manifest_error(path, f"would not read back: {EXPANSION_RULE}; write it without .gz")
    with atomic_write(path) as file:
        file.write(stored)


def _columns(row_type: type) -> list[Field]:
    fields = fields_of(row_type)
    if lost := [field.name for field in fields if field.required and not field.stored]:
        raise TypeError(f"{row_type.__name__} does not keep its InitVar {lost[0]}, so its rows would not read back")
    if not (stored := [field for field in fields if field.stored]):
        raise TypeError(f"{row_type.__name__} has no fields to write")
    return stored


def _lines(
    path: PathLike, rows: Iterable[Any], row_type: type[Any], fields: Sequence[Field], delimiter: str, formulas: bool
) -> Iterator[str]:
    # Only code of the class's own can make a row differ from the values that it is given.
    has_code = hasattr(row_type, "__post_init__") or len(fields) < len(dataclasses.fields(row_type))
    build = row_builder(row_type, fields)
    for number, row in enumerate(rows, 1):
        if type(row) is not row_type:
            raise TypeError(f"row {number}: expected {row_type.__name__}, found {type(row).__name__}")
        values = [getattr(row, field.name) for field in fields]
        cells = []
        for field, value in zip(fields, values, strict=True):
            try:
                text = spell(field, value)
                cells.append("" if text is None else as_cell(text, formulas))
            except ValueError as error:
                raise manifest_error(path, f"row {number}, column {quoted(field.title)}: {described(error)}") from None
        if has_code and not same(rebuilt := build(*values), row):
            cause = f"row {number} would read back as {quoted(repr(rebuilt))}, since its constructor changes it"
            raise manifest_error(path, cause)
        yield delimiter.join(cells if any(cells) else _all_missing(fields)) + "\n"


def _all_missing(fields: Sequence[Field]) -> list[str]:
    """The cells of a row of Nones, which must not pass for a blank line."""
    cells = ["NA" if not field.parse and field.cast("NA") is None else "" for field in fields]
    return cells if any(cells) else [*cells, '""']
