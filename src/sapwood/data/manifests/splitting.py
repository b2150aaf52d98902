"""From lines to cells, with the csv module's parser."""

import contextlib
import csv
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sapwood.data.errors import ManifestError, quoted
from sapwood.data.manifests.source import TextFile

CELL_LIMIT = 2**24
"""The most characters in one cell."""

_SEPARATES = re.compile(r'[",;\t\r\n]')  # some spreadsheets split a line at `;` and tab too
_LIMIT_LOCK = threading.RLock()


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    padded: bool = False  # spaces after a delimiter belong to no cell
    quoting: bool = True  # or else quotes are text

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        """A `csv.reader`, which refuses broken quoting if it is `strict`."""
        quoting: Any = csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.padded, strict=strict)

    def guess(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """The rows that are not blank, as far as they can be made out."""
        with contextlib.suppress(csv.Error):
            yield from (row for row in self.reader(lines, strict=False) if not is_blank(row))

    def quoted_cells(self, lines: Iterable[str]) -> Iterator[list[bool]]:
        """For each row, which cells stood in quotes. The parser does not say, but it keeps a tripled quote."""
        tripled = (line.replace('"', '"""') for line in lines)
        return ([self.quoting and cell[:1] == '"' for cell in row] for row in self.reader(tripled, strict=False))


def needs_quotes(text: str) -> bool:
    return not text or text != text.strip() or bool(_SEPARATES.search(text))


def is_blank(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip()


def unreadable(source: TextFile, line: int, complaint: Exception) -> ManifestError:
    """The error for the row that begins on `line`, which the parser refused."""
    row = quoted(next(source.lines(line - 1)).rstrip("\r\n"))
    if "limit" in str(complaint):
        cause = f"a cell is over the limit of {CELL_LIMIT:,} characters, or has an unclosed quote, in {row}"
    elif "end of data" in str(complaint):
        cause = f"unclosed quote in {row}; close it, see if the file was cut off, or pass quoting=False"
    else:
        cause = f"unclosed quote, or text after a closing quote, in {row}; double inner quotes, or pass quoting=False"
    return source.error(cause, line)


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """A block in which cells up to CELL_LIMIT can be read. The csv module has one limit for all threads."""
    with _LIMIT_LOCK:
        before = csv.field_size_limit(CELL_LIMIT)
        try:
            yield
        finally:
            csv.field_size_limit(before)
