"""From lines to cells, with the csv module's parser."""

import functools
import importlib.util
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sapwood.data.errors import ManifestError, manifest_error, quoted
from sapwood.data.source import Source

CELL_LIMIT = 2**24
"""The most characters in one cell."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    padded: bool = False  # spaces after a delimiter belong to no cell

    def reader(self, lines: Iterable[str]) -> Any:
        """A `csv.reader` that refuses broken quoting."""
        return self._reader(lines, CELL_LIMIT, strict=True)

    def split(self, lines: list[str], width: int) -> list[str] | None:
        """The cells of `lines` end to end, if each has `width` of them and no quotes. Faster than the parser."""
        text = "".join(lines)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        if self.padded or '"' in text or "\r" in text or len(text) > CELL_LIMIT:
            return None
        cells = text.replace("\n", f"{self.delimiter}\n{self.delimiter}").split(self.delimiter)
        line_ends = slice(width, None, width + 1)
        if cells.pop() or cells[line_ends] != ["\n"] * len(lines):
            return None
        del cells[line_ends]
        return cells

    def guess(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """The rows that are not blank, as far as they can be made out."""
        try:
            yield from (row for row in self._reader(lines, CELL_LIMIT, strict=False) if not is_blank(row))
        except parser(CELL_LIMIT).Error:
            return

    def quoting(self, lines: Iterable[str]) -> Iterator[list[bool]]:
        """For each row, which cells stood in quotes. The parser does not say, but it keeps a tripled quote."""
        tripled = (line.replace('"', '"""') for line in lines)
        return ([cell[:1] == '"' for cell in row] for row in self._reader(tripled, 3 * CELL_LIMIT + 2, strict=False))

    def _reader(self, lines: Iterable[str], limit: int, strict: bool) -> Any:
        return parser(limit).reader(lines, delimiter=self.delimiter, skipinitialspace=self.padded, strict=strict)


def is_blank(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip()


def unreadable(source: Source, line: int, complaint: Exception) -> ManifestError:
    """The error for the row that begins on `line`, which the parser refused."""
    row = quoted(next(source.lines(line - 1)).rstrip("\r\n"))
    if "limit" in str(complaint):
        cause = f"a cell is over the limit of {CELL_LIMIT:,} characters, or has an unclosed quote, in {row}"
    elif "end of data" in str(complaint):
        cause = f"unclosed quote in {row}; close it, or check whether the file was cut off"
    else:
        cause = f'unclosed quote, or text after a closing quote, in {row}; inside quotes, write a quote as ""'
    return manifest_error(source.path, cause, line)


@functools.cache
def parser(limit: int) -> Any:
    """An instance of the `_csv` module that is ours alone, so that `csv.field_size_limit` is not read or changed."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(limit)
    return module
