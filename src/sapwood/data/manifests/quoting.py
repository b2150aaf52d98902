"""Whether the quotes of a file enclose its cells, as a spreadsheet writes them, or are part of their text.

Speech corpora join sentences with tabs or pipes and escape nothing, so that a cell may begin with a quote and a later
one end with it. Such a file gives itself away by a quote that no CSV writer would have put there.
"""

import re
import statistics
from dataclasses import dataclass

from sapwood.data.errors import quoted
from sapwood.data.manifests.source import LINE_BREAK
from sapwood.data.values.casting import is_missing

OFTEN_UNQUOTED = "\t|"
"""The delimiters of files that may have no quoting."""

# The characters for which writers quote a cell, though they need not. Spreadsheets and `write_csv` write no pipes.
_USUAL_REASONS = {"\t": ",;|", "|": ""}
_RARE_REASONS = {"\t": " '", "|": " ',;\t"}
_PATTERN = 10  # so many cells quoted for a rare reason are no coincidence


@dataclass(frozen=True)
class Doubt:
    """Why a file can be read both ways, and the line that shows it, counted from 0."""

    line: int
    cause: str


def has_quoting(text: str, delimiter: str, width: int) -> bool | Doubt:
    r"""Whether quotes enclose the cells of the rows in `text`, which are expected to have `width` cells.

    >>> has_quoting('a|"Come in," she said.\n', "|", 2), has_quoting('a|"A ""big"" cat"\n', "|", 2)
    (False, True)
    """
    if delimiter not in OFTEN_UNQUOTED or '"' not in text:
        return True
    inside = rf"[^{re.escape(delimiter)}\r\n]"
    pattern = re.compile(rf'(?<!{inside}) *+"((?:[^"]++|"")*+)"(?!{inside})')
    cells = list(pattern.finditer(text))
    rest = pattern.sub('"', text)  # each quoted cell shrunk to one quote
    lines = LINE_BREAK.split(rest)
    widths = [line.count(delimiter) + 1 for line in lines if '"' not in line and line.strip()]
    width = statistics.mode(widths or [width])

    spanning = [cell for cell in cells if delimiter in cell[1] or LINE_BREAK.search(cell[1])]
    like_rows = [cell for cell in spanning if _spans_whole_rows(cell, delimiter, width)]
    escaped = next((cell for cell in cells if '""' in cell[1]), None)
    strays = rest.count('"') - len(cells)
    if strays == 1 and cells and re.search(rf'(?<!{inside})"[^"\r\n]+$', lines[-1]) and not like_rows:
        strays, lines = 0, lines[:-1]  # the file may have been cut off in a quoted cell, which the parser reports
    needless = [] if strays or escaped else _needless(cells, lines, delimiter)
    rare = [mark for mark in _RARE_REASONS[delimiter] if mark not in rest]
    is_text = bool(strays) or not all(any(mark in cell[1] for mark in rare) for cell in needless)

    if len(spanning) > len(like_rows):  # read as text, some row would be broken
        return _doubt(like_rows[0], "may be several cells or one") if like_rows and is_text else True
    if is_text:
        return _doubt(escaped, "is quoted as a spreadsheet does it, but other cells are not") if escaped else False
    if like_rows:
        return _doubt(like_rows[0], "may be several cells or one")
    if 0 < len(needless) < _PATTERN:
        return _doubt(needless[0], "may be quoted for its spaces or punctuation, or the quotes may be its text")
    return True


def _spans_whole_rows(cell: re.Match[str], delimiter: str, width: int) -> bool:
    """Whether the lines that a quoted cell lies on are rows in their own right. One of many may be damaged."""
    text, start, end = cell.string, cell.start(), cell.end()
    while start and text[start - 1] not in "\r\n":
        start -= 1
    line_end = LINE_BREAK.search(text, end)
    lines = [line for line in LINE_BREAK.split(text[start : line_end.start() if line_end else None]) if line.strip()]
    return sum(line.count(delimiter) + 1 == width for line in lines) >= min(2, len(lines))


def _needless(cells: list[re.Match[str]], lines: list[str], delimiter: str) -> list[re.Match[str]]:
    """The quoted cells that a writer would have left bare, going by what it has left bare in `lines`.

    A writer quotes all the text of a column, or the cells that hold certain characters.
    """
    usual = "".join(mark for mark in _USUAL_REASONS[delimiter] if not any(mark in line for line in lines))
    edges = r"^\s|\s$|^$" if delimiter == "\t" else r"^\s|^$"
    has_reason = re.compile(rf'[{delimiter}"\r\n{usual}]|{edges}').search
    if all(has_reason(cell[1]) for cell in cells):
        return []
    places = [place for line in lines for place in enumerate(line.split(delimiter))]
    with_bare_text = {column for column, text in places if text != '"' and not (is_missing(text) or _is_number(text))}
    columns = (column for column, text in places if text == '"')
    return [c for c, column in zip(cells, columns, strict=False) if column in with_bare_text and not has_reason(c[1])]


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"(?i)\s*[-+]?(?:[\d.,]+(?:e[-+]?\d+)?|inf|true|false)\s*", text))


def _doubt(cell: re.Match[str], fact: str) -> Doubt:
    return Doubt(len(LINE_BREAK.findall(cell.string, 0, cell.start())), f"{quoted(cell[0])} {fact}")
