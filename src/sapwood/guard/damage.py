"""What counts as a fault: a NaN or Inf in the result, a gradient, a parameter, a buffer or the optimizer's state."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from sapwood import _torch, tree
from sapwood._finite import exact, reading
from sapwood._finite.exact import NonFiniteKinds
from sapwood._tensors import computable, dense_values
from sapwood.guard.moment import Moment
from sapwood.guard.subject import Subject
from sapwood.tree.paths import dotted

Kind = Literal["gradient", "result", "buffer", "parameter", "optimizer state"]

_STATISTICS = ("running_mean", "running_var")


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
        if not (found.could_be_mask and name in subject.masked_parameters)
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
        is_new = (found.posinf and not was.posinf) or (found.neginf and not was.neginf)
        if is_new and found.could_be_mask:
            is_new = not _is_new_mask(buffers[key], before.get((module, name)))
        if found.nan or is_new or name in _STATISTICS:
            wounds[Damage("buffer", prefix + name, found.nan)] = buffers[key]
    return wounds


def in_result(result: Any) -> Wounds:
    """Everything non-finite is damage, but for masked logits: -Inf among other values."""
    items = [(dotted(path), leaf) for path, leaf in tree.items(result)]
    wounds: Wounds = {}
    for name, tensor, found in _hits((name, leaf) for name, leaf in items if isinstance(leaf, Tensor)):
        if not (found.could_be_mask and _has_others(tensor)):
            wounds[Damage("result", name, found.nan)] = tensor
    for name, leaf in items:
        if exact.is_non_finite_number(leaf) and not np.sum(~np.isfinite(leaf)) == np.sum(leaf == -np.inf) < np.size(
            leaf
        ):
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


def _has_others(tensor: Tensor) -> bool:
    values = dense_values(tensor.detach())
    return values is not None and not values.is_complex() and bool(computable(values).amax() > -math.inf)


def _is_new_mask(buffer: Tensor, before: Tensor | None) -> bool:
    """Whether a buffer's first -Inf is a mask that the step built: the buffer is new or a matrix, or else zeros."""
    values = dense_values(buffer.detach())
    if values is None or values.numel() == 1 or values.is_complex():
        return False
    shaped = values.dim() > 1 or not computable(values).nan_to_num(neginf=0).any()
    return before is None or before.shape != buffer.shape or (shaped and _has_others(buffer))
