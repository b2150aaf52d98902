"""Find out from the top of a file how it is laid out: the delimiter, the header, and each field's column."""

import itertools
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from sapwood.data.errors import quoted
from sapwood.data.manifests.header import Header, find_header, is_comment, uncommented
from sapwood.data.manifests.notation import has_notation, notation_of
from sapwood.data.manifests.quoting import OFTEN_UNQUOTED, has_quoting
from sapwood.data.manifests.source import TextFile
from sapwood.data.manifests.splitting import Dialect, is_blank, needs_quotes
from sapwood.data.values.fields import Field

_DELIMITERS = ",;\t| "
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


def find_layout(
    source: TextFile, fields: Sequence[Field], header: bool, delimiter: str | None, quoting: bool | None
) -> Layout:
    start = 0
    if declared := re.fullmatch(r'(?i)"?sep=([^"\r\n])"?[,;\s]*', "".join(source.top[:1])):
        start, delimiter = 1, delimiter or declared[1]
    if not any(line.strip(_DELIMITERS + "\r\n") for line in source.lines(start)):
        raise source.error("the file is empty")
    layout = (_by_name if header else _by_position)(source, fields, start, delimiter, quoting)
    if layout.doubt:
        raise layout.doubt
    return layout


def _by_name(source: TextFile, fields: Sequence[Field], start: int, given: str | None, quoting: bool | None) -> Layout:
    dialects = [Dialect(delimiter, padded=True, quoting=quoting is not False) for delimiter in given or _DELIMITERS]
    header = find_header(source, fields, start, dialects)
    delimiter, titles = header.dialect.delimiter, header.titles
    indices = {name: index for index, name in enumerate(header.names)}
    columns = [Column(f, indices[f.name], titles[indices[f.name]].strip()) for f in fields if f.name in indices]
    _refuse_row_above(source, source.top[start : header.line], header, columns)

    in_quotes = next(header.dialect.quoted_cells(uncommented(source, header.line, delimiter)))
    quoting, doubt = _quoting(source, header.end, delimiter, len(titles), any(in_quotes) or quoting)
    # Quotes around the last title alone only say that the file has quoting.
    needless = [quote and not needs_quotes(title) for title, quote in zip(titles, in_quotes, strict=False)]

    bare = Dialect(delimiter, quoting=quoting)
    rows = [next(bare.guess(uncommented(source, header.line, delimiter))), *_sample(source, header.end, bare)]
    if delimiter == " ":  # two spaces are an empty cell only if that makes every row as long as the header
        padded = any(len(row) != len(titles) for row in rows)
    else:
        padded = _is_padded(rows[:1]) or (len(rows) > 2 and _is_padded(rows[1:]))
    dialect = Dialect(delimiter, padded, quoting)
    up_to_last_title = max((index + 1 for index, title in enumerate(titles) if title.strip()), default=0)
    return Layout(
        dialect,
        header.end,
        columns,
        titled=len(titles),
        width=_width(_sample(source, header.end, dialect), up_to_last_title, len(titles)),
        aligned=padded and all(cell.endswith(" ") for row in rows for cell in row[:-1] if cell),
        quotes_all=any(needless[:-1] or needless),
        doubt=doubt,
    )


def _refuse_row_above(source: TextFile, above: list[str], header: Header, columns: list[Column]) -> None:
    """A sorted file has its header among the rows, and those above it are no title to pass over."""
    if not above or is_comment(above[-1]):
        return
    row = next(header.dialect.guess(above[-1:]), [])
    telling = [column for column in columns if not (column.field.accepts("title") or column.field.parse)]
    if len(row) == len(header.titles) and _fits(row, columns) and any(row[c.index].strip() for c in telling):
        cause = f"found a row of data above the header on line {header.line + 1}; move the header to the top"
        raise source.error(cause, header.line)


def _by_position(
    source: TextFile, fields: Sequence[Field], start: int, given: str | None, quoting: bool | None
) -> Layout:
    delimiters = given or (_DELIMITERS if len(fields) > 1 else ",")
    layouts = [_positional(source, fields, start, delimiter, bool(given), quoting) for delimiter in delimiters]
    merits = [_merit(source, layout) for layout in layouts]
    best, *rivals = (layout for layout, merit in zip(layouts, merits, strict=True) if merit == max(merits))
    if rivals and max(merits)[0]:
        choices = f"{quoted(best.dialect.delimiter)} or {quoted(rivals[0].dialect.delimiter)}"
        raise source.error(f"the delimiter is ambiguous: {choices}; pass delimiter=", best.start + 1)
    return best


def _positional(
    source: TextFile, fields: Sequence[Field], start: int, delimiter: str, given: bool, quoting: bool | None
) -> Layout:
    """The layout if `delimiter` is the right one."""
    columns = [Column(field, index, field.name) for index, field in enumerate(fields)]
    least = max((column.index + 1 for column in columns if column.field.required), default=1)
    loose = Dialect(delimiter, padded=True)
    below = next(loose.guess(line for line in source.top[start:] if not line.startswith("#")), [])
    most = max(len(fields), len(below))
    for line in source.top[start:]:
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
    usual = statistics.mode(map(len, rows)) if rows else least
    titled = usual if _has_extra_columns(rows, fields, delimiter, given) else min(max(usual, least), len(fields))
    quotes_all = any(next(dialect.quoted_cells(source.top[start:]), [])[:1])
    width = _width(rows, titled, titled)
    return Layout(dialect, start, columns[:titled], titled, width, quotes_all=quotes_all, doubt=doubt)


def _merit(source: TextFile, layout: Layout) -> tuple[int, ...]:
    """How well a layout suits a file without a header. The first number says whether it will do at all."""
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
        any("," in row[c.index] for row in whole for c in layout.columns if notation_of(c.field.hint)),  # 1,5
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
    return not all(has_notation(fields[0].hint, delimiter.join(row)) or re.search(r"[;\t|]", row[0]) for row in wide)


def _quoting(
    source: TextFile, start: int, delimiter: str, width: int, given: bool | None
) -> tuple[bool, Exception | None]:
    """Whether quotes enclose the cells below line `start`, and the error to raise if that cannot be told."""
    if given is not None:
        return given, None
    if not (delimiter in OFTEN_UNQUOTED and b'"' in source.data and delimiter.encode() in source.data):
        return True, None
    found = has_quoting("".join(source.lines(start)), delimiter, width)
    if isinstance(found, bool):
        return found, None
    cause = f"{found.cause}; pass quoting=False if quotes are text, or quoting=True if they enclose cells"
    return False, source.error(cause, start + found.line + 1)


def _sample(source: TextFile, start: int, dialect: Dialect) -> list[list[str]]:
    return list(itertools.islice(dialect.guess(source.lines(start)), _SAMPLE_ROWS))


def _width(rows: list[list[str]], least: int, expected: int) -> int:
    """Empty cells at the end are allowed where every row has them. In one row, they may come from a stray delimiter."""
    widths = set(map(len, rows))
    if len(widths) == 1 and min(widths) >= least and all(is_blank(row[expected:]) for row in rows):
        return min(widths)
    return expected


def _fits(row: list[str], columns: list[Column]) -> bool:
    cells = ((column.field, row[column.index]) for column in columns if column.index < len(row))
    return all(field.accepts(cell) or has_notation(field.hint, cell) for field, cell in cells)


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
