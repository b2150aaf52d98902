"""What is in one tensor: statistics of its finite values, and counts of the others."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sapwood.tree.reductions import Finite, lower_median, moments
from sapwood.tree.values import Chunk, Values, values_of


@dataclass(frozen=True)
class Stats:
    """`min` to `std` describe the finite values, and are NaN if there are none. The last three count the others.

    `min`, `max` and `median` are exact, and are ints for an integer or bool tensor. For a complex one they describe
    the magnitudes, and `mean` is complex.
    """

    shape: tuple[int, ...]
    dtype: Any
    device: torch.device
    numel: int
    min: float
    max: float
    mean: float | complex
    median: float | None
    std: float
    nan: int
    posinf: int
    neginf: int


def stats(tensor: Any, *, median: bool = True) -> Stats:
    """Describe a tensor or a NumPy array. As in torch, the median is the lower one and std has Bessel's correction.

    With `median=False` the median is None, and the memory needed does not grow with the tensor.

    >>> found = stats(torch.tensor([1.0, 2.0, 3.0, math.nan, -math.inf]))
    >>> found.min, found.max, found.mean, found.median, found.std
    (1.0, 3.0, 2.0, 2.0, 1.0)
    >>> found.nan, found.posinf, found.neginf
    (1, 0, 1)
    """
    values = values_of(tensor)
    return describe(values, scan(values), median=median)


@np.errstate(all="ignore")
def scan(values: Values, part: Callable[[Chunk], Chunk] = np.abs) -> Finite:
    """What one pass over the values finds. `part` says which real number stands for a complex one."""
    count, nan, posinf, neginf = values.zeros, 0, 0, 0
    low, high = math.inf, -math.inf
    for chunk in values.chunks():
        is_complex = chunk.dtype.kind == "c"
        ends = (math.nan, math.nan) if is_complex else (chunk.min().item(), chunk.max().item())
        if not all(map(math.isfinite, ends)):
            finite, nans = np.isfinite(chunk), np.isnan(chunk)
            rising = (chunk.real == math.inf) | (chunk.imag == math.inf) if is_complex else chunk == math.inf
            nan += int(np.count_nonzero(nans))
            posinf += int(np.count_nonzero(rising & ~nans))
            neginf += int(np.count_nonzero(~(finite | nans | rising)))
            chunk = part(chunk[finite]) if is_complex else chunk[finite]
            ends = chunk.min(initial=math.inf).item(), chunk.max(initial=-math.inf).item()
        count += chunk.size
        low, high = min(low, ends[0]), max(high, ends[1])
    if values.zeros:
        zero = 0.0 if values.dtype.is_floating_point or values.dtype.is_complex else 0
        low, high = min(low, zero), max(high, zero)

    def chunks() -> Iterator[Chunk]:
        for chunk in values.chunks():
            if nan or posinf or neginf:
                chunk = chunk[np.isfinite(chunk)]
            if chunk.size:
                yield part(chunk) if chunk.dtype.kind == "c" else chunk

    return Finite(chunks, count, values.zeros, low, high, nan, posinf, neginf)


@np.errstate(all="ignore")
def describe(values: Values, finite: Finite, *, median: bool) -> Stats:
    mean: float | complex
    if not finite.count:
        mean = std = math.nan
    elif values.dtype.is_complex if isinstance(values.dtype, torch.dtype) else values.dtype.kind == "c":
        real, imaginary = (moments(scan(values, part)) for part in (np.real, np.imag))
        mean, std = complex(real[0], imaginary[0]), math.hypot(real[1], imaginary[1])
    else:
        mean, std = moments(finite)
    return Stats(
        shape=values.shape,
        dtype=values.dtype,
        device=values.device,
        numel=values.numel,
        min=finite.low if finite.count else math.nan,
        max=finite.high if finite.count else math.nan,
        mean=mean,
        median=lower_median(finite) if median else None,
        std=std,
        nan=finite.nan,
        posinf=finite.posinf,
        neginf=finite.neginf,
    )
