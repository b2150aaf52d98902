"""From the cells of one column to the values of its field."""

import contextlib
import enum
import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, Literal, get_origin

from sapwood.data.chunks import QUOTED_EMPTY
from sapwood.data.escaping import unescape
from sapwood.data.fields import Field
from sapwood.data.notation import Notation
from sapwood.data.scalars import SCALARS


def read_cell(field: Field, cell: str, notation: Notation | None = None) -> Any:
    if not cell:
        return None if field.optional and cell is not QUOTED_EMPTY else field.convert("")
    return field.convert(notation.plain(cell) if notation else unescape(cell))


def read_cells(field: Field, cells: Sequence[str], notation: Notation | None) -> Sequence[Any]:
    """`read_cell` of each cell, for the common types with no Python call per cell."""
    kind = None if field.parse else field.kind
    if kind is str and "'" not in "".join(cells):
        if all(cells):
            return cells
        return [cell or (None if field.optional and cell is not QUOTED_EMPTY else "") for cell in cells]
    if kind is int or kind is float:
        with contextlib.suppress(ValueError):
            texts = notation.plain_floats(cells) if notation and kind is float else cells
            numbers = list(map(kind, filter(None, texts) if field.optional else texts))
            if kind is int or math.isfinite(sum(numbers)):  # `float` takes 1e999 for infinity
                remaining = iter(numbers)
                return numbers if len(numbers) == len(cells) else [next(remaining) if c else None for c in cells]
    if _is_immutable(kind) and not (field.optional and any(cell is QUOTED_EMPTY for cell in cells)):
        values = {cell: read_cell(field, cell, notation) for cell in set(cells)}
        return list(map(values.__getitem__, cells))
    return [read_cell(field, cell, notation) for cell in cells]


def _is_immutable(kind: Any) -> bool:
    """Whether rows may share one value."""
    return get_origin(kind) is Literal or (isinstance(kind, type) and issubclass(kind, (*SCALARS, enum.Enum, PurePath)))
