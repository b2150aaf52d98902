"""What counts as a fault: a NaN or Inf in the result, a gradient, a parameter, a buffer or the optimizer's state."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sapwood import tree
from sapwood._finite import exact, masks, reading
from sapwood._finite.exact import NonFiniteKinds
from sapwood._loop.training import Training
from sapwood.guard.step.snapshots import StartState

Kind = Literal["gradient", "loss", "result", "buffer", "parameter", "optimizer state"]


@dataclass(frozen=True)
class Damage:
    """One damaged value. A gradient with no name is one that a scaler saw and the guard did not."""

    kind: Kind
    name: str
    nan: bool

    @property
    def in_weights(self) -> bool:
        return self.kind in ("parameter", "optimizer state")


DamagedTensors = dict[Damage, Tensor | None]
"""Each damage with its tensor; None for a number or an array."""


def in_gradients(training: Training, gradients: list[Tensor]) -> DamagedTensors:
    if not reading.may_hold_non_finite(gradients):
        return {}
    names = {id(parameter.grad): name for name, parameter in training.named_parameters()}
    named = [(names.get(id(gradient), ""), gradient) for gradient in gradients]
    return {Damage("gradient", name, found.nan): tensor for name, tensor, found in _hits(named)}


def in_parameters(training: Training) -> DamagedTensors:
    return {
        Damage("parameter", name, found.nan): tensor
        for name, tensor, found in _hits(training.named_parameters())
        if not masks.fits_parameter(found, name in training.on_purpose)
    }


def on_purpose(training: Training) -> set[str]:
    """The names of the parameters that hold a mask, and of the buffers that hold NaN until they are filled."""
    masked = {name for name, _, found in _hits(training.named_parameters()) if found.could_be_mask}
    return masked | {name for name, _, found in _hits(training.named_buffers()) if found.nan}


def in_optimizer_state(training: Training) -> DamagedTensors:
    if not reading.may_hold_non_finite(state_tensors(training)):
        return {}
    return {
        Damage("optimizer state", name, f.nan): tensor for name, tensor, f in _hits(training.named_optimizer_state())
    }


def in_buffers(training: Training, start: StartState) -> DamagedTensors:
    """An Inf is damage unless it is a mask or was there before the step; a NaN, unless it was before the run too."""
    before = start.buffers()
    buffers = {
        (prefix, name, id(module)): buffer
        for prefix, module in training.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
    }
    hits = [(key, found) for key, found in zip(buffers, exact.find(list(buffers.values())), strict=True) if found]
    earlier = exact.find([before.get((module, name), torch.empty(0)) for (_, name, module), _ in hits])
    damaged: DamagedTensors = {}
    for (key, found), was in zip(hits, earlier, strict=True):
        prefix, name, module = key
        shape = before[module, name].shape if (module, name) in before else None
        was = NonFiniteKinds() if was.nan and prefix + name not in training.on_purpose else was
        if not masks.fits_buffer(name, buffers[key], found, masks.Earlier(was, shape)):
            damaged[Damage("buffer", prefix + name, found.nan)] = buffers[key]
    return damaged


def in_losses(losses: Iterable[Tensor]) -> DamagedTensors:
    """The losses are what backward passes began from."""
    return {Damage("loss", "", found.nan): tensor for _, tensor, found in _hits(("", loss) for loss in losses)}


def in_result(items: list[tuple[str, Any]]) -> DamagedTensors:
    """Everything non-finite is damage, but for masked logits: -Inf among other values."""
    damaged: DamagedTensors = {}
    for name, tensor, found in _hits((name, leaf) for name, leaf in items if isinstance(leaf, Tensor)):
        if not masks.fits_result(tensor, found):
            damaged[Damage("result", name, found.nan)] = tensor
    for name, leaf in items:
        if exact.is_non_finite_number(leaf) and not masks.fits_numpy_result(leaf):
            damaged[Damage("result", name, bool(np.isnan(leaf).any()))] = None
    return damaged


def _hits(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, NonFiniteKinds]]:
    items = list(named)
    for (name, tensor), found in zip(items, exact.find([tensor for _, tensor in items]), strict=True):
        if found:
            yield name, tensor, found


def state_tensors(training: Training) -> list[Tensor]:
    leaves = tree.leaves([list(optimizer.state.values()) for optimizer in training.optimizers])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
