"""A loss that the loop has looked at and found bad. The commonest way to deal with one makes no event at all:

    if not loss.isfinite():
        continue

So the recorder tells of the look. If a model is called next, and no backward pass comes first, the batch was left out.
"""

from typing import NamedTuple

from torch import Tensor

from sapwood._loop.training import Training
from sapwood.watching.tape.slots import Slot


class Loss(NamedTuple):
    slot: Slot
    value: Tensor


class BadLoss:
    """Remembers the first such loss of a step."""

    def __init__(self) -> None:
        self._seen: Loss | None = None
        self._left_out: Loss | None = None
        self._members: list[object] = []

    def note(self, slot: Slot, loss: Tensor, training: Training) -> None:
        # A loop often ends over a bad loss, and its function drops the models that the explanation needs.
        self._members = [*training.models, *training.optimizers]
        if self._left_out is None and not slot.is_spent:
            self._seen = Loss(slot, loss.detach().clone())

    def note_backward(self) -> None:
        self._seen = None

    def note_forward(self) -> Slot | None:
        """Give the slot of a loss that has now turned out to be left out."""
        if self._seen is None:
            return None
        self._left_out, self._seen = self._seen, None
        return self._left_out.slot

    def take_left_out(self) -> Tensor | None:
        left_out, self._left_out = self._left_out, None
        return None if left_out is None else left_out.value

    def clear(self) -> None:
        self._seen = self._left_out = None
        self._members = []
