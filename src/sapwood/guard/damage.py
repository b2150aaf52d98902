"""What counts as a fault: a NaN or Inf in the result, a gradient, a parameter, a buffer or the optimizer's state."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sapwood import _torch, tree
from sapwood._finite import exact, masks, reading
from sapwood._finite.exact import NonFiniteKinds
from sapwood.guard.moment import Moment
from sapwood.guard.subject import Subject
from sapwood.tree.paths import dotted

Kind = Literal["gradient", "result", "buffer", "parameter", "optimizer state"]


@dataclass(frozen=True)
class Damage:
    """One damaged value. A gradient with no name is one that a scaler saw and the guard did not."""

    kind: Kind
    name: str
    nan: bool

    @property
    def in_weights(self) -> bool:
        return self.kind in ("parameter", "optimizer state")


Wounds = dict[Damage, Tensor | None]
"""Each damage with its tensor; None for a number or an array."""


def in_gradients(subject: Subject, gradients: list[Tensor]) -> Wounds:
    names = {id(parameter.grad): name for name, parameter in subject.named_parameters()}
    named = [(names.get(id(gradient), ""), gradient) for gradient in gradients]
    return {Damage("gradient", name, found.nan): tensor for name, tensor, found in _hits(named)}


def in_parameters(subject: Subject) -> Wounds:
    return {
        Damage("parameter", name, found.nan): tensor
        for name, tensor, found in _hits(subject.named_parameters())
        if not masks.fits_parameter(found, name in subject.masked_parameters)
    }


def masked_parameters(subject: Subject) -> set[str]:
    return {name for name, _, found in _hits(subject.named_parameters()) if found.could_be_mask}


def in_optimizer_state(subject: Subject) -> Wounds:
    if math.isfinite(reading.size(_state_tensors(subject))):
        return {}
    return {
        Damage("optimizer state", name, f.nan): tensor for name, tensor, f in _hits(subject.named_optimizer_state())
    }


def in_buffers(subject: Subject, entry: Moment) -> Wounds:
    """A NaN is damage. So is an Inf, unless it is a mask or a bound that was there before the step."""
    before = entry.buffers()
    buffers = {
        (prefix, name, id(module)): buffer
        for prefix, module in subject.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
    }
    hits = [(key, found) for key, found in zip(buffers, exact.find(list(buffers.values())), strict=True) if found]
    earlier = exact.find([before.get((module, name), torch.empty(0)) for (_, name, module), _ in hits])
    wounds: Wounds = {}
    for (key, found), was in zip(hits, earlier, strict=True):
        prefix, name, module = key
        shape = before[module, name].shape if (module, name) in before else None
        if not masks.fits_buffer(name, buffers[key], found, masks.Earlier(was, shape)):
            wounds[Damage("buffer", prefix + name, found.nan)] = buffers[key]
    return wounds


def in_result(result: Any) -> Wounds:
    """Everything non-finite is damage, but for masked logits: -Inf among other values."""
    items = [(dotted(path), leaf) for path, leaf in tree.items(result)]
    wounds: Wounds = {}
    for name, tensor, found in _hits((name, leaf) for name, leaf in items if isinstance(leaf, Tensor)):
        if not masks.fits_result(tensor, found):
            wounds[Damage("result", name, found.nan)] = tensor
    for name, leaf in items:
        if exact.is_non_finite_number(leaf) and not masks.fits_numpy_result(leaf):
            wounds[Damage("result", name, bool(np.isnan(leaf).any()))] = None
    return wounds


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def unreduced_gradients(modules: list[torch.nn.Module]) -> list[Tensor]:
    held = [gradient for record in _torch.fsdp_parameters(modules) for gradient in _torch.unreduced_gradients(record)]
    return [gradient for gradient in held if gradient is not None]


def _hits(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, NonFiniteKinds]]:
    items = list(named)
    for (name, tensor), found in zip(items, exact.find([tensor for _, tensor in items]), strict=True):
        if found:
            yield name, tensor, found


def _state_tensors(subject: Subject) -> list[Tensor]:
    leaves = tree.leaves([list(optimizer.state.values()) for optimizer in subject.optimizers])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]
