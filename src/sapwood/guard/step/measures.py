"""The numbers of one call: its loss, and for each update the gradients' norms, the learning rate and the scale."""

import math
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.reading import Numbers, Reading, squares_of
from sapwood._loop.index import parameters_of
from sapwood._loop.training import Training
from sapwood._ranks import Group, on_any
from sapwood.guard.step import damage
from sapwood.guard.step.clipping import ClipProbe, before_clipping, to_probe
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.discovery import scalars_on_stack
from sapwood.guard.step.plan import LARGE, Plan
from sapwood.guard.step.record import Measure
from sapwood.guard.step.results import Items, loss_among


class Measured(NamedTuple):
    """What was read before an update. `norm` is that of the gradients which it gets, and so after any clipping."""

    measure: Measure | None
    norm: float = 0.0
    damaged: DamagedTensors | None = None
    """This rank's, if any rank has a bad gradient or loss."""


class Measurer:
    """Takes the numbers of one call, with one transfer before each update. The step's frames are those below `top`."""

    loss: float | None = None
    scale: float | None = None
    unclipped: Tensor | None = None
    """The norm before clipping, where the client can tell."""
    needs_loss = False
    """Whether the loss is wanted before the update, and so has to be looked for among the step's variables."""
    all_finite = False
    """Whether the latest update's reading held the buffers and the step's single numbers too, and all were finite."""
    is_settled = False
    """Whether every rank found that so, and none has more to tell the others at the end of the call."""
    scalars: Sequence[tuple[Tensor, int, float]] = ()
    """The step's single numbers at the latest update, that of `_scalars_at`, each with its version and value."""
    _scalars_at: Optimizer

    def __init__(self, training: Training, top: FrameType | None) -> None:
        self.training, self._top = training, top
        self.measures: list[Measure] = []
        self.losses: list[Tensor] = []
        """What backward passes began from, where the client can tell."""
        self.probes: dict[Optimizer, ClipProbe] = {}

    def probe(self, optimizer: Optimizer, plan: Plan, group: Group | None) -> None:
        """Look out for the clipping of this optimizer's gradients."""
        if optimizer not in plan.probed:
            plan.probed[optimizer] = to_probe(parameters_of(optimizer))
        parameter, index = plan.probed[optimizer], plan.index
        is_whole = group is None or (index.replicated and not index.sharded)
        if is_whole and optimizer not in self.probes and parameter is not None and parameter.requires_grad:
            self.probes[optimizer] = ClipProbe(parameter, bool(index.replicated))

    def leave(self) -> None:
        while self.probes:
            self.probes.popitem()[1].remove()
        self._top = None

    def quickly(
        self, optimizer: Optimizer, parameters: list[Tensor], gradients: list[Tensor], plan: Plan
    ) -> Measured | None:
        """What `before_update` gives, if that has only finite gradients and losses to read, and no wait to save."""
        if self.training.scaler or self.probes or self.needs_loss or self.unclipped is not None:
            return None
        if plan.is_learning or plan.is_thorough or plan.index.is_on_accelerator or not parameters:
            return None
        loss = sum(_torch.local(each).item() for each in self.losses) if self.losses else None
        norm = math.sqrt(sum(squares := squares_of(gradients)))
        if not math.isfinite(norm + (loss or 0)):
            return None
        self.loss = self.loss if loss is None else loss
        position, rate = self.training.optimizers.index(optimizer), float(optimizer.param_groups[0]["lr"])
        return Measured(Measure(position, loss, norm, rate, parameters, squares), norm)

    def before_update(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        gradients: list[Tensor],
        plan: Plan,
        group: Group | None,
        is_certain: bool,
    ) -> Measured | None:
        """None if a scaler has found an overflow, so that the optimizer will change nothing."""
        reading = Reading()
        reading.add("gradients", gradients)
        if self.losses or group:
            reading.add_values("loss", self.losses)
        if scaler := self.training.scaler:  # it tells a fused optimizer of an overflow, and of the scale to take out
            told = [getattr(optimizer, name, None) for name in ("found_inf", "grad_scale")]
            reading.add_values("scaler", [_torch.scale_in(vars(scaler)), *(0.0 if t is None else t for t in told)])
        # A second reading at the end of the call would be a second wait, or a second collective.
        reads_ahead = group is not None or plan.index.is_on_accelerator
        scalars = scalars_on_stack(sys._getframe(), self._top) if reads_ahead or self.needs_loss else []
        self._add_history(reading, optimizer, scalars, plan, group)
        if reads_ahead:
            has_more = not is_certain or plan.is_learning or plan.is_thorough or plan.writes_after_update
            reading.add("buffers", plan.buffers())
            reading.add_values("more", [has_more or plan.reads_result or len(self.training.optimizers) > 1])
        own, total = numbers = reading.fetch(group)

        ranks = group.size if group else 1
        self._scalars_at = optimizer
        self.scalars = [(t, _torch.version(t), value) for t, value in zip(scalars, own.get("scalars", ()), strict=True)]
        self.all_finite, self.is_settled = reads_ahead and numbers.are_finite, False
        if self.losses:
            self.loss = total["loss"] / ranks
        self.scale, found_inf, grad_scale = own["scaler"] if scaler else (None, 0, 0)
        if found_inf:
            return None
        if not math.isfinite(total["gradients"] + total.get("loss", 0)):
            found = damage.in_gradients(self.training, gradients) | damage.in_losses(self.losses)
            if on_any(group, bool(found))[0]:
                return Measured(None, damaged=found)
        norm = math.sqrt(total["gradients"] / (1 if plan.index.sharded else ranks)) / (grad_scale or 1)
        self.is_settled = self.all_finite and not total["more"] and norm < LARGE
        return Measured(self._measure(optimizer, parameters, numbers, norm, plan, ranks) if parameters else None, norm)

    def add_result(self, reading: Reading, items: Items) -> bool:
        """Add whether a number is bad, the loss, and the other tensors. True if a tensor had not been read yet."""
        loss_name, _ = loss_among(items) or (None, None)
        returned: list[Any] = [0.0]
        unknown, has_unknown = [], False
        for name, leaf in items:
            value = self._value_of(leaf)
            if isinstance(value, Tensor):
                has_unknown = True
                unknown += [value] * (name != loss_name)
            elif exact.is_non_finite_number(value):
                returned[0] = math.nan
            returned += [value] * (name == loss_name)
        reading.add("result", unknown)
        reading.add_values("returned", returned)
        return has_unknown

    def note_result(self, numbers: Numbers, plan: Plan, group: Group | None, is_alone: bool) -> None:
        """Take in the reading at the call's end, which the ranks of `group` made together."""
        (own, total), ranks = numbers, group.size if group else 1
        returned = own["returned"][1] if len(own["returned"]) > 1 else None
        if self.scalars:
            at = next((at for at, (_, _, value) in enumerate(self.scalars) if value == returned), None)
            plan.loss_at = None if at is None else (self._scalars_at, len(self.scalars), at)
        if not self.measures and total["trained"]:
            self.measures.append(Measure(0 if len(self.training.optimizers) < 2 else -1))
        agreed = returned if is_alone else None
        if self.losses:
            agreed = self.loss = total["loss"] / ranks
        elif group is not None and total["returned"]:
            agreed = total["returned"] / ranks
        self.note_loss(returned, agreed)

    def note_loss(self, own: float | None, agreed: float | None) -> None:
        """Give the loss to the call's last measure, unless that has one, or only this rank knows it."""
        last = self.measures[-1] if self.measures else None
        if last is not None and last.loss is not None:
            self.loss = self.loss if self.losses else last.loss
            return
        if self.loss is None:
            self.loss = own if agreed is None else agreed
        if last is not None and agreed is not None:
            self.measures[-1] = Measure(last.optimizer, agreed, *last[2:])

    def _add_history(
        self, reading: Reading, optimizer: Optimizer, scalars: list[Tensor], plan: Plan, group: Group | None
    ) -> None:
        """Add what the history needs besides the gradients. With ranks, each adds the same names."""
        probed = self.probes[optimizer].take() if optimizer in self.probes else []
        if probed or group:
            reading.add("unclipped", probed[:1])
            reading.add("clipped", probed[1:])
        if self.unclipped is not None or group:
            reading.add_values("norm", [] if self.unclipped is None else [self.unclipped])
            self.unclipped = None
        if scalars or group:
            at = plan.loss_at
            loss = [scalars[at[2]]] if at is not None and at[:2] == (optimizer, len(scalars)) else []
            reading.add_values("scalars", scalars)
            reading.add_values("returned", loss)
            reading.add_values("ranks with a loss", [len(loss)])
        if isinstance(rate := optimizer.param_groups[0].get("lr"), Tensor):
            reading.add_values("lr", [rate])

    def _measure(
        self, optimizer: Optimizer, parameters: list[Tensor], numbers: Numbers, norm: float, plan: Plan, ranks: int
    ) -> Measure:
        own, total = numbers
        loss = self.loss if self.losses else None
        if loss is None and total.get("ranks with a loss") == ranks:
            loss = total["returned"] / ranks
        unclipped = None
        if total.get("norm"):
            unclipped = total["norm"] / ranks
        elif total.get("clipped"):
            unscaled = 1 if getattr(optimizer, "grad_scale", None) is not None else self.scale or 1
            shrunk = math.sqrt(total["unclipped"] / total["clipped"]) / unscaled
            unclipped = before_clipping(norm, shrunk, parameters[0].dtype)
        if plan.is_learning or plan.is_thorough:  # the next step is probed, in case it clips
            plan.probed[optimizer] = to_probe(parameters, own["gradients"])
        elif unclipped is None or total.get("norm"):
            plan.probed[optimizer] = None
        rate = own["lr"][0] if "lr" in own else optimizer.param_groups[0].get("lr")
        position = self.training.optimizers.index(optimizer)
        return Measure(position, loss, unclipped or norm, rate and float(rate), parameters, own["gradients"])

    def _value_of(self, leaf: Any) -> Any:
        """A leaf of the result, or its number if that was read before the update."""
        if self.scalars and type(leaf) is Tensor and leaf.numel() == 1 and leaf.layout is torch.strided:
            for scalar, version, value in self.scalars:
                if scalar.data_ptr() == leaf.data_ptr() and version == _torch.version(leaf):
                    return value
        return leaf
