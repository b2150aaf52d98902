"""Ratios of our time to a peer's, from runs interleaved in one process."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One line of the table. `interval` is a 95% confidence interval of `ratio`."""

    work: str
    peer: str
    ratio: float
    interval: tuple[float, float] | None = None
    limit: float | None = None
    note: str = ""


def seconds(fn: Callable[[], object], repeat: int = 1) -> float:
    start = _now()
    for _ in range(repeat):
        fn()
    return (_now() - start) / repeat


def _now() -> float:
    """The time, once a GPU that is in use has finished its work."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_interval(values: list[float]) -> tuple[float, float]:
    """A distribution-free 95% interval for the median, from order statistics."""
    ordered = sorted(values)
    low = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return ordered[low], ordered[-1 - low]


def compare(
    work: str,
    ours: Callable[[], object],
    peer: str,
    theirs: Callable[[], object],
    *,
    limit: float | None = None,
    pairs: int = 30,
    repeat: int = 1,
) -> Row:
    """The median over `pairs` of our time over theirs. Each side goes first in half of the pairs."""
    ours(), theirs()
    times = []
    for pair in range(pairs):
        order = 1 if pair % 2 else -1
        times.append([seconds(fn, repeat) for fn in (ours, theirs)[::order]][::order])
    ratios = [a / b for a, b in times]
    note = f"peer {statistics.median(b for _, b in times) * 1e3:.3g} ms"
    return Row(work, peer, statistics.median(ratios), median_interval(ratios), limit, note)
