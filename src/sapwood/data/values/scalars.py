"""Casts to the types that hold one value. Each takes text or a value of a near type, and loses nothing."""

import enum
import math
import numbers
import os
import re
import uuid
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

_BOOLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MOST_DIGITS = 4300  # as for `int`; 1e999999999 would take minutes to spell out
_CLOCK = r"(?:([-+]?\d+) days?,? )?([-+])?(?:(\d+):([0-5]?\d):([0-5]?\d)|(\d+):([0-5]\d)(?=[.,]))(?:[.,](\d+))?"


def to_str(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return to_str(value.value)
    if isinstance(value, bool) or not isinstance(value, str | numbers.Number | os.PathLike | uuid.UUID):
        raise TypeError
    return str(value)


def to_bool(value: Any) -> bool:
    if not isinstance(value, str | int):
        raise TypeError
    return _BOOLS[str(value).strip().lower()]


def to_int(value: Any) -> int:
    if isinstance(value, str):
        try:
            return int(value)
        except ValueError:
            value = _bounded(Decimal(value))  # not through a float, which has 53 bits
    elif isinstance(value, Decimal):
        value = _bounded(value)
    if not isinstance(value, numbers.Number) or value != (whole := math.floor(value)):  # type: ignore[call-overload]
        raise ValueError
    return int(whole)


def to_float(value: Any) -> float:
    if not isinstance(value, str | numbers.Real | Decimal):
        raise TypeError
    number = float(value)
    if math.isinf(number) and "inf" not in str(value).lower():
        raise OverflowError
    return number


def to_decimal(value: Any) -> Decimal:
    if not isinstance(value, str | int | float | Decimal):
        raise TypeError
    return Decimal(repr(value) if isinstance(value, float) else value)


def to_fraction(value: Any) -> Fraction:
    if isinstance(value, Fraction) or (isinstance(value, str) and "/" in value):
        return Fraction(value)
    return Fraction(_bounded(to_decimal(value)))


def to_datetime(value: Any) -> datetime:
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time())
    return datetime.fromisoformat(str.strip(value))


def to_date(value: Any) -> date:
    moment = to_datetime(value)
    if moment.time() != time():
        raise ValueError
    return moment.date()


def to_time(value: Any) -> time:
    if isinstance(value, time):
        return value
    if ":" not in value:
        raise ValueError
    return time.fromisoformat(re.sub(r"^(?=\d:)", "0", value.strip()))


def to_timedelta(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if isinstance(value, str) and (clock := re.fullmatch(_CLOCK, value.strip())):
        days, sign, hours, minutes, seconds, only_minutes, only_seconds, decimals = clock.groups("")
        span = timedelta(
            seconds=int(hours or 0) * 3600 + int(minutes or only_minutes) * 60 + int(seconds or only_seconds),
            microseconds=round(float(f"0.{decimals}") * 10**6),
        )
        return timedelta(int(days or 0)) + (-span if sign == "-" else span)
    if isinstance(value, str) and value.strip().startswith(("P", "-P")):
        import pydantic

        return pydantic.TypeAdapter(timedelta).validate_python(value.strip())
    return timedelta(microseconds=round(to_fraction(value) * 10**6))


def _bounded(number: Decimal) -> Decimal:
    if not number.is_finite() or abs(number.adjusted()) > _MOST_DIGITS:
        raise OverflowError
    return number


SCALARS: dict[type, tuple[Callable[[Any], Any], str]] = {
    bool: (to_bool, "true/false, yes/no or 1/0"),
    int: (to_int, "an integer"),
    float: (to_float, "a number"),
    str: (to_str, "text"),
    Decimal: (to_decimal, "a number"),
    Fraction: (to_fraction, "a number or a fraction such as 30000/1001"),
    datetime: (to_datetime, "a date and time such as 2020-04-03 14:30:00"),
    date: (to_date, "a date such as 2020-04-03"),
    time: (to_time, "a time of day such as 14:30:00"),
    timedelta: (to_timedelta, "a duration such as 00:01:02.50, or seconds"),
}
"""For each type (a subclass before its base), its cast, and what the cast expects. A refusal is a bare error."""
