"""The apostrophe that keeps a spreadsheet from running text as a formula, and its exact inverse."""

import re

# Some spreadsheets trim a cell first, and some take the full-width signs too.
_STARTS_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Without brackets, quotes, `|` or `!`, a formula can call nothing.
_NUMBER_OR_ID = re.compile(r"-[\w./:-]*|[-+](?:\d++\.?\d*+|\.\d+)(?:[eE][-+]?\d+)?")


def escape(text: str, formulas: bool) -> str:
    """`text` as a cell. Text that looks escaped already is escaped even without `formulas`, so that it reads back.

    >>> [escape(text, True) for text in ("=1+1", "'=1+1", "-4gqARaEJE", "-1.5", "'tis")]
    ["'=1+1", "''=1+1", '-4gqARaEJE', '-1.5', "'tis"]
    """
    return f"'{text}" if (formulas or text.startswith("'")) and _is_formula(text.lstrip("'")) else text


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell.lstrip("'")) else cell


def _is_formula(text: str) -> bool:
    return bool(_STARTS_FORMULA.match(text)) and not _NUMBER_OR_ID.fullmatch(text)
