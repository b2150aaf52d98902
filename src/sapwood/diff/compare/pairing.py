"""Finds which parameters of one side stand for which of the other, by their values.

Names may differ, and so may the way in which weights are split into tensors. Where values cannot tell parameters
apart, as with biases that all begin at 0, they go into one pair and are compared as a whole. That can make a
difference harder to see, but never makes one up.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sapwood.diff.compare.distance import Sketches, distance
from sapwood.diff.digest import Digest, total
from sapwood.diff.records import Parameter

_MOST_FUSED = 4
_MOST_BETWEEN = 3
"""The parts of a fused matrix are neighbours, but for up to so many biases and norms between them."""


class Pair(NamedTuple):
    """Positions in each side's list of parameters."""

    a: tuple[int, ...]
    b: tuple[int, ...]


def pair_up(a: Sequence[Parameter], b: Sequence[Parameter], tolerance: float) -> list[Pair]:
    """Pair the parameters whose weights are within `tolerance`. All that are left make one last pair."""
    pairs: list[Pair] = []
    for cluster in _clusters(a, b, tolerance):
        if len(cluster.a) == len(cluster.b):
            pairs += _split_by_name(cluster, a, b)
    left_a, left_b = _unpaired(a, [pair.a for pair in pairs]), _unpaired(b, [pair.b for pair in pairs])
    pairs += (Pair((whole,), parts) for whole, parts in _fused(a, left_a, b, left_b, tolerance))
    pairs += (Pair(parts, (whole,)) for whole, parts in _fused(b, left_b, a, left_a, tolerance))
    pairs.sort()
    # An unused parameter that only one side has, such as a pooler, makes no difference.
    rest = Pair(
        tuple(at for at in left_a if a[at].role == "trained"),
        tuple(at for at in left_b if b[at].role == "trained"),
    )
    if rest.a or rest.b:
        pairs.append(rest)
    return pairs


def _clusters(a: Sequence[Parameter], b: Sequence[Parameter], tolerance: float) -> Iterator[Pair]:
    """Group the parameters of both sides that are linked by being close."""
    digests = [parameter.before for parameter in (*a, *b)]
    by_count = defaultdict(list)
    for position, digest in enumerate(digests):
        by_count[digest.count].append(position)
    for positions in by_count.values():
        sketches = Sketches([digests[position] for position in positions])
        left = set(range(len(positions)))
        while left:
            members = [left.pop()]
            for member in members:  # it grows as it is read
                close = np.flatnonzero(sketches.distances(digests[positions[member]]) <= tolerance)
                members += left.intersection(close.tolist())
                left.difference_update(members)
            found = sorted(positions[member] for member in members)
            yield Pair(tuple(at for at in found if at < len(a)), tuple(at - len(a) for at in found if at >= len(a)))


def _split_by_name(cluster: Pair, a: Sequence[Parameter], b: Sequence[Parameter]) -> list[Pair]:
    ours, theirs = {a[at].name: at for at in cluster.a}, {b[at].name: at for at in cluster.b}
    if ours.keys() != theirs.keys() or len(ours) < len(cluster.a):
        return [cluster]
    return [Pair((ours[name],), (theirs[name],)) for name in ours]


def _unpaired(parameters: Sequence[Parameter], paired: list[tuple[int, ...]]) -> list[int]:
    taken = {position for positions in paired for position in positions}
    return [position for position in range(len(parameters)) if position not in taken]


def _fused(
    wholes: Sequence[Parameter], left: list[int], parts: Sequence[Parameter], left_parts: list[int], tolerance: float
) -> list[tuple[int, tuple[int, ...]]]:
    """Find the parameters that hold several of the other side's, and take them all out of the lists of those left."""
    runs = defaultdict(list)
    for run in _runs(left_parts):
        runs[sum(parts[at].before.count for at in run)].append(run)
    found = []
    for whole in list(left):
        digest = wholes[whole].before
        fitting = [run for run in runs[digest.count] if _adds_up(digest, [parts[at] for at in run], tolerance)]
        if len(fitting) == 1 and set(fitting[0]) <= set(left_parts):
            found.append((whole, fitting[0]))
            left.remove(whole)
            left_parts[:] = [at for at in left_parts if at not in fitting[0]]
    return found


def _runs(positions: list[int]) -> Iterator[tuple[int, ...]]:
    for start in range(len(positions)):
        for stride in range(1, _MOST_BETWEEN + 2):
            for length in range(2, _MOST_FUSED + 1):
                if len(run := positions[start : start + stride * length : stride]) == length:
                    yield tuple(run)


def _adds_up(whole: Digest, parts: list[Parameter], tolerance: float) -> bool:
    """Tell whether the parts make the whole. Equal parts, such as biases of 0, could be any, so they do not count."""
    are_distinct = len({part.before.bits for part in parts}) == len(parts)
    return are_distinct and distance(whole, total(part.before for part in parts)) <= tolerance
