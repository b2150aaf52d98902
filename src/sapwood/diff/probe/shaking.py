"""Makes a run the twin of another, by adding errors of the size of rounding to its weights and gradients.

How far the twin then drifts from its original is how far rounding alone can take this model, at each step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from sapwood._tensors import floating_values
from sapwood.diff.plan import Plan
from sapwood.diff.probe.digests import flattened

_PATTERN = 65521
"""The noise repeats after so many elements. It is a prime, so that it does not line up with a matrix's rows."""


class Shaker:
    """The noise depends only on the step and on a tensor's size, so that all ranks keep equal weights."""

    def __init__(self, plan: Plan) -> None:
        self._direction, self._amount = plan.shake, plan.shake_by
        self._start = plan.shake_from
        self._step = -1
        self._shaken: set[int] = set()

    def shake_weights(self, weights: Iterable[Tensor], step: int) -> None:
        """Shake those that have not been yet for `step`.

        The two twins are shaken in opposite directions. So where a ReLU's input lies within rounding of 0, one of the
        two is likely to cross over, as the other side may have.
        """
        if step != self._step:
            self._step, self._shaken = step, set()
        for weight in weights:
            if id(weight) not in self._shaken and (flat := self._writable(weight, step)) is not None:
                self._shaken.add(id(weight))
                noise = self._signs(flat, step, stream=0) * (self._direction * self._amount)
                for piece in flat.split(_PATTERN):
                    piece.addcmul_(piece, noise[: len(piece)])

    def shake_gradients(self, gradients: Iterable[Tensor], step: int) -> None:
        """Add noise in proportion to the whole tensor, and not to each element.

        An element that should be 0, such as the gradient of a key's bias, holds only rounding, and Adam makes a whole
        step of that. Exact zeros stay, since rounding does not touch an embedding's unused rows.
        """
        for gradient in gradients:
            if (flat := self._writable(gradient, step)) is not None:
                typical = torch.linalg.vector_norm(flat, dtype=torch.promote_types(flat.dtype, torch.float32))
                typical /= len(flat) ** 0.5
                noise = self._signs(flat, step, stream=self._direction) * (typical * self._amount).to(flat.dtype)
                for piece in flat.split(_PATTERN):
                    piece.addcmul_(piece.sign(), noise[: len(piece)])

    def _writable(self, tensor: Tensor, step: int) -> Tensor | None:
        """Give the elements as a vector that autograd does not know of, or None if they are not to be shaken."""
        if not self._direction or step < self._start:
            return None
        values = floating_values(tensor)
        if values is None or values.dtype.itemsize == 1 or values.is_inference():
            return None
        return flattened(values.data)

    @staticmethod
    def _signs(flat: Tensor, step: int, stream: int) -> Tensor:
        generator = torch.Generator().manual_seed(hash((step, len(flat), stream + 2)) % 2**32)
        coins = torch.randint(2, (min(len(flat), _PATTERN),), generator=generator, device="cpu")
        return (2 * coins - 1).to(flat)
