"""The optimizers' hook, which reads the gradients and lets an update run or stops it."""

import contextlib
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.reading import squares_of
from sapwood._loop.index import GradientMark, gradients_of
from sapwood._ranks import Group
from sapwood.guard.step import damage
from sapwood.guard.step.closures import when_gradients_exist
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.measures import Measurer
from sapwood.guard.step.plan import LARGE, Plan, cannot_fail
from sapwood.guard.step.record import Measure, Update
from sapwood.guard.step.snapshots import WeightSnapshot


class Stop(BaseException):
    """Ends a step before its update. It is no Exception, so that the step's own handlers let it through."""


class UpdateGate:
    """Watches the updates that one thread makes during one call. Ranks of a `group` agree at each.

    Bad gradients are dropped, so that the update runs on none, unless `on_stop` raises. Under `watched`, a dispatch
    mode is on that must not see the reading.

    Finite gradients are dropped too, and the step goes on, if `screen` says so of their numbers.
    """

    reached = 0
    """How often an optimizer has been about to update."""
    stopped = overflowed = False
    rescue: WeightSnapshot | None = None
    """The weights before an update by hand that had bad gradients."""
    screen: Callable[[Measure], bool] | None = None
    left_out = False
    """Whether `screen` has had an update left out."""

    def __init__(
        self, measurer: Measurer, plan: Plan, group: Group | None, on_stop: Callable[[], None] | None, watched: bool
    ) -> None:
        self.measurer, self.training, self.plan, self.group = measurer, measurer.training, plan, group
        self.damaged: DamagedTensors = {}
        self.updates: list[Update] = []
        self.read: dict[Optimizer, GradientMark] = {}
        self._on_stop, self._watched, self._thread = on_stop, watched, threading.get_ident()

    def install(self) -> None:
        """The hook comes last, since only the last may take itself out while torch goes through them."""
        for optimizer in self.training.optimizers:
            hooks = _torch.step_pre_hooks(optimizer)
            hooks.pop(self, None)
            hooks[self] = self._hook
            if self.plan.probed.get(optimizer, True) is not None and not self._watched:
                self.measurer.probe(optimizer, self.plan, self.group)

    def remove(self) -> None:
        for optimizer in self.training.optimizers:
            _torch.step_pre_hooks(optimizer).pop(self, None)
        self.measurer.leave()
        self._on_stop = None

    def may_update_on_the_devices_thread(self) -> bool:
        """Whether a parameter on an accelerator has a hook of the user's, as for an optimizer inside backward."""
        index, ours = self.plan.index, len(self.measurer.probes)
        return index.is_on_accelerator and sum(map(_torch.count_gradient_hooks, index.parameters)) > ours

    def after_backward(self) -> None:
        """Read the gradients of a step that updates by hand. Bad ones become zeros, since it would fail on None."""
        parameters = self.plan.index.parameters
        with _torch.unwatched():
            self.plan.runs_backward = True
            gradients = gradients_of(parameters)
            norm = math.sqrt(sum(squares := squares_of(gradients)))
            found = {} if math.isfinite(norm) else damage.in_gradients(self.training, gradients)
            trained = [parameter for parameter in parameters if parameter.grad is not None]
            self.measurer.measures[:] = [Measure(0, None, norm, None, trained, squares)]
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
        measurer, plan, is_certain = self.measurer, self.plan, cannot_fail(optimizer, parameters)
        read = measurer.quickly(optimizer, parameters, gradients, plan) if is_certain and not self.group else None
        read = read or measurer.before_update(optimizer, parameters, gradients, plan, self.group, is_certain)
        if read is None:
            self.overflowed = True
            return None
        self.reached += 1
        measure, norm, damaged = read
        if damaged is not None:
            if not measurer.measures and len(self.training.optimizers) > 1:  # so that the history knows whose it is
                measurer.measures.append(Measure(self.training.optimizers.index(optimizer)))
            return self._stop(damaged)
        measurer.losses = []
        if measure is None:
            return None
        if not (measurer.measures and type(optimizer) is torch.optim.LBFGS):  # which searches along a line
            measurer.measures.append(measure)
            if self.screen is not None and self.screen(measure):
                self.left_out = True
                plan.index.drop_gradients()
                return None
        settings = optimizer.param_groups[0] if is_certain else _oddest_group(optimizer)
        is_certain &= norm < LARGE
        self.updates.append(Update(optimizer, parameters, measure.squares, norm, is_certain, settings.copy()))
        return None

    def _stop(self, found: DamagedTensors) -> None:
        self.damaged, self.stopped = found | self.damaged, True
        if self._on_stop is not None:
            self._on_stop()
        self.plan.index.drop_gradients()


def _oddest_group(optimizer: Optimizer) -> dict[str, Any]:
    """The group that has a NaN or Inf among its settings, or else the first."""
    odd = (group for group in optimizer.param_groups if any(map(exact.is_non_finite_number, group.values())))
    return next(odd, optimizer.param_groups[0])
