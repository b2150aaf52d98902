"""One run of a step, live or replayed, with its gradients read before each update and its outcome after."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sapwood import _ranks, _torch, tree
from sapwood._finite import exact, reading
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard import damage
from sapwood.guard.census import Census
from sapwood.guard.damage import Damage, Wounds
from sapwood.guard.moment import Moment
from sapwood.guard.subject import Subject, parameters_of

_LARGE = 1e12
"""Below this, no gradient or weight overflows the state of one of torch's optimizers, unless that is in float16."""


class Stop(BaseException):
    """Ends a step before its update. It is no Exception, so that the step's own handlers let it through."""


@dataclass(eq=False)
class Attempt:
    """A context around one run of a step. After `finish`, `wounds` holds this rank's damage.

    Where ranks share the step each verdict is agreed, so `failed`, `overflowed` and `damaged` are the same on all.
    """

    subject: Subject
    census: Census
    entry: Moment
    watched: bool = False
    thorough: bool = False
    """Read the optimizers' state, however small the gradients were."""
    unwind: bool = True
    """Raise `Stop` at bad gradients. Otherwise they are dropped, and the update runs on none."""
    stop_at: int | None = None
    """End the run before this update, counted from 1, whatever the gradients are."""
    undo: Callable[[], None] | None = None
    """Leave each update out, calling this to take back whatever it did all the same."""

    def __post_init__(self) -> None:
        self.wounds: Wounds = {}
        self.failed = self.damaged = self.stopped = self.overflowed = False
        self.accumulated = False
        """Whether the call left gradients that no update has used."""
        self.doubtful = False
        """Whether an overflow came with a bad result, which may be the gradients' norm or may be the loss."""
        self.updates = 0
        """How often an optimizer has been about to update."""
        self.updated: dict[Optimizer, list[Tensor]] = {}
        """The optimizers that went ahead, and the parameters that had gradients then."""
        self.shared = self.subject.is_shared
        self._handles: list[RemovableHandle] = []
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._read: dict[Optimizer, _Reading] = {}
        self._found = [_Reading(p) for p in self.census.unowned if p.grad is not None]

    def __enter__(self) -> Self:
        for optimizer in self.subject.optimizers:
            _torch.step_pre_hooks(optimizer)[self] = self._before_update
            if self.undo is not None:
                self._handles.append(optimizer.register_step_post_hook(self._after_update))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        for optimizer in self.subject.optimizers:
            _torch.step_pre_hooks(optimizer).pop(self, None)
        while self._handles:
            self._handles.pop().remove()
        return isinstance(error, Stop) and error.args[0] is self

    def stop(self, wounds: Wounds) -> None:
        """Keep bad gradients, this rank's or another's, from the optimizer."""
        self.wounds = wounds | self.wounds
        self.stopped = True
        if self.unwind:
            raise Stop(self)
        self.subject.drop_gradients()

    def agree(self, *flags: bool) -> list[bool]:
        """Each flag, raised if any rank raised it."""
        return list(map(bool, _ranks.total(list(map(float, flags))))) if self.shared else list(flags)

    def finish(self, result: Any, *, low_scale: bool = False) -> None:
        """Read what the step left behind. With a scaler, bad gradients are an overflow, unless at a `low_scale`."""
        scaler = None if low_scale else self.subject.scaler
        unread = [] if self.stopped else self._unread_gradients()
        self.accumulated = bool(unread and self.subject.optimizers and not self.updated)
        if unread and (wounds := self.read_gradients(unread)):
            self.wounds |= wounds
            self.overflowed = True
        if scaler is None:
            self.overflowed = False
        elif self.entry.scaler and len(self.updated) < len(self.subject.optimizers):
            self.overflowed |= scaler.get_scale() < self.entry.scaler["scale"]
        self._read_outcome(result)
        if not (self.wounds or self.stopped or self.overflowed or self.shared):
            return
        harmful = self.stopped or any(not (self.overflowed and _may_be_scaled(*wound)) for wound in self.wounds.items())
        doubtful = any(d.kind == "result" for d in self.wounds)
        if self.overflowed and not any(d.kind == "gradient" for d in self.wounds):
            self.wounds[Damage("gradient", "", nan=False)] = None
        damaged = any(d.in_weights for d in self.wounds)
        verdict = self.agree(harmful, self.overflowed, damaged, doubtful)
        self.failed, self.overflowed, self.damaged, self.doubtful = verdict

    def _read_outcome(self, result: Any) -> None:
        others, bad_number = self.census.buffers(), False
        for leaf in (result,) if type(result) is Tensor else tree.leaves(result):
            if isinstance(leaf, Tensor):
                others.append(leaf)
            else:
                bad_number |= exact.is_non_finite_number(leaf)
        # Masks are a hit at every step. Once one is known, the weights are read apart, and so only once.
        apart = self.subject.has_masks
        weights = self.census.reader.size(self.census.parameters, () if apart else others)
        if not math.isfinite(reading.size(others) if apart else weights) or bad_number:
            self.wounds |= damage.in_result(result) | damage.in_buffers(self.subject, self.entry)
            self.subject.has_masks |= not self.wounds
        if not math.isfinite(weights):
            self.wounds |= damage.in_parameters(self.subject)
        if self.updated and (self.thorough or not weights < _LARGE):
            self.wounds |= damage.in_optimizer_state(self.subject)

    def _unread_gradients(self) -> list[Tensor]:
        """The gradients that no update was shown. One that was there before, and is no optimizer's, is not ours."""
        parameters = self.census.unowned.copy()
        if self._found:
            untouched = {id(reading.parameter) for reading in self._found if reading.is_current()}
            parameters = [p for p in parameters if id(p) not in untouched]
        for optimizer in self.subject.optimizers:
            if not (optimizer in self._read and self._read[optimizer].is_current()):
                parameters += parameters_of(optimizer)
        unreduced = damage.unreduced_gradients(self.census.modules) if self.shared and not self.updated else []
        return damage.gradients_of(parameters) + unreduced if parameters else unreduced

    def read_gradients(self, gradients: list[Tensor]) -> Wounds:
        if not gradients or math.isfinite(reading.size(gradients)):
            return {}
        return damage.in_gradients(self.subject, gradients)

    @_torch.uncompiled
    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return self._inspect(optimizer)

        def inspected() -> Any:  # the gradients do not exist until the closure has run
            loss = closure()
            self._inspect(optimizer)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": inspected}
        return (args[0], inspected, *args[2:]), kwargs

    @_torch.uncompiled
    def _inspect(self, optimizer: Optimizer) -> None:
        if not self.watched:
            return self._judge(optimizer)
        with _torch.unwatched():
            return self._judge(optimizer)

    def _judge(self, optimizer: Optimizer) -> None:
        if self.stopped:  # the step caught `Stop`, or it was not raised
            return self.stop({})
        parameters, gradients = [], []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    parameters.append(parameter)
                    gradients.append(gradient)
        if parameters:
            self._read[optimizer] = _Reading(parameters[-1])
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is not None and bool(found_inf):  # a scaler tells a fused optimizer to do nothing
            self.overflowed = True
            return None
        self.updates += 1
        size = self.census.reader.size(gradients, bound=True)
        wounds = {} if math.isfinite(size) else damage.in_gradients(self.subject, gradients)
        # DDP's all-reduce gives every rank the same gradients, so only the first update asks the others.
        alone = not self.shared or (self.updates > 1 and self.subject.is_replicated)
        if wounds if alone else self.agree(bool(wounds))[0]:
            return self.stop(wounds)
        if self.updates == self.stop_at:
            raise Stop(self)
        self.thorough |= not size < _LARGE or not _is_predictable(optimizer)
        self.thorough |= self.census.reader.any_half(gradients)
        if parameters:
            self.updated[optimizer] = parameters
        if self.undo is not None and is_torchs_own(optimizer):  # these pass over a parameter with no gradient
            self._hidden = list(zip(parameters, gradients, strict=True))
            for parameter in parameters:
                parameter.grad = None
        return None

    def _after_update(self, *_: object) -> None:
        assert self.undo is not None
        with _torch.unwatched():
            self.undo()
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []


class _Reading:
    """Tells whether a parameter's gradient is still the one that it had."""

    def __init__(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self.parameter = parameter
        self._gradient, self._version = weakref.ref(parameter.grad), _torch.version(parameter.grad)

    def is_current(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and self._gradient() is gradient and self._version == _torch.version(gradient)


def _may_be_scaled(wound: Damage, tensor: Tensor | None) -> bool:
    """Whether a loss scale can have caused `wound`: it is in a gradient, or in a result outside the graph."""
    return wound.kind == "gradient" or (wound.kind == "result" and (tensor is None or not tensor.requires_grad))


def _is_predictable(optimizer: Optimizer) -> bool:
    """Whether the state of the optimizer can overflow only through large gradients or weights."""
    return is_torchs_own(optimizer) and type(optimizer) is not torch.optim.LBFGS
