"""The gradients' norm before `clip_grad_norm_`, for the price of a copy of one small gradient."""

import math

import torch
from torch import Tensor, nn

from sapwood import _torch

_SMALL = 1 << 14


class ClipProbe:
    """Keeps one gradient as backward left it. Clipping scales all gradients alike, so this one shows by how much.

    With `is_averaged`, the gradient is ready only when DDP has averaged it, at the very end of the backward pass.
    """

    def __init__(self, parameter: Tensor, is_averaged: bool) -> None:
        self.parameter, self._is_averaged = parameter, is_averaged
        self._kept: tuple[Tensor, int, int] | None = None
        self._handle = parameter.register_post_accumulate_grad_hook(self._hook)

    def remove(self) -> None:
        self._handle.remove()

    def take(self) -> list[Tensor]:
        """The gradient before and after, if just one operator has written to it since. A scaler's does not count."""
        kept, self._kept, gradient = self._kept, None, self.parameter.grad
        if kept is None or gradient is None or (id(gradient), _torch.version(gradient) - 1) != kept[1:]:
            return []
        return [kept[0], gradient]

    @_torch.uncompiled
    def _hook(self, _: Tensor) -> None:
        if self._is_averaged:  # DDP has not queued its own callback yet
            _torch.after_backward(lambda: _torch.after_backward(self._keep))
        else:
            self._keep()

    @_torch.uncompiled
    def _keep(self) -> None:
        if type(gradient := self.parameter.grad) is Tensor and gradient.layout is torch.strided:
            self._kept = gradient.detach().clone(), id(gradient), _torch.version(gradient)


def to_probe(parameters: list[Tensor], squares: list[float] | None = None) -> Tensor | None:
    """A small parameter, if there is one, and of those the one with the largest gradient."""
    plain = [(p, square) for p, square in zip(parameters, squares or [0.0] * len(parameters), strict=True)]
    plain = [(p, square) for p, square in plain if type(p) is nn.Parameter and p.requires_grad and p.is_leaf]
    return min(plain, key=lambda pair: (max(pair[0].numel(), _SMALL), -pair[1]))[0] if plain else None


def before_clipping(norm: float, shrunk: float, dtype: torch.dtype) -> float | None:
    """The norm before gradients were divided by `shrunk`. None if that was no clipping, which leaves a round norm."""
    tolerance, digits = (1e-4, 2) if dtype.itemsize > 2 else (1e-2, 1)
    if abs(shrunk - 1) < tolerance:
        return norm
    is_round = math.isclose(norm, float(f"{norm:.{digits}g}"), rel_tol=tolerance)
    return norm * shrunk if is_round and 1 < shrunk < math.inf else None
