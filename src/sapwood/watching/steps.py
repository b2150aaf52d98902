"""Tells a driver where the steps of a loop begin and end, and puts the loop's larger calls on the tape.

A step begins at the first call of a model after an update. It ends at the next update: at the scaler's, if there is
one, or right after the backward pass if the loop has no optimizer. A step that has a doubt lasts until that is settled.
"""

import logging
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import _signals, _torch
from sapwood._loop import events
from sapwood._loop.events import Event, Listener
from sapwood._loop.members import Members
from sapwood._loop.tracker import current
from sapwood._loop.training import why_unsupported
from sapwood.guard.driver import Driver
from sapwood.guard.explain import is_everyday
from sapwood.guard.finding import NonFiniteError
from sapwood.guard.step.client import Client
from sapwood.watching.ranks import WatchedRanks
from sapwood.watching.recorder import TapeRecorder
from sapwood.watching.tape.entries import Entry, Kind
from sapwood.watching.tape.playback import TapeSource
from sapwood.watching.tape.tape import Tape
from sapwood.watching.witness import TapeWitness

log = logging.getLogger("sapwood")

_CAPTURED = "a part of training is being captured in a CUDA graph, and the replays of that graph are not watched"


class CannotWatch(Exception):
    """The run is of a kind that the watch must leave alone. The message says why."""


class Steps(Listener):
    """Listens to the loop for a watch. An error of its own costs the present step, and never the run."""

    wants = frozenset(
        {
            events.Batch,
            events.Forward,
            events.Backward,
            events.Clip,
            events.ZeroGrad,
            events.Scaling,
            events.OptimizerStep,
            events.Closure,
            events.Update,
            events.Write,
            events.Opaque,
            events.Capture,
            events.Guarded,
        }
    )

    def __init__(self, driver: Driver, *, is_strict: bool) -> None:
        self.driver = driver
        self.tape = Tape()
        driver.inquiries.witness = TapeWitness(self.tape, driver)
        self.recorder = TapeRecorder(self.tape, self)
        self.members = Members()
        self.peers = WatchedRanks(driver, needs_agreement=driver.options.needs_agreement(is_strict=is_strict))
        self.updates = self.backward_passes = 0
        self.steps_of_others = 0
        """How many steps the script's own guards have watched, which this one has then left alone."""
        self.gave_up: str | None = None
        """Why the watch has stopped for good."""
        self.missed: list[str] = []
        """What it has had to leave alone for a while, each reason once."""
        on_stop = self._stop if driver.options.on_fault == "raise" else None
        self._client = Client(is_strict=is_strict, relays_events=True, on_stop=on_stop, peers=self.peers)
        self._source: TapeSource | None = None
        """That of the open step."""
        self._outermost: Event | None = None
        """The call of the loop's that is running. What happens inside it is replayed with it."""
        self._entry: Entry | None = None
        """Its entry on the tape."""
        self._closure_of: events.OptimizerStep | None = None
        """The step whose closure is running as a part of the loop."""
        self._other_guard: Event | None = None
        self._is_scaled = False
        """Whether the step is to end at the scaler's update."""
        self._is_due = False
        """Whether the step is to end as soon as the loop's own code runs again."""

    # Listening

    def wants_updates_by_hand(self) -> bool:
        return not self.members.training.optimizers

    def before(self, event: Event) -> None:
        if self._other_guard is not None or self.gave_up is not None:
            return
        recorder = self.recorder
        is_outermost = recorder.is_recording
        if is_outermost:
            recorder.pause(event)
        if type(event) in _MOMENTS:
            try:
                self._at_moment(event)
            finally:
                recorder.resume(event)
            return
        if is_outermost:
            self._outermost = event
        if (handle := _BEFORE.get(type(event))) is not None:
            handle(self, event)

    def after(self, event: Event, result: Any) -> None:
        try:
            if type(event) is events.Guarded and event is self._other_guard:
                self._take_over(event)
            elif self._other_guard is None and self.gave_up is None:
                self._after(event, result)
        finally:
            self._leave_call(event)

    def raised(self, event: Event, error: BaseException | None) -> None:
        if event is self._outermost and self._entry is not None and error is not None:
            self.tape.fail(self._entry, error)
        elif type(event) is events.Closure:
            self._closure_of = None
        self._leave_call(event)

    def failed(self, error: Exception) -> None:
        if isinstance(error, NonFiniteError):
            raise error
        log.debug("the watch failed", exc_info=error)
        self.step_aside()
        if isinstance(error, CannotWatch):
            self.gave_up = str(error)
            self.recorder.stop()
            log.warning("Sapwood has stopped watching, and the run continues: %s", self.gave_up)
        elif not any(reason.startswith("it failed") for reason in self.missed):
            self.missed.append(f"it failed with {error!r}")
            log.warning(
                "Sapwood had an internal error; steps that cause it are not watched, and the run continues: %s",
                self.missed[-1],
            )

    def _leave_call(self, event: Event | None) -> None:
        if event is self._outermost:
            self._outermost = self._entry = None
        self.recorder.resume(event)

    def _at_moment(self, event: Event) -> None:
        """Handle an event that is no call."""
        if type(event) is events.Capture:
            if _CAPTURED not in self.missed:
                self.missed.append(_CAPTURED)
                log.warning("Sapwood: %s", _CAPTURED)
            return
        if type(event) is events.Update:
            if event.optimizer is None:
                self.updates += 1
            elif event.outer is not None and "param_groups" not in vars(event.outer):
                self._register_optimizer(event.optimizer, _torch.caller())
        self._relay_before(event)
        if self.driver.is_stopped() and type(event) is events.Write:
            self._close()

    def _relay_before(self, event: Event) -> None:
        survived = self.driver.survivals.count
        self.driver.before(event)
        self._forget_if_survived(survived)

    def _relay_after(self, event: Event, result: Any) -> None:
        survived = self.driver.survivals.count
        self.driver.after(event, result)
        self._forget_if_survived(survived)

    def _forget_if_survived(self, count_before: int) -> None:
        """Keep a fault that the run has gone on from out of the replay of any later one in the same step."""
        if self.driver.survivals.count != count_before and not self.driver.has_doubt():
            self.tape.forget_backward()

    def _before_forward(self, event: events.Forward) -> None:
        self._relay_before(event)
        if event is self._outermost:
            self._close_if_due()
        module = event.module
        if self._register(self.members.register_module(module, event.call.frame)):
            self._open()
        if event.runs_the_loop:
            self._leave_call(event)
            return
        may_write_buffers = module.training and self.members.has_buffers(module)
        self._record(event, event.call, "forward" if may_write_buffers else "call", opaque=True)

    def _before_opaque(self, event: events.Opaque) -> None:
        if event is not self._outermost:
            return
        if event.does == "compute":
            self._open()
            self._record(event, event.call, "call", opaque=True)
        elif event.does == "change state":
            self._record_effect(event, event.call)

    def _before_zero_grad(self, event: events.ZeroGrad) -> None:
        self.driver.before(event)
        if event is self._outermost:
            self._is_due |= self.driver.is_stopped()
            self._close_if_due()
        if isinstance(event.owner, Optimizer):
            self._register_optimizer(event.owner, event.call.frame)
        self._record_effect(event, event.call)

    def _before_clip(self, event: events.Clip) -> None:
        self._record_effect(event, event.call)

    def _before_backward(self, event: events.Backward) -> None:
        if not event.trains:
            return
        self._open()
        if self._entry is not None:
            self._entry.kind = "effect"
        if known := [slot for slot in map(self.tape.known, event.losses) if slot is not None]:
            self.tape.result.setdefault("loss", []).extend(known)
        self.driver.before(event)

    def _before_scaling(self, event: events.Scaling) -> None:
        self.members.register_scaler(event.scaler)
        if event.optimizer is not None:
            self.members.register_optimizer(event.optimizer, event.call.frame)
        self._register(True)
        self._open()
        self._is_scaled = True
        self._record(event, event.call, "call" if event.method == "scale" else "effect")

    def _before_optimizer_step(self, event: events.OptimizerStep) -> None:
        self._register_optimizer(event.optimizer, event.call.frame)
        self._open()
        if event is not self._outermost:
            if self._entry is not None:
                self._entry.kind = "effect"
        elif not event.has_closure or isinstance(event.optimizer, torch.optim.LBFGS):
            self._record(event, event.call, "effect")

    def _before_closure(self, event: events.Closure) -> None:
        """Record a closure call by call, as a part of the loop. LBFGS, which moves the weights, is one entry."""
        step = self._outermost
        if type(step) is events.OptimizerStep and step.optimizer is event.optimizer and self._entry is None:
            self._closure_of = step
            self._leave_call(step)

    def _before_guarded(self, event: events.Guarded) -> None:
        if event.guard is not self.driver:
            self._other_guard = event
            self.step_aside()

    def _take_over(self, event: events.Guarded) -> None:
        """Come back after another guard, or after an inner watch."""
        self._other_guard = None
        self.steps_of_others += event.guard.updates if isinstance(event.guard, Steps) else 1

    def _after(self, event: Event, result: Any) -> None:
        is_outermost = event is self._outermost
        if is_outermost and self._entry is not None and type(event) is not events.OptimizerStep:
            self.recorder.finish(self._entry, result)
        if (handle := _AFTER.get(type(event))) is not None:
            handle(self, event, result)
        if is_outermost:
            self._close_if_due()

    def _after_batch(self, event: events.Batch, batch: Any) -> None:
        self.tape.fields.add_batch(event.iterator, batch)

    def _after_backward(self, event: events.Backward, result: Any) -> None:
        if not event.trains:
            return
        self.backward_passes += 1
        self.tape.has_backward = True
        if event.frees_graph:
            self.tape.spend(slot for slot in map(self.tape.known, event.roots) if slot is not None)
        self._is_due |= not (self.members.training.optimizers or self._is_scaled)
        self._relay_after(event, result)

    def _after_zero_grad(self, event: events.ZeroGrad, result: Any) -> None:
        if self.tape.has_backward:
            self.driver.after(event, result)
            if not self.driver.has_losses():  # no update will use them
                self.tape.result.pop("loss", None)

    def _after_scaling(self, event: events.Scaling, result: Any) -> None:
        self._is_due |= event.method == "update"

    def _after_optimizer_step(self, event: events.OptimizerStep, result: Any) -> None:
        self.updates += 1
        self._is_due |= not self._is_scaled

    def _after_closure(self, event: events.Closure, result: Any) -> None:
        step = self._closure_of
        if step is not None and step.optimizer is event.optimizer:
            self._closure_of = None
            self.recorder.pause(step)
            self._outermost = step
            self.recorder.begin(step.call.function, (step.optimizer, _nothing), {}, step.call.frame, "effect")

    # What the recorder tells

    @_torch.uncompiled
    def backward(self, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any:
        """Make a call of `backward` or `autograd.grad` as one entry. The engine's event says whether it trains."""
        self.safely(self._prepare_backward)
        self._entry = entry = self.recorder.begin(function, args, kwargs, frame, "call", draws=True)
        if entry is not None:
            entry.detects_anomaly = torch.is_anomaly_enabled()
        try:
            result = self.recorder.run(entry, function, args, kwargs, frame)
        finally:
            self._entry = None
        self.safely(self._close_if_due)
        return result

    def _prepare_backward(self) -> None:
        if current.tracker is not None:
            current.tracker.find_update_by_hand()
        training = self.members.training
        if not (training.models or training.optimizers):  # then the loop trains what its tape has read
            self.members.register_loose(_trained_leaves(self.tape))
            self._register(True)
        self._open()

    def tape_is_full(self) -> None:
        """Shorten the tape. Micro-batches that have left finite gradients need not be replayed."""
        is_between_passes = self._source is not None and self.tape.has_backward and self._outermost is None
        if is_between_passes and self.driver.is_finite_so_far():
            self.tape.forget_backward()
        self.tape.shorten()

    # Members

    def _register_optimizer(self, optimizer: Optimizer, frame: FrameType) -> None:
        self.members.register_optimizer(optimizer, frame)
        self._register(True)

    def _register(self, is_member: bool) -> bool:
        """Tell the driver and the other ranks' listener of a change among the members."""
        training = self.members.training
        if is_member and training is not self.driver.training:
            for model in training.models:
                if reason := why_unsupported(model):
                    raise CannotWatch(reason)
            self.driver.use(training)
            if self._source is not None:
                self._source.training = training
            index = self.driver.index()
            self.tape.devices = index.accelerators
            self.peers.follow(training, index)
        return is_member

    # Steps

    @property
    def has_open_step(self) -> bool:
        return self._source is not None

    def _record(self, event: Event, call: events.Invocation, kind: Kind, *, opaque: bool = False) -> None:
        if event is self._outermost:
            self._entry = self.recorder.begin(call.function, call.args, call.kwargs, call.frame, kind, opaque=opaque)

    def _record_effect(self, event: Event, call: events.Invocation) -> None:
        """Record a call that changes state, such as `train()`. Between steps, the next snapshot includes the change."""
        if self._source is not None:
            self._record(event, call, "effect")

    def _open(self, *, shortens: bool = True) -> None:
        if self._source is not None:
            return
        if shortens and self._entry is None:
            self.tape.shorten(effects=False)
        self._register(True)
        self._source = TapeSource(self.tape, self.driver.training)
        self.peers.begin_step()
        number = self.updates + self.driver.resumed_at
        self.driver.begin(self._source, number, client=self._client, live=(_nothing, ((), {})))

    def _stop(self) -> None:
        """End a step whose update has been stopped, which raises. A backward pass is first left to end."""
        self._is_due = True
        if _torch.running_node() is None:
            self._close()

    def _close_if_due(self) -> None:
        if self._is_due and not self.driver.has_doubt():
            self._close()

    def _close(self) -> None:
        try:
            self.driver.end()
        finally:
            self._forget_step()

    def _forget_step(self) -> None:
        self._source, self._is_due, self._is_scaled = None, False, False
        self.tape.end_step()
        self.members.end_step()

    def step_aside(self) -> None:
        """Drop the open step and the tape. The next step begins afresh."""
        self.driver.abort(None)
        self._forget_step()
        self.tape.clear()

    def leave(self, error: BaseException | None) -> None:
        """Deal with the last step, when the block has ended and the recorder is off."""
        if self.gave_up is not None or self._other_guard is not None or isinstance(error, NonFiniteError):
            return
        if error is None:
            self.safely(self._end_last_step)
        else:
            self.safely(lambda: self._explain(error))

    def _end_last_step(self) -> None:
        if current.tracker is not None:
            current.tracker.find_update_by_hand()
        if self._source is None or not self.tape.has_backward:
            return
        self.peers.stop_meeting()
        self.driver.conclude()
        was_stopped = self.driver.is_stopped()
        try:
            self._close()
        except NonFiniteError as found:
            if was_stopped or not self.updates:
                raise
            log.warning("Sapwood: the loop ended before any update used its last gradients: %s", found.finding)

    def _explain(self, error: BaseException) -> None:
        self.peers.stop_meeting()
        if self.driver.has_spoilt_weights():  # the script has raised over the update that it made by itself
            try:
                self._close()
            except NonFiniteError as found:
                error.add_note(f"\nSapwood: {found.finding}")
            return
        is_dumped = self.driver.options.dump_errors and bool(self.members.training.models)
        if is_everyday(error) or TapeSource(self.tape, self.driver.training).explains(error) or is_dumped:
            self._open(shortens=False)
            assert self._source is not None
            self._source.error = error
            self.driver.abort(error)

    def safely(self, work: Callable[[], None]) -> None:
        """Do work that no event has asked for, with the same care for errors."""
        try:
            work()
        except Exception as error:
            if _signals.came_from_a_handler(error):
                raise
            self.failed(error)


def _trained_leaves(tape: Tape) -> list[Tensor]:
    """List the tensors that want a gradient, among all that the tape has read."""
    read = [leaf for entry in tape.entries for leaf in (*entry.args, *(slot.ref() for slot in entry.inputs))]
    return list({id(t): t for t in read if isinstance(t, Tensor) and t.requires_grad and t.is_leaf}.values())


def _nothing() -> None:
    """Stand for a closure whose calls are on the tape, or for the step, where `every_op` would name its arguments."""


_MOMENTS = frozenset({events.Update, events.Write, events.Capture})
_BEFORE: dict[type, Callable[[Steps, Any], None]] = {
    events.Forward: Steps._before_forward,
    events.Opaque: Steps._before_opaque,
    events.ZeroGrad: Steps._before_zero_grad,
    events.Clip: Steps._before_clip,
    events.Backward: Steps._before_backward,
    events.Scaling: Steps._before_scaling,
    events.OptimizerStep: Steps._before_optimizer_step,
    events.Closure: Steps._before_closure,
    events.Guarded: Steps._before_guarded,
}
_AFTER: dict[type, Callable[[Steps, Any, Any], None]] = {
    events.Batch: Steps._after_batch,
    events.Backward: Steps._after_backward,
    events.Clip: Steps._relay_after,
    events.ZeroGrad: Steps._after_zero_grad,
    events.Scaling: Steps._after_scaling,
    events.OptimizerStep: Steps._after_optimizer_step,
    events.Closure: Steps._after_closure,
    events.Update: Steps._relay_after,
}
