"""A few numbers that stand for a tensor, so that two runs can be compared without keeping their tensors.

Each number is a sum over the elements. So a digest ignores shape and layout, and the digests of the parts of a tensor
add up to that of the whole: over micro-batches, over ranks, and over q, k and v in one fused matrix.

`bits` is a hash, and tells whether two tensors are equal. `sketch` tells how far apart they are. Each of its numbers
sums x * wave(log |x|) for a fast wave of its own. A small change in one element moves that sum up or down, by the sign
of the wave's slope there, which is as good as random. So the change in the sketch is a random projection of the change
in the tensor, and has about its L2 norm. Norms alone will not do: those of two unrelated tensors differ by less than
one rounding in bfloat16.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

WAVES = 8


@dataclass(frozen=True, slots=True)
class Digest:
    count: int = 0
    bits: int = 0
    sketch: tuple[float, ...] = (0.0,) * WAVES
    """All zeros in a step that was not sketched."""
    squares: float = 0.0
    left_out: int = 0
    """How many elements are missing from the sketch, for being NaN, infinite or a mask's large negative number."""

    @property
    def norm(self) -> float:
        return math.sqrt(self.squares)


def total(digests: Iterable[Digest]) -> Digest:
    """Give the digest of all the tensors laid end to end."""
    parts = list(digests)
    if len(parts) <= 1:
        return parts[0] if parts else Digest()
    return Digest(
        count=sum(part.count for part in parts),
        bits=sum(part.bits for part in parts) % 2**32,
        sketch=tuple(map(sum, zip(*(part.sketch for part in parts), strict=True))),
        squares=sum(part.squares for part in parts),
        left_out=sum(part.left_out for part in parts),
    )
