"""The optimizers' hook, which reads the gradients and lets an update run or stops it."""

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.reading import Numbers, Reading, squares_of
from sapwood._ranks import Group, on_any
from sapwood.guard.step import damage
from sapwood.guard.step.clipping import ClipProbe, before_clipping, to_probe
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.discovery import scalars_on_stack
from sapwood.guard.step.index import gradients_of, parameters_of
from sapwood.guard.step.plan import LARGE, Plan, cannot_fail
from sapwood.guard.step.snapshots import WeightSnapshot
from sapwood.guard.step.training import Training


class Stop(BaseException):
    """Ends a step before its update. It is no Exception, so that the step's own handlers let it through."""


class Update(NamedTuple):
    """An update that went ahead, with what was read before it."""

    optimizer: Optimizer
    parameters: list[Tensor]
    """Those that had gradients."""
    squares: Sequence[float]
    """The sum of the squares of each of these gradients, on this rank and still under any loss scale."""
    norm: float
    """The norm of all the gradients, unscaled."""
    is_certain: bool
    """Whether it cannot have made a NaN or Inf."""
    settings: dict[str, Any]
    """Those of the optimizer's first group, or of one that has a NaN or Inf among them."""


class Measure(NamedTuple):
    """The numbers of one update, or of a call that made none. Ranks agree on `loss` and `norm`."""

    optimizer: int
    loss: float | None = None
    norm: float | None = None
    """Unscaled, and from before any clipping where that can be had."""
    lr: float | None = None
    parameters: Sequence[Tensor] = ()
    squares: Sequence[float] = ()


class GradientMark:
    """Tells whether a parameter's gradient is still the one that it had."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameter, self._gradient, self._version = parameter, weakref.ref(gradient), _torch.version(gradient)

    def is_current(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and self._gradient() is gradient and self._version == _torch.version(gradient)


def when_gradients_exist(
    inspect: Callable[[], None], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """For an optimizer's pre-hook: call `inspect` now, or after each run of the closure that the step was given."""
    closure = closure_in(args, kwargs)
    if closure is None:
        inspect()
        return None

    def inspected() -> Any:
        loss = closure()
        inspect()
        return loss

    return with_closure(inspected, args, kwargs)


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    return closure if callable(closure) else None


def with_closure(
    closure: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return (args, kwargs | {"closure": closure}) if "closure" in kwargs else ((args[0], closure, *args[2:]), kwargs)


class UpdateGate:
    """Watches the updates that one thread makes during one call. Ranks of a `group` agree at each.

    Bad gradients are dropped, so that the update runs on none, unless `on_stop` raises. The frames of the step are
    those below `top`. Under `watched`, a dispatch mode is on that must not see the reading.

    Finite gradients are dropped too, and the step goes on, if `screen` says so of their numbers.
    """

    reached = 0
    """How often an optimizer has been about to update."""
    stopped = overflowed = False
    loss: float | None = None
    scale: float | None = None
    scalars: Sequence[tuple[Tensor, int, float]] = ()
    """The step's single numbers at the latest update, that of `scalars_at`, each with its version and value."""
    scalars_at: Optimizer | None = None
    all_finite = False
    """Whether the latest update's reading held the buffers and those numbers too, and all were finite."""
    is_settled = False
    """Whether every rank found that so, and none has more to tell the others at the end of the call."""
    rescue: WeightSnapshot | None = None
    """The weights before an update by hand that had bad gradients."""
    screen: Callable[[Measure], bool] | None = None
    needs_loss = False
    """Whether `screen` needs the loss, which has to be looked for among the step's variables."""
    left_out = False
    """Whether `screen` has had an update left out."""
    norm: Tensor | None = None
    """The norm before clipping, where the client can tell."""

    def __init__(
        self,
        training: Training,
        plan: Plan,
        group: Group | None,
        on_stop: Callable[[], None] | None,
        top: FrameType | None,
        watched: bool,
    ) -> None:
        self.training, self.plan, self.group = training, plan, group
        self.damaged: DamagedTensors = {}
        self.updates: list[Update] = []
        self.measures: list[Measure] = []
        self.losses: list[Tensor] = []
        """What backward passes began from, where the client can tell."""
        self.read: dict[Optimizer, GradientMark] = {}
        self._probes: dict[Optimizer, ClipProbe] = {}
        self._on_stop, self._top, self._watched = on_stop, top, watched
        self._thread = threading.get_ident()

    def install(self) -> None:
        """The hook comes last, since only the last may take itself out while torch goes through them."""
        for optimizer in self.training.optimizers:
            hooks = _torch.step_pre_hooks(optimizer)
            hooks.pop(self, None)
            hooks[self] = self._hook
            if self.plan.probed.get(optimizer, True) is not None:
                self._probe(optimizer)

    def remove(self) -> None:
        for optimizer in self.training.optimizers:
            _torch.step_pre_hooks(optimizer).pop(self, None)
        while self._probes:
            self._probes.popitem()[1].remove()
        self._top = self._on_stop = None

    def may_update_on_the_devices_thread(self) -> bool:
        """Whether a parameter on an accelerator has a hook of the user's, as for an optimizer inside backward."""
        index = self.plan.index
        return index.is_on_accelerator and sum(map(_torch.count_gradient_hooks, index.parameters)) > len(self._probes)

    def after_backward(self) -> None:
        """Read the gradients of a step that updates by hand. Bad ones become zeros, since it would fail on None."""
        parameters = self.plan.index.parameters
        with _torch.unwatched():
            self.plan.runs_backward = True
            gradients = gradients_of(parameters)
            norm = math.sqrt(sum(squares := squares_of(gradients)))
            found = {} if math.isfinite(norm) else damage.in_gradients(self.training, gradients)
            trained = [parameter for parameter in parameters if parameter.grad is not None]
            self.measures[:] = [Measure(0, None, norm, None, trained, squares)]
            if found and not self.stopped:
                self.damaged, self.stopped = found, True
                self.rescue = WeightSnapshot(parameters, ())
            if self.stopped:
                for parameter in (parameter for parameter in parameters if parameter.grad is not None):
                    parameter.grad = torch.zeros_like(parameter)

    @_torch.uncompiled
    def _hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _torch.leave_graph()
        # An optimizer may step inside the backward pass, which an accelerator runs on a thread of its own.
        if threading.get_ident() != self._thread and not (self.plan.index.is_on_accelerator and _torch.running_node()):
            return None
        if len(args) == 1 and not (kwargs or self._watched):
            return self._judge(optimizer)
        return when_gradients_exist(lambda: self._before_update(optimizer), args, kwargs)

    @_torch.uncompiled
    def _before_update(self, optimizer: Optimizer) -> None:
        _torch.leave_graph()
        with _torch.unwatched() if self._watched else contextlib.nullcontext():
            self._judge(optimizer)

    def _judge(self, optimizer: Optimizer) -> None:
        if self.stopped:  # the step caught `Stop`, or it was not raised
            return self._stop({})
        if self.left_out:
            self.plan.index.drop_gradients()
            return None
        parameters, gradients = [], []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    parameters.append(parameter)
                    gradients.append(gradient)
        if parameters:
            self.read[optimizer] = GradientMark(parameters[-1], gradients[-1])
        is_certain = cannot_fail(optimizer, parameters)
        read = self._read_gradients(optimizer, parameters, gradients) if is_certain else None
        if (read := read or self._read_all(optimizer, parameters, gradients, is_certain)) is None:
            return None
        self.losses, (measure, norm) = [], read
        if not (self.measures and type(optimizer) is torch.optim.LBFGS):  # which searches along a line
            self.measures.append(measure)
            if self.screen is not None and self.screen(measure):
                self.left_out = True
                self.plan.index.drop_gradients()
                return None
        settings = optimizer.param_groups[0] if is_certain else _oddest_group(optimizer)
        is_certain &= norm < LARGE
        self.updates.append(Update(optimizer, parameters, measure.squares, norm, is_certain, settings.copy()))
        return None

    def _read_gradients(
        self, optimizer: Optimizer, parameters: list[Tensor], gradients: list[Tensor]
    ) -> tuple[Measure, float] | None:
        """What `_read_all` gives, if that has only finite gradients and losses to read, and no wait to save."""
        plan, training = self.plan, self.training
        if self.group or training.scaler or self._probes or self.needs_loss or self.norm is not None:
            return None
        if plan.is_learning or plan.is_thorough or plan.index.is_on_accelerator or not parameters:
            return None
        loss = sum([_torch.local(each).item() for each in self.losses]) if self.losses else None
        norm = math.sqrt(sum(squares := squares_of(gradients)))
        if not math.isfinite(norm + (loss or 0)):
            return None
        self.reached += 1
        self.loss = self.loss if loss is None else loss
        position, rate = training.optimizers.index(optimizer), float(optimizer.param_groups[0]["lr"])
        return Measure(position, loss, norm, rate, parameters, squares), norm

    def _read_all(
        self, optimizer: Optimizer, parameters: list[Tensor], gradients: list[Tensor], is_certain: bool
    ) -> tuple[Measure, float] | None:
        """The measure of an update, and the norm of the gradients that it gets. None if it will change nothing."""
        plan, group, index = self.plan, self.group, self.plan.index
        reading = Reading()
        reading.add("gradients", gradients)
        if self.losses or group:
            reading.add_values("loss", self.losses)
        if scaler := self.training.scaler:  # it tells a fused optimizer of an overflow, and of the scale to take out
            told = [getattr(optimizer, name, None) for name in ("found_inf", "grad_scale")]
            reading.add_values("scaler", [_torch.scale_in(vars(scaler)), *(0.0 if t is None else t for t in told)])
        # A second reading at the end of the call would be a second wait, or a second collective.
        reads_ahead = group is not None or index.is_on_accelerator
        scalars = scalars_on_stack(sys._getframe(), self._top) if reads_ahead or self.needs_loss else []
        self._add_measures(reading, optimizer, scalars)
        if reads_ahead:
            has_more = not is_certain or plan.is_learning or plan.is_thorough or plan.writes_after_update
            reading.add("buffers", plan.buffers())
            reading.add_values("more", [has_more or plan.reads_result or len(self.training.optimizers) > 1])
        own, total = numbers = reading.fetch(group)

        self.scalars_at = optimizer
        self.scalars = [(t, _torch.version(t), value) for t, value in zip(scalars, own.get("scalars", ()), strict=True)]
        self.all_finite, self.is_settled = reads_ahead and numbers.are_finite, False
        if self.losses:
            self.loss = total["loss"] / (group.size if group else 1)
        self.scale, found_inf, grad_scale = own["scaler"] if scaler else (None, 0, 0)
        if found_inf:
            self.overflowed = True
            return None
        self.reached += 1
        if not math.isfinite(total["gradients"] + total.get("loss", 0)):
            found = damage.in_gradients(self.training, gradients) | damage.in_losses(self.losses)
            if on_any(group, bool(found))[0]:
                self._stop(found)
                return None
        copies = group.size if group and not index.sharded else 1
        norm = math.sqrt(total["gradients"] / copies) / (grad_scale or 1)
        self.is_settled = self.all_finite and not total["more"] and norm < LARGE
        if not parameters:
            self.losses = []
            return None
        return self._measure(optimizer, parameters, numbers, norm), norm

    def _probe(self, optimizer: Optimizer) -> None:
        plan, index = self.plan, self.plan.index
        if optimizer not in plan.probed:
            plan.probed[optimizer] = to_probe(parameters_of(optimizer))
        parameter = plan.probed[optimizer]
        is_whole = self.group is None or (index.replicated and not index.sharded)
        is_wanted = is_whole and not self._watched and optimizer not in self._probes
        if is_wanted and parameter is not None and parameter.requires_grad:
            self._probes[optimizer] = ClipProbe(parameter, bool(index.replicated))

    def _add_measures(self, reading: Reading, optimizer: Optimizer, scalars: list[Tensor]) -> None:
        """Add what the history needs besides the gradients. With ranks, each adds the same names."""
        probed = self._probes[optimizer].take() if optimizer in self._probes else []
        if probed or self.group:
            reading.add("unclipped", probed[:1])
            reading.add("clipped", probed[1:])
        if self.norm is not None or self.group:
            reading.add_values("norm", [] if self.norm is None else [self.norm])
            self.norm = None
        if scalars or self.group:
            at = self.plan.loss_at
            loss = [scalars[at[2]]] if at is not None and at[:2] == (optimizer, len(scalars)) else []
            reading.add_values("scalars", scalars)
            reading.add_values("returned", loss)
            reading.add_values("ranks with a loss", [len(loss)])
        if isinstance(rate := optimizer.param_groups[0].get("lr"), Tensor):
            reading.add_values("lr", [rate])

    def _measure(self, optimizer: Optimizer, parameters: list[Tensor], numbers: Numbers, norm: float) -> Measure:
        (own, total), plan, ranks = numbers, self.plan, self.group.size if self.group else 1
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

    def _stop(self, found: DamagedTensors) -> None:
        self.damaged, self.stopped = found | self.damaged, True
        if self._on_stop is not None:
            self._on_stop()
        self.plan.index.drop_gradients()


def _oddest_group(optimizer: Optimizer) -> dict[str, Any]:
    """The group that has a NaN or Inf among its settings, or else the first."""
    odd = (group for group in optimizer.param_groups if any(map(exact.is_non_finite_number, group.values())))
    return next(odd, optimizer.param_groups[0])
