"""Takes gradients away from an update, in a way that lets the loop go on."""

import weakref

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._loop.index import ModelIndex


class GradientMark:
    """Tells whether a parameter's gradient is still the one that it had."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameter = parameter
        self._gradient = weakref.ref(gradient)
        self._version = _torch.version(gradient)

    def is_current(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and self._gradient() is gradient and self._version == _torch.version(gradient)


class DroppedGradients:
    """Sets gradients to None, since an optimizer then passes over their parameters.

    Some loops keep their gradients in fixed memory: a CUDA graph writes to it, or it is a part of one flat buffer.
    Such a loop would never train again with a `.grad` of None, so `put_back` gives it the same tensors, as zeros.
    """

    def __init__(self) -> None:
        self._static: dict[int, tuple[Tensor, Tensor]] = {}
        self._loose: list[Tensor] = []

    def drop(self, index: ModelIndex, *, are_static: bool) -> None:
        for parameter in index.parameters:
            gradient = parameter.grad
            if gradient is not None and (are_static or _is_part_of_a_buffer(gradient)):
                self._static[id(parameter)] = parameter, gradient
        index.drop_gradients()

    def also_zero(self, gradients: list[Tensor]) -> None:
        """Add gradients that the loop holds by itself, as it does the results of `autograd.grad`."""
        self._loose += gradients

    def put_back(self) -> None:
        for gradient in self._loose:
            zeroed(gradient)
        for parameter, gradient in self._static.values():
            parameter.grad = zeroed(gradient)


def zeroed(gradient: Tensor) -> Tensor:
    """Fill a gradient with zeros. Autograd may have expanded one number to its shape, which cannot be written to."""
    if gradient.layout is torch.strided and 0 in gradient.stride() and not gradient.is_contiguous():
        gradient.data = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        return gradient
    with torch.no_grad():
        return gradient.zero_()


def _is_part_of_a_buffer(gradient: Tensor) -> bool:
    if type(gradient) is not Tensor or gradient.layout is not torch.strided:
        return False
    return gradient.untyped_storage().nbytes() > gradient.nbytes
