"""What counts as a fault: a NaN or Inf in the result, a gradient, a parameter, a buffer or the optimizer's state."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import tree
from sapwood._finite import exact, masks, reading
from sapwood._finite.exact import NonFiniteKinds
from sapwood._loop.training import Training
from sapwood._state.mismatch import is_torchs_own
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


@dataclass
class OnPurpose:
    """The names of a training's tensors whose NaN or Inf is no damage.

    A strict guard allows only masks, and buffers that wait to be filled. A watch also allows whatever the script has
    stored: a bound of Inf, a best-so-far, the 0/0 of a metric.
    """

    is_strict: bool = True
    masks: set[str] = field(default_factory=set)
    """The parameters that held -Inf at first."""
    unfilled: set[str] = field(default_factory=set)
    """The buffers that held NaN at first."""
    stored: set[str] = field(default_factory=set)
    """What may hold anything."""
    at_first: set[str] = field(default_factory=set)
    """The trained parameters that were not finite at first. They count as stored once a step has worked with them."""

    @classmethod
    def at_first_sight(cls, training: Training, *, is_strict: bool) -> "OnPurpose":
        found = cls(is_strict)
        for name, parameter, kinds in _hits(training.named_parameters()):
            if kinds.could_be_mask:
                found.masks.add(name)
            if not is_strict:
                (found.at_first if parameter.requires_grad else found.stored).add(name)
        found.unfilled = {name for name, _, kinds in _hits(training.named_buffers()) if kinds.nan}
        if not is_strict:
            found.stored.update(damage.name for damage in in_optimizer_state(training, found))
        return found

    def excuse(self, found: DamagedTensors) -> None:
        """Take out of `found` the parameters that the script has set so, in a step whose gradients were finite."""
        if self.is_strict:
            return
        for damage, tensor in list(found.items()):
            if damage.kind == "parameter" and tensor is not None:
                is_bound = not tensor.requires_grad and not damage.nan
                if is_bound or damage.name in self.at_first:
                    self.stored.add(damage.name)
                    del found[damage]

    def optimizers(self, training: Training) -> list[Optimizer]:
        """List those whose state counts. What another package's optimizer keeps there, a watch cannot know."""
        return [optimizer for optimizer in training.optimizers if self.is_strict or is_torchs_own(optimizer)]


def in_gradients(training: Training, gradients: list[Tensor]) -> DamagedTensors:
    if not reading.may_hold_non_finite(gradients):
        return {}
    names = {id(parameter.grad): name for name, parameter in training.named_parameters()}
    named = [(names.get(id(gradient), ""), gradient) for gradient in gradients]
    return {Damage("gradient", name, found.nan): tensor for name, tensor, found in _hits(named)}


def in_parameters(training: Training, on_purpose: OnPurpose) -> DamagedTensors:
    damaged: DamagedTensors = {}
    for name, tensor, found in _hits(training.named_parameters()):
        if name not in on_purpose.stored and not masks.fits_parameter(found, name in on_purpose.masks):
            damaged[Damage("parameter", name, found.nan)] = tensor
    return damaged


def in_optimizer_state(training: Training, on_purpose: OnPurpose) -> DamagedTensors:
    tensors = state_tensors(on_purpose.optimizers(training))
    if not reading.may_hold_non_finite(tensors):
        return {}
    wanted = set(map(id, tensors))
    named = [(name, tensor) for name, tensor in training.named_optimizer_state() if id(tensor) in wanted]
    hits = [hit for hit in _hits(named) if hit[0] not in on_purpose.stored]
    return {Damage("optimizer state", name, found.nan): tensor for name, tensor, found in hits}


def in_buffers(training: Training, start: StartState, on_purpose: OnPurpose) -> DamagedTensors:
    """Find the buffers that the step has spoilt.

    An Inf is damage unless it is a mask or was there before the step. For a strict guard, a NaN is damage unless it
    was there before the run too.
    """
    before = start.buffers()
    named, keys = [], {}
    for prefix, module in training.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            is_constant = start.budget is not None and start.budget.is_constant(buffer)
            if not is_constant and prefix + name not in on_purpose.stored:
                named.append((prefix + name, buffer))
                keys[prefix + name] = id(module), name
    hits = list(_hits(named))
    earlier = exact.find([before.get(keys[name], torch.empty(0)) for name, _, _ in hits])

    damaged: DamagedTensors = {}
    for (name, buffer, found), was in zip(hits, earlier, strict=True):
        if not on_purpose.is_strict and was == found:
            continue
        if on_purpose.is_strict and was.nan and name not in on_purpose.unfilled:
            was = NonFiniteKinds()
        shape = before[keys[name]].shape if keys[name] in before else None
        if not masks.fits_buffer(name, buffer, found, masks.Earlier(was, shape)):
            damaged[Damage("buffer", name, found.nan)] = buffer
    return damaged


def in_losses(losses: Iterable[Tensor]) -> DamagedTensors:
    """Find the bad ones among what backward passes began from."""
    return {Damage("loss", "", found.nan): tensor for _, tensor, found in _hits(("", loss) for loss in losses)}


def in_result(items: list[tuple[str, Any]]) -> DamagedTensors:
    """Find all that is not finite in a step's result, but for masked logits: -Inf among other values."""
    damaged: DamagedTensors = {}
    for name, tensor, found in _hits((name, leaf) for name, leaf in items if isinstance(leaf, Tensor)):
        if not masks.fits_result(tensor, found):
            damaged[Damage("result", name, found.nan)] = tensor
    for name, leaf in items:
        if exact.is_non_finite_number(leaf) and not masks.fits_numpy_result(leaf):
            damaged[Damage("result", name, bool(np.isnan(leaf).any()))] = None
    return damaged


def state_tensors(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    leaves = tree.leaves([list(optimizer.state.values()) for optimizer in optimizers])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _hits(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, NonFiniteKinds]]:
    items = list(named)
    for (name, tensor), found in zip(items, exact.find([tensor for _, tensor in items]), strict=True):
        if found:
            yield name, tensor, found
