"""Estimates how far apart two tensors are from their digests: the L2 norm of their difference, over their own."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sapwood.diff.digest import Digest

UNRELATED = 0.1
"""Distances level off at about 0.2, so one above this says only that two tensors have little in common."""

_COHERENT = 3.0
"""Turns the size of a sketch's number into the norm that random values would need in order to give it."""


class Sketches:
    """Many digests, ready to be compared with one at a time."""

    def __init__(self, digests: Sequence[Digest]) -> None:
        self._sketches = np.array([digest.sketch for digest in digests])
        norms = np.array([[digest.norm] for digest in digests])
        # Where many elements are alike, as a norm's weights are, they move a sum together, and so does their rounding.
        # Such a sum is measured against its own size. That understates an error which is scattered over the elements.
        sums = _COHERENT * np.abs(self._sketches)
        self._sizes = np.maximum(np.maximum(sums, np.median(sums, axis=1, keepdims=True)), norms)

    def distances(self, digest: Digest, least_size: float = 0.0) -> NDArray[np.float64]:
        """Give the distance of each from `digest`, relative to the larger of the two or to `least_size`."""
        other = Sketches([digest])
        sizes = np.maximum(np.maximum(self._sizes, other._sizes), max(least_size, 1e-300))
        relative = (self._sketches - other._sketches) / sizes
        found: NDArray[np.float64] = np.sqrt(np.square(relative).mean(axis=1))
        return found


def distance(one: Digest, other: Digest, least_size: float = 0.0) -> float:
    if one.sketch == other.sketch:
        return 0.0
    return float(Sketches([one]).distances(other, least_size)[0])
