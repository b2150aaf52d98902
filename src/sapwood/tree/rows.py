"""The table that `show` prints, as text in cells."""

import cmath
import math
import reprlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from sapwood._text import counted, printable
from sapwood.tree.paths import Path, dotted
from sapwood.tree.reductions import Finite, histogram
from sapwood.tree.summary import describe, scan
from sapwood.tree.values import Values, values_of
from sapwood.tree.walk import flatten

COLUMNS = ("path", "dtype", "shape", "device", "range", "mean", "std", "histogram")
BARS = " ▁▂▃▄▅▆▇█"
HEAD, TAIL = 40, 10
"""Of a longer tree only so many first and last leaves are shown, and every leaf that is not finite."""
SHORT_LIST = 4
"""A longer list or tuple of plain strings and numbers gets one line, as a tensor would."""

_PLAIN = str | bytes | int | float | complex | PurePath | np.number | np.bool_ | None


@dataclass(frozen=True)
class Row:
    """One leaf as text. A `note` stands in for the statistics that it lacks, and `flags` count what is not finite."""

    path: str = ""
    dtype: str = ""
    shape: str = ""
    device: str = ""
    min: str = ""
    max: str = ""
    mean: str = ""
    std: str = ""
    histogram: str = ""
    note: str = ""
    flags: tuple[str, ...] = ()

    @property
    def cells(self) -> tuple[str, ...]:
        """The COLUMNS that come before the note."""
        start = (self.path, self.dtype, self.shape, self.device)
        if self.note:
            return start if self.dtype else tuple(filter(None, start))
        return (*start, f"[{self.min}, {self.max}]", self.mean, self.std, self.histogram)


@dataclass(frozen=True)
class Table:
    label: str
    totals: str
    rows: list[Row]
    is_one_leaf: bool


@dataclass(frozen=True)
class _Leaf:
    """`values` and `found` are None for a leaf that has no numbers to read. A long list has `found` at most."""

    path: Path
    content: Any
    values: Values | None = None
    found: Finite | None = None

    @property
    def flags(self) -> tuple[str, ...]:
        counts = (self.found.nan, self.found.posinf, self.found.neginf) if self.found else (0, 0, 0)
        return tuple(f"{n:,} {name}" for n, name in zip(counts, ("NaN", "+Inf", "-Inf"), strict=True) if n)


def tabulate(tree: Any, label: str) -> Table:
    leaves = [_read(path, content) for path, content in _contents(tree)]
    rows, hidden = [], 0
    for index, leaf in enumerate(leaves):
        if HEAD <= index < len(leaves) - TAIL and not leaf.flags:
            hidden += 1
            continue
        if hidden:
            rows.append(Row(note=f"... {counted(hidden, 'more leaf', 'more leaves')}"))
            hidden = 0
        rows.append(_row(leaf))
    numel = sum(leaf.values.numel for leaf in leaves if leaf.values)
    totals = [counted(len(leaves), "leaf", "leaves"), counted(numel, "value")]
    if flagged := sum(1 for leaf in leaves if leaf.flags):
        totals.append(f"{counted(flagged, 'leaf', 'leaves')} not finite")
    return Table(label, ", ".join(totals), rows, is_one_leaf=len(leaves) == 1 and not leaves[0].path)


def row_of(name: str, leaf: Any, digits: int = 3) -> Row:
    """The row of any one leaf, with at least `digits` significant digits in its range and mean."""
    return _row(_read((name,), leaf), digits)


def _contents(tree: Any) -> Iterator[tuple[Path, Any]]:
    """The leaves in the tree's own order. A module stands for its parameters and buffers."""
    leaves, spec = flatten(tree, is_leaf=_is_long_list, none_is_leaf=True, sort=False)
    for path, leaf in zip(spec.paths(), leaves, strict=True):
        if not isinstance(leaf, torch.nn.Module):
            yield path, leaf
            continue
        for prefix, module in leaf.named_modules():
            for name, tensor in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                yield (*path, name), tensor


def _is_long_list(part: Any) -> bool:
    return (
        type(part) in (list, tuple, deque)
        and len(part) > SHORT_LIST
        and all(issubclass(cls, _PLAIN) for cls in set(map(type, part)))
    )


def _is_not_finite(item: Any) -> bool:
    return isinstance(item, float | complex | np.inexact) and not cmath.isfinite(item)


def _read(path: Path, content: Any) -> _Leaf:
    if _is_long_list(content):
        odd = [item for item in content if _is_not_finite(item)]
        return _Leaf(path, content, found=scan(values_of(np.array(odd))) if odd else None)
    if not (_is_not_finite(content) or isinstance(content, torch.Tensor | np.ndarray | np.generic)):
        return _Leaf(path, content)
    values = None
    try:
        values = values_of(content)
        return _Leaf(path, content, values, scan(values))
    except (RuntimeError, TypeError):  # a display must not crash the program that it shows
        return _Leaf(path, content, values)


def _row(leaf: _Leaf, least: int = 3) -> Row:
    row, values = Row(printable(dotted(leaf.path), 120), flags=leaf.flags), leaf.values
    if values is None or not isinstance(leaf.content, torch.Tensor | np.ndarray):
        return replace(row, note=_abridged(leaf.content) if _is_long_list(leaf.content) else _brief(leaf.content))
    shape = ", ".join("*" if size == -1 else str(size) for size in values.shape)
    row = replace(row, dtype=str(values.dtype).removeprefix("torch."), shape=f"[{shape}]", device=str(values.device))
    if leaf.found is None:
        return replace(row, note="values cannot be read")
    if not leaf.found.count:
        return replace(row, note="no finite values" if leaf.flags else "no values")
    found = describe(values, leaf.found, median=False)
    # Enough digits to tell the ends of the range apart, and one more to place the mean between them.
    digits = next((n for n in range(least, 18) if f"{found.min:.{n}g}" != f"{found.max:.{n}g}"), least)
    return replace(
        row,
        min=_number(found.min, digits),
        max=_number(found.max, digits),
        mean=_number(found.mean, digits + 1 if digits > least else digits),
        std="" if math.isnan(found.std) else _number(found.std),
        histogram=_bars(leaf.found),
        note=_number(found.mean if isinstance(found.mean, complex) else found.min, 6) if found.numel == 1 else "",
    )


def _abridged(items: Sequence[Any]) -> str:
    """The first items, the last, and where the first number is that is not finite."""
    shown = [_brief(items[index], 24) for index in (0, 1, 2, -1)]
    text = f"{type(items).__name__} of {len(items):,}: {', '.join(shown[:-1])}, ..., {shown[-1]}"
    odd = next((index for index, item in enumerate(items) if _is_not_finite(item)), None)
    return text if odd is None else f"{text}; {_brief(items[odd])} at {odd}"


def _brief(content: Any, width: int = 60) -> str:
    if isinstance(content, np.ndarray):
        return printable(f"array of {content.dtype} {list(content.shape)}", 60)
    short = reprlib.Repr()  # it also survives a `__repr__` that raises
    short.maxstring = short.maxother = width
    try:
        return printable(short.repr(content), 80)
    except ValueError:  # an int with more digits than Python will print
        return type(content).__name__


def _number(value: complex, digits: int = 3) -> str:
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def _bars(values: Finite) -> str:
    """A bin with any value in it gets a mark, so that outliers show."""
    if values.low == values.high:
        return ""
    counts = histogram(values, 8)
    return "".join(BARS[math.ceil(count / max(counts) * (len(BARS) - 1))] for count in counts)
