"""Moments, order statistics and histograms of finite real values that come in chunks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from sapwood.tree.values import CHUNK, Chunk

_SAMPLE = 1 << 15


@dataclass(frozen=True)
class Finite:
    """`count` values from `low` to `high`: those that each call of `chunks` gives, and `zeros` zeros.

    The last three fields count the values that were left out.
    """

    chunks: Callable[[], Iterable[Chunk]]
    count: int
    zeros: int
    low: float
    high: float
    nan: int = 0
    posinf: int = 0
    neginf: int = 0


def moments(values: Finite) -> tuple[float, float]:
    """The mean, and the standard deviation with Bessel's correction, in float64.

    Values are shifted towards zero, in their own type, so that 2**60 + 1 is told from 2**60. Extreme ones are
    scaled by a power of two, so that their squares neither overflow nor vanish.
    """
    shift = min(max(0, values.low), values.high)
    reach = max(values.high - shift, shift - values.low)
    scale = 2.0**-600 if reach > 1e100 else 2.0**600 if reach < 1e-100 else 1.0
    spread_out = values.low < 0 < values.high  # so that the mean is likely to be small beside the deviations
    count, mean, squares = values.zeros, 0.0, 0.0
    for chunk in values.chunks():
        if shift and chunk.dtype.kind != "f":
            wide = (chunk - chunk.dtype.type(shift)).astype(np.float64)
        else:
            wide = np.subtract(chunk, shift, dtype=np.float64) if shift else chunk.astype(np.float64)
        if scale != 1.0:
            wide *= scale
        centre = float(wide.sum()) / wide.size
        excess = centre * centre * wide.size
        if spread_out and 2 * excess <= (around_zero := _sum_of_squares(wide)):
            own = around_zero - excess  # loses one bit at most, and saves a pass
        else:
            wide -= centre
            own = _sum_of_squares(wide)
        # Chan's rule for the moments of a union.
        share, gap = wide.size / (count + wide.size), centre - mean
        squares += own + gap * gap * count * share
        mean += gap * share
        count += wide.size
    return shift + mean / scale, math.sqrt(squares / (count - 1)) / scale if count > 1 else math.nan


def _sum_of_squares(chunk: Chunk) -> float:
    """By dot products, each too short for BLAS to wake its threads."""
    pieces = (chunk[start : start + 8192] for start in range(0, chunk.size, 8192))
    return float(sum(piece.dot(piece) for piece in pieces))


def lower_median(values: Finite) -> float:
    if not values.count:
        return math.nan
    rank = (values.count - 1) // 2
    if values.zeros:
        negative = _count(values, np.less, 0)
        if rank >= negative + values.zeros:
            rank -= values.zeros
        elif rank >= negative:
            return type(values.low)(0)
    stored = values.count - values.zeros
    found = _select_near(values, rank, stored) if stored > CHUNK else None
    return _select(list(values.chunks()), rank) if found is None else found


def _select(chunks: list[Chunk], rank: int) -> float:
    joined = np.concatenate(chunks)
    joined.partition(rank)
    value: float = joined[rank].item()
    return value


def _select_near(values: Finite, rank: int, stored: int) -> float | None:
    """The value of `rank`, sought between two bounds from a random sample (Floyd and Rivest). None if they miss it."""
    random = np.random.default_rng(0)
    draws = (chunk[random.integers(chunk.size, size=-(-chunk.size * _SAMPLE // stored))] for chunk in values.chunks())
    sample = np.sort(np.concatenate(list(draws)))
    centre, margin = rank * sample.size // stored, 3 * math.isqrt(sample.size) // 2  # three standard errors
    low: float = sample[max(0, centre - margin)].item()
    high: float = sample[min(sample.size - 1, centre + margin)].item()
    # Values equal to a bound are counted, not kept: half of a tensor can be zeros.
    up_to_low, between = 0, []
    for chunk in values.chunks():
        over = chunk > low
        up_to_low += chunk.size - int(np.count_nonzero(over))
        between.append(chunk.compress(over & (chunk < high)))
    if rank < up_to_low:
        return low if _count(values, np.less, low) <= rank else None
    if rank < up_to_low + sum(map(len, between)):
        return _select(between, rank - up_to_low)
    return high if rank < _count(values, np.less_equal, high) else None


def _count(values: Finite, compare: np.ufunc, bound: float) -> int:
    return sum(int(np.count_nonzero(compare(chunk, bound))) for chunk in values.chunks())


def histogram(values: Finite, bins: int) -> list[int]:
    """How many values fall in each of `bins` equal parts of their range."""
    edges = [values.low * (1 - step / bins) + values.high * (step / bins) for step in range(1, bins)]
    under = np.array([values.zeros * (edge > 0) for edge in edges])
    for chunk in values.chunks():
        under += [np.count_nonzero(chunk < edge) for edge in edges]
    return [int(count) for count in np.diff([0, *under, values.count])]
