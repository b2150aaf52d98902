"""Tells whether a step that has become finite is also sane: a clamp may leave a loss of 1e12."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sapwood import _torch
from sapwood._finite.reading import squares_of
from sapwood._loop.index import gradients_of
from sapwood._loop.training import Training
from sapwood.guard.history.steps import Step

_RECENT = 32
"""The largest values of so many healthy steps count as usual."""
_FACTOR = 100.0
"""A hard sample may well cost ten times the usual. An eps that is too small costs many thousand times."""
_SMALLEST_USUAL = 0.1
"""A run that has converged has a loss near 0, beside which any hard sample would look vast."""
_WITH_NO_HISTORY = 1e4
"""Few runs begin above this, and a division by the smallest useful eps ends above it."""


class Sizes(NamedTuple):
    """The size of a loss and the norm of the gradients, with None for what is not known."""

    loss: float | None = None
    gradient: float | None = None

    @classmethod
    def usual_in(cls, history: Sequence[Step]) -> "Sizes":
        steps = [step for step in history if step.outcome == "ok"][-_RECENT:]
        return cls(_largest([step.loss for step in steps]), _largest([step.grad_norm for step in steps]))

    def excess_over(self, usual: "Sizes") -> str | None:
        """Say which number is far above the usual one, if any is."""
        for noun, value, known in zip(("loss", "gradient norm"), self, usual, strict=True):
            limit = _WITH_NO_HISTORY if known is None else _FACTOR * max(known, _SMALLEST_USUAL)
            if value is None or value <= limit:
                continue
            if known is None:
                return f"a {noun} of {value:.3g}"
            return f"a {noun} of {value:.3g}, where up to {known:.3g} is usual"
        return None


class Meter:
    """Reads the sizes of one replay, without a loss scale and before any clipping."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._losses: list[float] = []
        self._squares: dict[int, float] = {}

    def sizes(self) -> Sizes:
        norm = math.sqrt(sum(self._squares.values())) if self._squares else None
        return Sizes(max(self._losses, default=None), norm)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for parameter in self._training.index().parameters:
                if parameter.requires_grad and parameter.is_leaf:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._read_gradient))
            yield

    def read_loss(self, loss: Any) -> None:
        if type(loss) is Tensor and loss.numel() == 1:
            with _torch.unwatched():
                self._losses.append(abs(loss.item()) / self._scale())

    def _read_gradient(self, parameter: Tensor) -> None:
        with _torch.unwatched():
            self._squares[id(parameter)] = sum(squares_of(gradients_of([parameter]))) / self._scale() ** 2

    def _scale(self) -> float:
        scaler = self._training.scaler
        return 1.0 if scaler is None else scaler.get_scale() or 1.0


def _largest(values: Sequence[float | None]) -> float | None:
    return max((abs(value) for value in values if value is not None and math.isfinite(value)), default=None)
