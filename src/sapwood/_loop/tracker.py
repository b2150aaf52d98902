"""Follows one thread's training loop, and tells its listeners what it does.

The hooks report single calls. The tracker knows what they mean together: that an optimizer which another one steps
makes no second step, that a closure comes before the update, which loss a scaler has scaled, and that weights which
change after a backward pass have been updated by hand.
"""

import enum
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from sapwood import _signals, _torch
from sapwood._loop.by_hand import WeightsByHand
from sapwood._loop.events import (
    Backward,
    Clip,
    Closure,
    Event,
    Forward,
    Invocation,
    Listener,
    OptimizerStep,
    Scaling,
    Update,
    Write,
    ZeroGrad,
)
from sapwood._loop.index import parameters_of
from sapwood._observe.calls import tensors_in


class Phase(enum.Enum):
    """Where the loop is in its step."""

    FORWARD = enum.auto()
    """No backward pass has run since the last update."""
    BACKWARD = enum.auto()
    GRADIENTS = enum.auto()
    """A backward pass has ended, and no update has followed yet."""
    UPDATE = enum.auto()
    """An optimizer's step is running, and not its closure."""


@dataclass(slots=True)
class _Stepping:
    """An optimizer whose `step` is running in `frame`."""

    optimizer: Optimizer
    frame: FrameType
    outer: Optimizer | None
    phase_before: Phase
    event: OptimizerStep | None = None
    """Only the outermost optimizer has one."""
    update: Update | None = None
    """Its latest, once the gradients have been final."""


class Tracker:
    """Listeners hear `before` in the order in which they came, and `after` in the reverse order, as blocks nest."""

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        """It is replaced and never changed, so a listener may come or go while an event is being told."""
        self.wanted: set[type] = set()
        """The kinds of event that any of them wants."""
        self.phase = Phase.FORWARD
        self.forward: Forward | None = None
        """The outermost call of a module, while it runs."""
        self.clip: Clip | None = None
        """The clipping that is running."""
        self.scaled_losses: list[Tensor] = []
        """What a scaler has been given since the last backward pass."""
        self._steps: list[_Stepping] = []
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        """Those that have been seen, and are alive."""
        self._by_hand: WeightsByHand | None = None
        self._writes: set[str] = set()

    def add(self, listener: Listener) -> None:
        self.listeners = (*self.listeners, listener)
        self.wanted.update(listener.wants)

    def remove(self, listener: Listener) -> None:
        self.listeners = tuple([other for other in self.listeners if other is not listener])
        self.wanted = set()
        for other in self.listeners:
            self.wanted.update(other.wants)

    # The events that are one call

    @_torch.uncompiled
    def begin(self, event: Event) -> None:
        if self.phase is Phase.UPDATE:
            self._drop_failed_steps()
        if type(event) is Forward:
            self.find_update_by_hand()
            self.forward = None if event.runs_the_loop else event
        elif type(event) is Backward:
            self._begin_backward(event)
        elif type(event) is ZeroGrad:
            self._begin_zero_grad(event)
        elif type(event) is Clip:
            self.clip = event
        elif type(event) is Scaling and event.method == "scale":
            self.scaled_losses += losses_among(tensors_in(event.call.args[1:]))
        self._tell_before(event)

    @_torch.uncompiled
    def end(self, event: Event, result: Any) -> None:
        self._leave(event)
        if type(event) is Backward and event.trains and self._looks_for_updates_by_hand():
            self._by_hand = WeightsByHand(event)
        self._tell_after(event, result)

    @_torch.uncompiled
    def fail(self, event: Event, error: BaseException | None) -> None:
        if self.listeners:  # a signal's handler may have raised just as a `paused` block was to give the thread back
            current.tracker = self
        if type(event) is Backward and self.phase is Phase.UPDATE:  # an optimizer has raised inside the pass
            self._drop_failed_steps()
        self._leave(event)
        for listener in reversed(self.listeners):
            if type(event) in listener.wants:
                try:
                    listener.raised(event, error)
                except Exception as second:
                    _hand_over(second, listener)

    def _begin_backward(self, event: Backward) -> None:
        if event.trains:
            self.find_update_by_hand()
            self.phase = Phase.BACKWARD
            self.scaled_losses = []

    def _begin_zero_grad(self, event: ZeroGrad) -> None:
        if isinstance(event.owner, Optimizer):
            self._note_optimizer(event.owner)
        else:
            self.find_update_by_hand()

    def _leave(self, event: Event) -> None:
        if event is self.forward:
            self.forward = None
        elif event is self.clip:
            self.clip = None
        elif type(event) is Backward and event.trains and self.phase is Phase.BACKWARD:
            self.phase = Phase.GRADIENTS
            self._writes.clear()

    # An optimizer's step, which torch reports in two hooks

    def begin_step(self, optimizer: Optimizer, call: Invocation, *, has_closure: bool) -> bool:
        """Note that a step begins in `call.frame`. Return False if it is only a base class's part of a running one."""
        if self._steps:
            self._drop_failed_steps()
            if any(step.optimizer is optimizer for step in self._steps):
                return False
        self._note_optimizer(optimizer)
        outer = self._steps[-1].optimizer if self.phase is Phase.UPDATE else None
        step = _Stepping(optimizer, call.frame, outer, self.phase)
        self._steps.append(step)
        self.phase = Phase.UPDATE
        if outer is None:
            step.event = OptimizerStep(optimizer, has_closure, call)
            self._tell_before(step.event)
        return True

    def gradients_are_final(self, optimizer: Optimizer) -> None:
        """Announce the update of a step that has begun."""
        for step in self._steps:
            if step.optimizer is optimizer:
                step.update = Update(optimizer, parameters_of(optimizer), step.outer, step.update is not None)
                self._tell_before(step.update)

    @_torch.passing_through
    def run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """Run the closure of a step as a part of the loop, and then announce the update."""
        event = self._begin_closure(optimizer)
        try:
            self.begin(event)
            loss = closure()
            self._end_closure(event, loss)
        except BaseException as error:
            self.phase = Phase.UPDATE
            self.fail(event, error)
            raise
        return loss

    @_torch.uncompiled
    def _begin_closure(self, optimizer: Optimizer) -> Closure:
        self.phase = Phase.FORWARD
        return Closure(optimizer)

    @_torch.uncompiled
    def _end_closure(self, event: Closure, loss: Any) -> None:
        self.phase = Phase.UPDATE
        self._tell_after(event, loss)
        self.gradients_are_final(event.optimizer)

    def end_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Note that the step in `frame` has returned."""
        if len(self._steps) > 1:
            self._drop_failed_steps()
        if not self._steps or self._steps[-1].frame is not frame:
            return
        step = self._steps[-1]
        if step.update is None:  # the optimizer has not called its closure
            self.gradients_are_final(optimizer)
        assert step.update is not None
        self._tell_after(step.update, None)
        self.phase = step.phase_before
        if self.phase is Phase.GRADIENTS:
            self.phase = Phase.FORWARD
        if step.event is not None:
            self._tell_after(step.event, None)
        self._steps.pop()  # last, so that `fail_step` finds it if anything above raises

    def fail_step(self, frame: FrameType, error: BaseException | None) -> None:
        """Note that the step in `frame` ends with an exception."""
        if self._steps and self._steps[-1].frame is frame:
            step = self._steps.pop()
            self.phase = step.phase_before
            if step.event is not None:
                self.fail(step.event, error)

    def _drop_failed_steps(self) -> None:
        """End the steps that are no longer on the stack. Torch calls no hook after a step that raises."""
        running = {frame for frame, _ in traceback.walk_stack(None)}
        while self._steps and self._steps[-1].frame not in running:
            self.fail_step(self._steps[-1].frame, None)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        key, known = id(optimizer), self._optimizers
        if key not in known:
            known[key] = weakref.ref(optimizer, lambda _: known.pop(key, None))
        self._by_hand = None

    # What the loop does by hand

    def note_write(self, tensors: list[Tensor], to: Literal["weights", "gradients"]) -> None:
        """Hear from a listener that the loop itself is about to write to `tensors`."""
        if to == "weights":
            self.note_any_write(tensors)
        if self.phase is Phase.GRADIENTS and to not in self._writes:
            self._writes.add(to)
            self._tell_before(Write(to))

    def note_any_write(self, tensors: list[Tensor]) -> None:
        """Hear of a write from a listener that cannot tell whether `tensors` are weights."""
        if self._by_hand is not None:
            self._by_hand.note_write(tensors)

    def find_update_by_hand(self) -> None:
        """Announce an update if weights have changed since the last backward pass, in a loop with no optimizer."""
        if self._by_hand is None or self.phase is Phase.BACKWARD:
            return
        changed = self._by_hand.changed()
        if changed or self._by_hand.was_written():
            self._by_hand = None
            self.phase = Phase.FORWARD
            update = Update(None, changed)
            self._tell_before(update)
            self._tell_after(update, None)

    def forget_weights(self) -> None:
        """Drop every reference to the loop's tensors, the weak ones too."""
        self.find_update_by_hand()
        self._by_hand = None

    def _looks_for_updates_by_hand(self) -> bool:
        for listener in self.listeners:
            if listener.wants_updates_by_hand():
                return not self._optimizers
        return False

    # Telling the listeners

    def _tell_before(self, event: Event) -> None:
        for listener in self.listeners:
            if type(event) in listener.wants:
                try:
                    listener.before(event)
                except Exception as error:
                    _hand_over(error, listener)

    def _tell_after(self, event: Event, result: Any) -> None:
        for listener in reversed(self.listeners):
            if type(event) in listener.wants:
                try:
                    listener.after(event, result)
                except Exception as error:
                    _hand_over(error, listener)


class _Current(threading.local):
    tracker: Tracker | None = None


current = _Current()
"""Holds this thread's tracker, for as long as the thread has listeners."""


def losses_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Pick the single floating-point numbers."""
    return [tensor for tensor in tensors if tensor.numel() == 1 and tensor.is_floating_point()]


def _hand_over(error: Exception, listener: Listener) -> None:
    """Give a listener its own exception to deal with. One that a signal's handler has raised in it is the loop's."""
    if _signals.came_from_a_handler(error):
        raise error
    listener.failed(error)
