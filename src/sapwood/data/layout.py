"""Find out from the top of a file how it is laid out: the delimiter, the header, and each field's column."""

import collections
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sapwood._text import printable
from sapwood.data.errors import manifest_error, quoted
from sapwood.data.fields import Field
from sapwood.data.notation import notation_of
from sapwood.data.quoting import OFTEN_UNQUOTED, has_quoting
from sapwood.data.source import LINE_BREAK, Source
from sapwood.data.splitting import CELL_LIMIT, NEEDS_QUOTES, Dialect, is_blank, unreadable
from sapwood.data.titles import Titles

_DELIMITERS = ",;\t| "
_HEADER_LINES = 500  # how far down the header may stand
_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Column:
    field: Field
    index: int
    title: str


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    start: int  # the number of lines above the data
    columns: list[Column]  # in the order of the fields
    titled: int  # the number of columns that may hold values
    width: int  # the number of cells in a row: `titled`, or more where each row ends in a delimiter
    aligned: bool = False  # spaces before a delimiter belong to no cell either
    quotes_all: bool = False  # so that quotes around an empty cell mean nothing
    doubt: Exception | None = None  # to raise, if this layout is the one


@dataclass(frozen=True)
class _Header:
    """A line that may be the header."""

    dialect: Dialect
    line: int  # counted from 0
    end: int
    titles: list[str]
    found: set[str]  # the names of the fields that have a column
    close: int  # how many of them have one without ignoring punctuation
    is_comment: bool
    fits_below: bool

    @property
    def merit(self) -> tuple[int, ...]:
        return len(self.found), self.fits_below, self.close, not self.is_comment, self.dialect.delimiter != " "


def find_layout(
    source: Source, fields: Sequence[Field], header: bool, delimiter: str | None, quoting: bool | None
) -> Layout:
    lines = list(itertools.islice(source.lines(), _HEADER_LINES))
    start = 0
    if declared := re.fullmatch(r'(?i)"?sep=([^"\r\n])"?[,;\s]*', "".join(lines[:1])):
        start, delimiter = 1, delimiter or declared[1]
    if not any(line.strip(_DELIMITERS + "\r\n") for line in source.lines(start)):
        raise manifest_error(source.path, "the file is empty")
    layout = (_by_name if header else _by_position)(source, fields, lines, start, delimiter, quoting)
    if layout.doubt:
        raise layout.doubt
    return layout


def _by_name(
    source: Source, fields: Sequence[Field], lines: list[str], start: int, given: str | None, quoting: bool | None
) -> Layout:
    names = Titles(fields)
    best = _best_header(_headers(lines, start, given or _DELIMITERS, quoting is not False, names), fields)
    if best is None:
        cause = f"found no header in the first {_HEADER_LINES} lines, or it has over {CELL_LIMIT:,} characters"
        raise manifest_error(source.path, cause)
    delimiter = best.dialect.delimiter
    if best.end > best.line + 1:  # a title with a line break in it, or a quote that swallows the rows
        try:
            next(best.dialect.reader(_from_line(lines, best.line, delimiter)))
        except csv.Error as error:
            raise unreadable(source, best.line + 1, error) from None
    columns = _columns(source, fields, best, names)

    in_quotes = next(best.dialect.quoted_cells(_from_line(lines, best.line, delimiter)))
    quoting, doubt = _quoting(source, best.end, delimiter, len(best.titles), any(in_quotes) or quoting)
    # Quotes around the last title alone only say that the file has quoting.
    needless = [quote and not NEEDS_QUOTES.search(title) for title, quote in zip(best.titles, in_quotes, strict=False)]

    bare = Dialect(delimiter, quoting=quoting)
    bare_titles = next(bare.guess(_from_line(lines, best.line, delimiter)))
    bare_rows = _sample(source, best.end, bare)
    if delimiter == " ":  # two spaces are an empty cell only if that makes every row as long as the header
        padded = any(len(row) != len(best.titles) for row in [bare_titles, *bare_rows])
    else:
        padded = _is_padded([bare_titles]) or (len(bare_rows) > 1 and _is_padded(bare_rows))
    dialect = Dialect(delimiter, padded, quoting)
    titles = best.titles
    _refuse_row_above(source, lines[start : best.line], best, columns)
    return Layout(
        dialect,
        best.end,
        columns,
        titled=len(titles),
        width=_width(_sample(source, best.end, dialect), len(_trimmed(titles)), len(titles)),
        aligned=padded and all(cell.endswith(" ") for row in [bare_titles, *bare_rows] for cell in row[:-1] if cell),
        quotes_all=any(needless[:-1] or needless),
        doubt=doubt,
    )


def _quoting(
    source: Source, start: int, delimiter: str, width: int, given: bool | None
) -> tuple[bool, Exception | None]:
    """Whether quotes enclose the cells below line `start`, and the error to raise if that cannot be told."""
    if (
        given is not None
        or delimiter not in OFTEN_UNQUOTED
        or not (b'"' in source.data and delimiter.encode() in source.data)
    ):
        return given is not False, None
    found = has_quoting("".join(source.lines(start)), delimiter, width)
    if isinstance(found, bool):
        return found, None
    cause = f"{found.cause}; pass quoting=False if quotes are text, or quoting=True if they enclose cells"
    return False, manifest_error(source.path, cause, start + found.line + 1)


def _headers(lines: list[str], start: int, delimiters: str, quoting: bool, names: Titles) -> Iterator[_Header]:
    for number, delimiter in itertools.product(range(start, len(lines)), delimiters):
        dialect = Dialect(delimiter, padded=True, quoting=quoting)
        if next(dialect.guess(itertools.islice(_from_line(lines, number, delimiter), 1)), None) is None:
            continue
        rows = dialect.guess(_from_line(lines, number, delimiter))
        titles = next(rows, [])
        found = set(filter(None, names.fields(titles)))
        close = len(set(filter(None, names.closely(titles)))) if found else 0
        below = next(rows, titles) if found else []
        end = number + len(LINE_BREAK.split("".join(titles)))
        fits_below = len(below) == len(titles)
        yield _Header(dialect, number, end, titles, found, close, _is_comment(lines[number]), fits_below)


def _best_header(headers: Iterator[_Header], fields: Sequence[Field]) -> _Header | None:
    """The line that names most fields. A title may name some too, so look a little past the first that would do."""
    required = {field.name for field in fields if field.required}
    best = None
    for header in headers:
        if best is None or header.merit > best.merit:
            best = header
        count, fits_below, close, *plain = best.merit
        if count and required <= best.found and all(plain) and (fits_below or count > 1):
            looks_to = best.line if close == len(fields) else best.line + _SAMPLE_ROWS
            if header.line >= looks_to:
                break
    return best


def _from_line(lines: list[str], number: int, delimiter: str) -> Iterator[str]:
    """The lines from `number` on, without the first one's comment sign. A `#` alone in a cell is a title."""
    first = lines[number]
    if _is_comment(first) and (delimiter == " " or not first.startswith("#" + delimiter)):
        first = first.lstrip(" ").lstrip("#%/").lstrip(" ")
    return itertools.chain([first], itertools.islice(lines, number + 1, None))


def _columns(source: Source, fields: Sequence[Field], header: _Header, names: Titles) -> list[Column]:
    titles = [title.strip() for title in header.titles]
    places: dict[tuple[str | None, str], int] = {}
    for index, (title, name) in enumerate(zip(titles, names.fields(header.titles), strict=True)):
        if header.found and title and (first := places.setdefault((name, name or title), index)) != index:
            cause = f"the name is repeated in the header, in columns {first + 1} and {index + 1}; rename one"
            raise manifest_error(source.path, cause, header.line + 1, title)
    missing = [f.title for f in fields if f.name not in header.found and (f.required or not header.found)]
    if missing:
        advice = (
            "rename the column, name it with field(column=...), or give the field a default"
            if header.found
            else "with none, pass header=False"
        )
        cause = (
            f"expected a header with {printable(', '.join(map(quoted, missing)), 150)}, "
            f"found {printable(', '.join(map(quoted, titles[:50])), 200)}; {advice}"
        )
        raise manifest_error(source.path, cause, header.line + 1)
    indices = {name: index for (name, _), index in places.items()}
    return [Column(f, indices[f.name], titles[indices[f.name]]) for f in fields if f.name in indices]


def _refuse_row_above(source: Source, above: list[str], header: _Header, columns: list[Column]) -> None:
    """A sorted file has its header among the rows, and those above it are no title to pass over."""
    if not above or _is_comment(above[-1]):
        return
    row = next(header.dialect.guess(above[-1:]), [])
    telling = [column for column in columns if not (column.field.accepts("title") or column.field.parse)]
    if len(row) == len(header.titles) and _fits(row, columns) and any(row[c.index].strip() for c in telling):
        cause = f"found a row of data above the header on line {header.line + 1}; move the header to the top"
        raise manifest_error(source.path, cause, header.line)


def _by_position(
    source: Source, fields: Sequence[Field], lines: list[str], start: int, given: str | None, quoting: bool | None
) -> Layout:
    delimiters = given or (_DELIMITERS if len(fields) > 1 else ",")
    layouts = [_positional(source, fields, lines, start, delimiter, bool(given), quoting) for delimiter in delimiters]

    def merit(layout: Layout) -> tuple[int, ...]:
        rows = _sample(source, layout.start, layout.dialect)
        whole = [row for row in rows if len(row) == layout.width and is_blank(row[layout.titled :])]
        return (
            layout.titled > 1 and 2 * len(whole) > len(rows),
            sum(_fits(row, layout.columns) for row in whole),
            len(whole),
            any(len(row) > 1 for row in rows),
            layout.dialect.delimiter != " ",
            len(layout.columns),
            layout.dialect.delimiter == "\t",  # unlike the others, hardly ever part of a text
            any("," in row[c.index] for row in whole for c in layout.columns if notation_of(c.field.kind)),  # 1,5
        )

    merits = list(map(merit, layouts))
    top = max(merits)
    best, *rivals = (layout for layout, score in zip(layouts, merits, strict=True) if score == top)
    if rivals and top[0]:
        choices = f"{quoted(best.dialect.delimiter)} or {quoted(rivals[0].dialect.delimiter)}"
        raise manifest_error(source.path, f"the delimiter is ambiguous: {choices}; pass delimiter=", best.start + 1)
    return best


def _positional(
    source: Source,
    fields: Sequence[Field],
    lines: list[str],
    start: int,
    delimiter: str,
    given: bool,
    quoting: bool | None,
) -> Layout:
    """The layout if `delimiter` is the right one."""
    columns = [Column(field, index, field.name) for index, field in enumerate(fields)]
    least = max((column.index + 1 for column in columns if column.field.required), default=1)
    loose = Dialect(delimiter, padded=True)
    below = next(loose.guess(line for line in lines[start:] if not line.startswith("#")), [])
    most = max(len(fields), len(below))
    for line in lines[start:]:
        row = next(loose.guess([line]), [])
        is_row = least <= len(row) <= most and (_fits(row, columns) or not line.startswith("# "))
        if line.strip() and (is_row or not line.startswith("#")):  # an id may begin with `#`
            break
        start += 1
    quoting, doubt = _quoting(source, start, delimiter, len(fields), quoting)
    rows = _sample(source, start, Dialect(delimiter, quoting=quoting))
    padded = any(len(row) != len(fields) for row in rows) if delimiter == " " else _is_padded(rows)
    dialect = Dialect(delimiter, padded, quoting)
    rows = _sample(source, start, dialect)
    usual = collections.Counter(map(len, rows)).most_common(1)[0][0] if rows else least
    titled = usual if _has_extra_columns(rows, fields, delimiter, given) else min(max(usual, least), len(fields))
    quotes_all = any(next(dialect.quoted_cells(lines[start:]), [])[:1])
    return Layout(
        dialect, start, columns[:titled], titled, _width(rows, titled, titled), quotes_all=quotes_all, doubt=doubt
    )


def _has_extra_columns(rows: list[list[str]], fields: Sequence[Field], delimiter: str, given: bool) -> bool:
    """Whether the cells past the last field are columns of the file, and not pieces of a value that lacks quotes."""
    wide = [row for row in rows if len(row) == len(rows[0])]
    if 2 * len(wide) <= len(rows) or all(is_blank(row[len(fields) :]) for row in wide):
        return False
    if given:
        return True
    if delimiter == " " or len(wide) == 1:  # spaces are common in text, and one row shows no pattern
        return False
    if len(fields) > 1:
        return True
    # One field is no sign of any delimiter: `1,5` may be one number, and `a;1,5` have another delimiter.
    notation = notation_of(fields[0].kind)
    return not all(
        (notation and notation.readings(delimiter.join(row))) or re.search(r"[;\t|]", row[0]) for row in wide
    )


def _sample(source: Source, start: int, dialect: Dialect) -> list[list[str]]:
    return list(itertools.islice(dialect.guess(source.lines(start)), _SAMPLE_ROWS))


def _width(rows: list[list[str]], least: int, expected: int) -> int:
    """Empty cells at the end are allowed where every row has them. In one row, they may come from a stray delimiter."""
    widths = set(map(len, rows))
    if len(widths) == 1 and min(widths) >= least and all(is_blank(row[expected:]) for row in rows):
        return min(widths)
    return expected


def _fits(row: list[str], columns: list[Column]) -> bool:
    def fits(field: Field, cell: str) -> bool:
        notation = notation_of(field.kind)
        return field.accepts(cell) or bool(notation and notation.readings(cell))

    return all(fits(column.field, row[column.index]) for column in columns if column.index < len(row))


def _is_padded(rows: list[list[str]]) -> bool:
    """Whether a space follows each delimiter, in rows that were split without regard to padding."""
    after_delimiter = [
        cell
        for row in rows
        # Such a split goes on inside a quoted cell, where delimiters need no space.
        for cell, quotes in zip(row[1:], itertools.accumulate(cell.count('"') for cell in row), strict=False)
        if cell and quotes % 2 == 0
    ]
    return bool(after_delimiter) and all(cell.startswith(" ") for cell in after_delimiter)


def _is_comment(line: str) -> bool:
    return line.lstrip(" ").startswith(("#", "% ", "//"))


def _trimmed(cells: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1]
