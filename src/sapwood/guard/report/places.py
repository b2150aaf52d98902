"""Numbers, positions in a tensor and source lines, as a report writes them."""

import linecache
import math
from typing import Any

import torch
from torch import Tensor

from sapwood._credentials import masked
from sapwood.guard.blame.taint import Origin
from sapwood.program.render.listing import file_and_line

_SHOWN = 3


def first_indices(mask: Tensor) -> list[tuple[int, ...]]:
    """The indices of the first few true elements. A list of them all could be larger than the model."""
    flat = mask.reshape(-1).to(torch.uint8, copy=True)
    found: list[tuple[int, ...]] = []
    while len(found) < _SHOWN and flat[at := int(flat.argmax())]:
        flat[at] = 0
        found.append(tuple(int(i) for i in torch.unravel_index(torch.tensor(at), mask.shape)) if mask.dim() else ())
    return found


def positions(mask: Tensor) -> str:
    """Where `mask` is true, to follow a value in a sentence.

    >>> positions(torch.tensor([[False, True], [False, False]])), positions(torch.tensor(True))
    (' at [0, 1]', '')
    >>> positions(torch.arange(9) > 2)
    ' at [3], [4], [5] and 3 more'
    """
    if mask.dim() == 0 or not (count := int(mask.count_nonzero())):
        return ""
    more = f" and {count - _SHOWN:,} more" if count > _SHOWN else ""
    return " at " + ", ".join(str(list(index)) for index in first_indices(mask)) + more


def number(value: Any, digits: int = 5) -> str:
    if isinstance(value, complex):
        return f"{value:.{digits}g}"
    return "NaN" if value != value else {math.inf: "Inf", -math.inf: "-Inf"}.get(value) or f"{value + 0:.{digits}g}"


def quote(file: str | None, line: int | None) -> tuple[str, ...]:
    """Give a source line as the report shows it, if there is one. Reports go into logs, so credentials are masked."""
    if not (file and line):
        return ()
    return (f"{file_and_line(file, line)}   {masked(linecache.getline(file, line).strip())}".rstrip(),)


def name_of_leaf(origin: Origin) -> str:
    if origin.phase != "input":
        return origin.leaf or "outside the step"
    return f"the {'argument' if str(origin.leaf).isdigit() else 'input'} {origin.leaf}"
