"""From a value to the text of a cell that reads back as that value."""

import contextlib
import dataclasses
import enum
import json
import re
from collections.abc import Iterator, Mapping, Set
from datetime import timedelta
from typing import Any

from sapwood.data.errors import CastError, described, quoted
from sapwood.data.manifests.splitting import CELL_LIMIT, needs_quotes
from sapwood.data.values.casting import plain
from sapwood.data.values.fields import Field, same
from sapwood.data.values.hints import name_of

# Some spreadsheets trim a cell first, and some take the full-width signs too.
_STARTS_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Without brackets, quotes, `|` or `!`, a formula can call nothing.
_NUMBER_OR_ID = re.compile(r"-[\w./:-]*|[-+](?:\d++\.?\d*+|\.\d+)(?:[eE][-+]?\d+)?")


def spell(field: Field, value: Any) -> str | None:
    """The first spelling of `value` that `field` reads back equal; None for a cell with nothing in it."""
    if value is None and field.optional:
        return None
    if type(value) is field.kind and field.kind in (str, int, float, bool) and not (field.parse or field.format):
        return str(value)
    outcomes = []
    for text in [field.format(value)] if field.format else _spellings(value):
        try:
            if same(back := field.convert(text), value):
                return text
            outcomes.append(f"would read back as {type(back).__name__} {quoted(back)}")
        except CastError as error:
            outcomes.append(f"would not read back ({described(error)})")
    advice = (
        "give the parser's inverse as field(format=...)"
        if field.parse
        else f"make the value and the field's type, {name_of(field.hint)}, agree"
    )
    raise CastError(f"{type(value).__name__} {quoted(value)} {outcomes[0]}; {advice}")


def as_cell(text: str, formulas: bool) -> str:
    """`text` as it stands in a file. With `formulas`, an apostrophe keeps a spreadsheet from running it.

    Text that looks escaped already is escaped in any case, so that it reads back.

    >>> [as_cell(text, True) for text in ("=1+1", "'=1+1", "-4gqARaEJE", "-1.5", "'tis", "a,b")]
    ["'=1+1", "''=1+1", '-4gqARaEJE', '-1.5', "'tis", '"a,b"']
    """
    if (formulas or text.startswith("'")) and _is_formula(text):
        text = f"'{text}"
    if len(text) > CELL_LIMIT:
        raise CastError(f"{quoted(text)} is over the limit of {CELL_LIMIT:,} characters in a cell")
    if not text.isascii() and re.search(r"[\ud800-\udfff]", text):
        raise CastError(f"{quoted(text)} holds a lone surrogate, which UTF-8 cannot store")
    return '"' + text.replace('"', '""') + '"' if needs_quotes(text) else text


def unescape(cell: str) -> str:
    """`cell` without the apostrophe that `as_cell` gave it."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell


def _is_formula(text: str) -> bool:
    text = text.lstrip("'")
    return bool(_STARTS_FORMULA.match(text)) and not _NUMBER_OR_ID.fullmatch(text)


def _spellings(value: Any) -> Iterator[str]:
    value = plain(value)
    yield _text(value)
    if isinstance(value, enum.Enum):
        yield str(value.name)
    elif isinstance(value, list | tuple | Set | Mapping):
        yield repr(value)  # keeps what JSON cannot, where no annotation restores it: tuples, keys that are not text
        for separator in ",", " ", ";", "|":  # for a field whose parser splits
            yield separator.join(map(_text, value))


def _text(value: Any) -> str:
    data = _jsonable(value)
    return json.dumps(data, ensure_ascii=False) if isinstance(data, list | dict) else str(data)


def _jsonable(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str | int | float) else value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {_text(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    if isinstance(value, Set):
        return sorted(map(_jsonable, value), key=repr)
    if dataclasses.is_dataclass(value):
        return {f.name: _jsonable(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, timedelta):
        return _clock(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
    return str(value)


def _clock(span: timedelta) -> str:
    minutes, seconds = divmod(abs(span) // timedelta(seconds=1), 60)
    decimals = f".{abs(span).microseconds:06}".rstrip("0").rstrip(".")
    return f"{'-' * (span < timedelta())}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{decimals}"
