"""The row of totals that a spreadsheet often ends with."""

import contextlib
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

_LABEL = re.compile(r"(?i)\s*(?:grand |sub)?(?:total[se]?|sum(?:me|a)?|gesamt\w*|totaal|итого|合计|合計)\b")
_SUMMED = (int, float, Decimal)


def says_total(row: list[str]) -> bool:
    return any(map(_LABEL.match, row))


def ends_with_total(last: list[str], columns: list[Sequence[Any]]) -> bool:
    """Whether the `last` row is labelled as a total, and holds the sum of some column."""
    if len(columns[0]) < 3 or not says_total(last):
        return False
    numbers = ([float(n) for n in column if type(n) in _SUMMED] for column in columns if type(column[-1]) in _SUMMED)
    with contextlib.suppress(OverflowError, ValueError):  # no float holds it
        return any(total and math.isclose(sum(above), total, rel_tol=1e-3) for *above, total in numbers)
    return False
