"""Which line of a file is its header, and which field each of its titles names."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood._text import printable
from sapwood.data.errors import quoted
from sapwood.data.manifests.source import LINE_BREAK, TOP_LINES, TextFile
from sapwood.data.manifests.spelling import unescape
from sapwood.data.manifests.splitting import CELL_LIMIT, Dialect, unreadable
from sapwood.data.values.fields import Field

_LONGEST_TITLE = 200
_LOOK_AHEAD = 50  # lines


@dataclass(frozen=True)
class Header:
    """A line that may be the header."""

    dialect: Dialect
    line: int  # counted from 0
    titles: list[str]
    names: list[str | None]  # of each title's field
    close: int  # how many fields have a title without ignoring punctuation
    is_comment: bool
    fits_below: bool

    @property
    def end(self) -> int:
        return self.line + len(LINE_BREAK.split("".join(self.titles)))

    @property
    def merit(self) -> tuple[int, ...]:
        return _count(self.names), self.fits_below, self.close, not self.is_comment, self.dialect.delimiter != " "


def find_header(source: TextFile, fields: Sequence[Field], start: int, dialects: Sequence[Dialect]) -> Header:
    """The line that names most fields. A title may name some too, so look a little past the first that would do."""
    required = {field.name for field in fields if field.required}
    best = None
    for header in _candidates(source, fields, start, dialects):
        if best is None or header.merit > best.merit:
            best = header
        count, fits_below, close, *plain = best.merit
        would_do = count and required.issubset(best.names) and all(plain) and (fits_below or count > 1)
        if would_do and (close == len(fields) or header.line >= best.line + _LOOK_AHEAD):
            break
    if best is None:
        raise source.error(f"found no header in the first {TOP_LINES} lines, or it has over {CELL_LIMIT:,} characters")
    if best.end > best.line + 1:  # a title with a line break in it, or a quote that swallows the rows
        try:
            next(best.dialect.reader(uncommented(source, best.line, best.dialect.delimiter)))
        except csv.Error as error:
            raise unreadable(source, best.line + 1, error) from None
    _check_titles(source, fields, best)
    return best


def is_comment(line: str) -> bool:
    return line.lstrip(" ").startswith(("#", "% ", "//"))


def uncommented(source: TextFile, number: int, delimiter: str) -> Iterator[str]:
    """The top lines from `number` on, without the first one's comment sign. A `#` alone in a cell is a title."""
    first = source.top[number]
    if is_comment(first) and (delimiter == " " or not first.startswith("#" + delimiter)):
        first = first.lstrip(" ").lstrip("#%/").lstrip(" ")
    return itertools.chain([first], source.top[number + 1 :])


def _candidates(source: TextFile, fields: Sequence[Field], start: int, dialects: Sequence[Dialect]) -> Iterator[Header]:
    """A title names a field exactly; or else whatever its case, spaces, hyphens and underscores; or else whatever its
    punctuation, if no other title names that field more closely.
    """
    exact, loose, bare = (
        {key: field.name for field in reversed(fields) if (key := form(field.title))}
        for form in (str.strip, _squashed, _bare)
    )
    for number, dialect in itertools.product(range(start, len(source.top)), dialects):
        if not any(dialect.guess(itertools.islice(uncommented(source, number, dialect.delimiter), 1))):
            continue
        rows = dialect.guess(uncommented(source, number, dialect.delimiter))
        titles = next(rows, [])
        close = [exact.get(title.strip()) or loose.get(_squashed(title)) for title in map(unescape, titles)]
        free = {key: name for key, name in bare.items() if name not in close}
        names = [name or free.get(_bare(title)) for name, title in zip(close, titles, strict=True)]
        fits_below = len(next(rows, titles) if any(names) else []) == len(titles)
        yield Header(dialect, number, titles, names, _count(close), is_comment(source.top[number]), fits_below)


def _check_titles(source: TextFile, fields: Sequence[Field], header: Header) -> None:
    titles, names_any = [title.strip() for title in header.titles], any(header.names)
    places: dict[tuple[str | None, str], int] = {}
    for index, (title, name) in enumerate(zip(titles, header.names, strict=True)):
        if names_any and title and (first := places.setdefault((name, name or title), index)) != index:
            cause = f"the name is repeated in the header, in columns {first + 1} and {index + 1}; rename one"
            raise source.error(cause, header.line + 1, title)
    if missing := [f.title for f in fields if f.name not in header.names and (f.required or not names_any)]:
        advice = "rename the column, name it with field(column=...), or give the field a default"
        raise source.error(
            f"expected a header with {printable(', '.join(map(quoted, missing)), 150)}, "
            f"found {printable(', '.join(map(quoted, titles[:50])), 200)}; "
            f"{advice if names_any else 'with none, pass header=False'}",
            header.line + 1,
        )


def _count(names: list[str | None]) -> int:
    return len(set(names) - {None})


def _squashed(title: str) -> str:
    if len(title.strip()) > _LONGEST_TITLE:
        return ""
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", title.strip()).casefold())


def _bare(title: str) -> str:
    """Letters, their accents, and digits."""
    return "".join(c for c in _squashed(title) if unicodedata.category(c)[0] in "LMN")
