"""The shapes of the batches that worked, to tell how a failed step differs.

Only the first few steps are noted, and then each one whose count is twice as high. So a run of a million steps pays for
about twenty notes.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor, nn

from sapwood.guard.explain.evidence.witness import BatchTensor, Witness

Shape = tuple[int, ...]

_FIRST_STEPS = 4
"""So many are all noted, since a loop with several optimizers has a step for each."""
_MOST_FIELDS = 256
"""Generated code has no end of places that call a model."""
_LARGER = 1.5
"""Batches that are padded to their longest sample differ by less than this factor all the time."""


class ShapeChange(NamedTuple):
    """A batch whose shape no noted step had."""

    shape: Shape
    earlier: Shape
    sizes: tuple[int, int] | None = None
    """The new size and the earlier one, if just one dimension has changed."""

    def __str__(self) -> str:
        if self.sizes is not None and self.shape[0] != self.earlier[0] and self.shape[1:] == self.earlier[1:]:
            rows = "row" if self.shape[0] == 1 else "rows"
            return f"this batch has {self.shape[0]} {rows}; earlier ones had {self.earlier[0]}"
        return f"this batch has the shape {list(self.shape)}; an earlier one had {list(self.earlier)}"


class Usual:
    def __init__(self) -> None:
        self.due = 1
        """The count of steps at which the next one is to be noted."""
        self._shapes: dict[Hashable, list[Shape]] = {}

    def note(self, witness: Witness, count: int) -> None:
        self.due = count + 1 if count < _FIRST_STEPS else 2 * count
        witness.note_healthy_step()
        for batch in witness.batches():
            for field in batch:
                for key in field.keys:
                    if key in self._shapes or len(self._shapes) < _MOST_FIELDS:
                        self._shapes.setdefault(key, []).append(shape_of(field.tensor))

    def _noted(self, field: BatchTensor) -> list[Shape]:
        return next((self._shapes[key] for key in field.keys if key in self._shapes), [])

    def change_in(self, batch: list[BatchTensor]) -> ShapeChange | None:
        """Find a tensor that differs in its number of dimensions, or in a size that all noted steps agreed on."""
        for field in batch:
            shape, known = shape_of(field.tensor), self._noted(field)
            if not known or shape in known:
                continue
            if any(len(each) != len(shape) for each in known):
                return ShapeChange(shape, known[-1])
            fixed = [(dim, sizes[0]) for dim, sizes in enumerate(zip(*known, strict=True)) if len(set(sizes)) == 1]
            changed = [(shape[dim], size) for dim, size in fixed if shape[dim] != size]
            if changed:
                return ShapeChange(shape, known[-1], changed[0] if len(changed) == 1 else None)
        return None

    def largest_before(self, field: BatchTensor) -> Shape | None:
        """Give the largest shape that was noted for `field`."""
        return max(self._noted(field), key=math.prod, default=None)

    def is_outgrown_by(self, field: BatchTensor) -> bool:
        largest = self.largest_before(field)
        return largest is not None and math.prod(shape_of(field.tensor)) > _LARGER * math.prod(largest)


def shape_of(tensor: Tensor) -> Shape:
    """Give a tensor's shape, or an empty one if it is nested or lazy, and so has none."""
    if nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return ()
    return tuple(tensor.shape)
