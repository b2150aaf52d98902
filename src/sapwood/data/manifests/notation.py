"""Numbers and dates as they are written locally. One cell may have two readings; its column settles which."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from types import NoneType
from typing import Any

from sapwood.data.errors import CastError, quoted
from sapwood.data.values.hints import members, native

POINT, COMMA, DAY_FIRST, MONTH_FIRST = "a decimal point", "a decimal comma", "the day first", "the month first"

Readings = dict[str, str]
"""For each convention under which a cell is valid, its plain spelling."""

# Groups of three; or of two and then three, as in India.
_NUMBER = (
    r"([-+]?)(\d*+|[1-9]\d{0,2}(?:[%s '\u2019\xa0\u202f\u2009]\d{3})++|[1-9]\d?(?:[%s]\d\d(?!\d))++[%s]\d{3})"
    r"(?:[%s](\d++))?([eE][-+]?\d+)?"
)
_NUMBERS = {POINT: _NUMBER % (",", ",", ",", "."), COMMA: _NUMBER % (".", ".", ".", ",")}
_DATE = (
    r"(?i)(\d{1,4}|[a-z]{3,9})(?:[-/]|\.? ?(?<![^. ]))(\d\d?|[a-z]{3,9})(?:[-/]|[.,]? ?(?<![^., ]))(\d{1,4})"
    r"(?:,?[ T](\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s?(?:([ap])m)?(Z|[-+]\d\d:?\d\d)?)?"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:[-+\d:.Z]+)?")
_MONTHS = "january february march april may june july august september october november december"


@dataclass
class Notation:
    """What is known of how one column is written."""

    readings: Callable[[str], Readings]
    default: str | None = None  # the convention of a cell that nothing settles
    convention: str | None = None
    evidence: str = ""  # the cell that showed the convention

    def observe(self, lines: Iterable[int], cells: Sequence[str]) -> None:
        """Take the convention from the first cell that has only one reading."""
        for line, cell in zip(lines, cells, strict=True):
            if len(readings := self.readings(cell)) == 1:
                self.convention, self.evidence = next(iter(readings)), f"{quoted(cell)} on line {line}"
                return

    def observe_integers(self, lines: Iterable[int], cells: Sequence[str], convention: str, zeros: bool) -> None:
        """Take `convention` if a cell such as 1,417 is whole only under it. With `zeros`, 1,000 counts too."""
        mark = "," if convention == POINT else "."
        for line, cell in zip(lines, cells, strict=True):
            if mark in cell and self.readings(cell) and (zeros or not cell.strip().endswith("000")):
                self.convention, self.evidence = convention, f"{quoted(cell)} on line {line}"
                return

    def plain_floats(self, cells: Sequence[str]) -> Sequence[str]:
        """Many cells at once, such that `float` gives what it would of `plain`, or else fails."""
        if self.convention == COMMA and "." not in "".join(cells):
            return [cell.replace(",", ".") for cell in cells]
        return cells if (self.convention or self.default) == POINT else list(map(self.plain, cells))

    def plain(self, cell: str) -> str:
        """`cell` as `cast` reads it. What is in no known notation is left for `cast` to refuse."""
        readings = self.readings(cell)
        if not readings:
            return cell
        if self.convention:
            if self.convention not in readings:
                raise CastError(
                    f"{quoted(cell)} has {next(iter(readings))}, but {self.evidence} has {self.convention}; "
                    "write the whole column one way"
                )
            return readings[self.convention]
        if len(spellings := set(readings.values())) == 1:
            return spellings.pop()
        if self.default and readings[self.default] == cell.strip():
            return readings[self.default]
        either = " or ".join(f"{spelling} with {convention}" for convention, spelling in readings.items())
        raise CastError(
            f"{quoted(cell)} is ambiguous: {either}, and nothing in the column settles it; "
            "rewrite the column, or use field(parse=...)"
        )


def notation_of(hint: Any) -> Notation | None:
    """A notation with nothing observed yet, if all values of this type have the same."""
    kinds = [native(member) for member in members(hint) if member is not NoneType]
    if kinds and all(kind in (int, float, Decimal, Fraction, timedelta) for kind in kinds):
        return Notation(_number_readings, default=POINT)
    return Notation(_date_readings) if kinds and all(kind in (date, datetime) for kind in kinds) else None


def has_notation(hint: Any, cell: str) -> bool:
    """Whether `cell` is a value of this type in some local notation."""
    notation = notation_of(hint)
    return bool(notation and notation.readings(cell))


def _number_readings(cell: str) -> Readings:
    cell = cell.strip().replace("\u2212", "-")
    if cell.isdigit():
        return {POINT: cell, COMMA: cell}
    readings = {}
    for convention, pattern in _NUMBERS.items():
        if (match := re.fullmatch(pattern, cell)) and (match[2] or match[3]):
            sign, whole, decimals, exponent = match.groups("")
            digits = whole if whole.isdigit() else re.sub(r"\D", "", whole)
            if not exponent or digits == whole:
                readings[convention] = f"{sign}{digits}{decimals and '.'}{decimals}{exponent}"
    return readings


def _date_readings(cell: str) -> Readings:
    if _ISO_DATE.fullmatch(cell) or not (match := re.fullmatch(_DATE, cell.strip())):
        return {}
    a, b, c, hour, minutes, half, zone = match.groups("")
    if a.isdigit() and len(a) == 4:
        orders = dict.fromkeys((DAY_FIRST, MONTH_FIRST), (a, b, c))
    elif len(c) != 4:  # with a year of two digits, neither the order nor the century is known
        return {}
    elif a.isdigit() and b.isdigit():
        orders = {DAY_FIRST: (c, b, a), MONTH_FIRST: (c, a, b)}
    else:
        orders = dict.fromkeys((DAY_FIRST, MONTH_FIRST), (c, b, a) if a.isdigit() else (c, a, b))
    if half:
        if not 1 <= int(hour) <= 12:
            return {}
        hour = str(int(hour) % 12 + (12 if half in "pP" else 0))
    clock = f" {hour:0>2}{minutes}{zone}" if hour else ""
    readings = {}
    for convention, (year, month, day) in orders.items():
        with contextlib.suppress(ValueError):
            readings[convention] = f"{date(int(year), _month(month), int(day))}{clock}"
    return readings


def _month(text: str) -> int:
    if text.isdigit():
        return int(text)
    return 1 + [name.startswith(text.lower()) for name in _MONTHS.split()].index(True)
