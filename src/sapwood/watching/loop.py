"""Tells a driver where the steps of a loop begin and end, from the calls that the loop makes."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._finite.reading import may_hold_non_finite
from sapwood._loop.index import gradients_of
from sapwood._observe.calls import tensors_in
from sapwood._observe.frames import variables_of
from sapwood.guard.driver import Driver
from sapwood.guard.finding import NonFiniteError
from sapwood.guard.step.closures import closure_in, with_closure
from sapwood.guard.step.discovery import scaler_among
from sapwood.watching import models, ranks
from sapwood.watching.members import CannotWatch, Members
from sapwood.watching.recorder import Recorder
from sapwood.watching.tape.entries import Entry, Kind
from sapwood.watching.tape.playback import TapeSource
from sapwood.watching.tape.tape import Tape

log = logging.getLogger("sapwood")

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Safely(NamedTuple):
    """A block from which a defect of ours goes to `handle`, and not to the loop."""

    handle: Callable[[Exception], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, NonFiniteError | ranks.StoppedAlone):
            return False
        log.debug("the watch failed", exc_info=error)
        self.handle(error)
        return True


class _Update(NamedTuple):
    """An optimizer's step that is running: its frame, and whether the loop itself has called it."""

    frame: FrameType
    is_outermost: bool


class Loop:
    """A step begins at the first call of a model after an update.

    It ends at the next update: at the scaler's, if there is one, or right after the backward pass if the loop has no
    optimizer. The methods that take a `function` are the handlers of wrapped calls.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver, self.training, self.tape = driver, driver.training, Tape()
        self.members, self.recorder = Members(driver, self.tape), Recorder(self.tape, self)
        self.updates = self.backward_passes = 0
        self.gave_up: str | None = None
        self._safely, self._if_possible = _Safely(self._give_up), _Safely(self._do_without)
        self._has_warned = False
        self._source: TapeSource | None = None  # of the open step
        self._running: Entry | None = None  # the call of a module or a compiled function that has not returned
        self._update: _Update | None = None
        self._is_due = False  # an update has been made inside a call, and the step ends when that returns
        self._is_scaled = False  # so the step ends at the scaler's update
        self._may_update_by_hand = False  # the next write to a weight counts as an update
        self._is_unread = False  # there has been a backward pass since the gradients were last read

    # Calls that are one entry

    @_torch.passing_through
    def module(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        kind = self._meet(args[0], frame) if args else "call"
        if args and self.members.rank is not None and models.is_redirected(args[0]):
            return self._call_by_call(function, args, kwargs)
        return self._entry(function, args, kwargs, frame, kind)

    @_torch.passing_through
    def opaque(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        self._open()
        return self._entry(function, args, kwargs, frame, "call")

    def effect(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        """Before a step has begun, the state that it begins with shows the effect."""
        entry = self.recorder.begin(function, args, kwargs, frame, "effect") if self._source else None
        return self.recorder.run(entry, function, args, kwargs)

    def unseen(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        return function(*args, **kwargs)

    @_torch.passing_through
    def validation(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        """A distribution's check of its arguments is half the calls of a rollout. One that fails is made again."""
        with contextlib.suppress(ValueError):
            return function(*args, **kwargs)
        return self._call_by_call(function, args, kwargs)

    def zero_grad(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        if isinstance(args[0], Optimizer):
            self._meet_optimizer(args[0], frame)
        result = self.effect(function, args, kwargs, frame)
        call = self.driver.call if self.tape.has_backward else None
        if call is not None and call.measurer.losses and not gradients_of(call.gate.plan.index.parameters):
            call.measurer.losses = []  # no update will use them: the loop may have left a bad batch out by itself
            self.tape.result.pop("loss", None)
        return result

    def clip(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        if args and isinstance(args[0], Iterator):
            args = (list(args[0]), *args[1:])
        norm = self.effect(function, args, kwargs, frame)
        if isinstance(norm, Tensor) and kwargs.get("norm_type", args[2] if len(args) > 2 else 2) == 2:
            self.driver.note_norm(norm)
        return norm

    def scaler(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        scaler, name = args[0], function.__name__
        if not scaler.is_enabled():
            return function(*args, **kwargs) if name != "step" else self._entry(function, args, kwargs, frame, "effect")
        with self._safely:
            if self.training.scaler is not scaler:
                self.training.scaler = scaler
                self.members.include()
            self._open()
            self._is_scaled = True
            if name == "scale" and len(args) > 1 and isinstance(args[1], Tensor):
                self._note_losses([args[1]])
            elif name in ("unscale_", "step") and len(args) > 1:
                self._meet_optimizer(args[1], frame)
        entry = self.recorder.begin(function, args, kwargs, frame, "call" if name == "scale" else "effect")
        result = self.recorder.run(entry, function, args, kwargs)
        if name == "update":
            self._close()
        return result

    def next_batch(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        batch = function(*args, **kwargs)
        self.tape.fields.add_batch(args[0], batch)
        return batch

    def new_ranks(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        result = function(*args, **kwargs)
        with self._safely:
            ranks.announce()
        return result

    def release(self) -> None:
        """Let go of the models, which the loop may have deleted. Those still in use are found again."""
        if self.training.models and not self.tape.is_mid_step:
            self.step_aside()
            self.members.forget_all()

    def step_aside(self) -> None:
        self.driver.abort(None)
        self._source, self._is_scaled = None, False
        self.tape.end_step()
        self.tape.clear()

    # The optimizers' hooks

    @_torch.uncompiled
    def before_step(self, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
        _torch.leave_graph()
        recorder, frame = self.recorder, _torch.caller()
        if not recorder.is_ours or self._is_updating(frame):
            return None
        is_outermost = recorder.is_recording
        recorder.pause()
        self._update = _Update(frame, is_outermost)
        self._meet_optimizer(optimizer, frame)
        if self.training.scaler is None and hasattr(optimizer, "found_inf"):  # a scaler that runs inside a module
            with self._safely:
                owners = (variables_of(each).get("self") for each, _ in traceback.walk_stack(frame))
                self.training.scaler = scaler_among(owners)
                self.members.include()
        self._open()
        if self.members.local and (call := self.driver.call):
            call.gate.group = None if id(optimizer) in self.members.local else self.training.group(call.gate.plan.index)
        if not is_outermost:  # it is replayed with the call that it is part of
            if self._running is not None:
                self._running.kind = "effect"
            return None
        closure = closure_in(args, kwargs)
        if closure is None or isinstance(optimizer, torch.optim.LBFGS):  # which calls it on weights of its own
            recorder.begin(optimizer.step, args[1:], kwargs, frame, "effect")
            return None

        def recorded() -> Any:
            recorder.resume()
            try:
                loss = closure()
            except BaseException:
                self._update = None
                raise
            recorder.pause()
            recorder.begin(optimizer.step, (_nothing,), {}, frame, "effect")
            return loss

        return with_closure(recorded, args, kwargs)

    @_torch.uncompiled
    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        _torch.leave_graph()
        if self.recorder.is_ours and self._update is not None and self._update.frame is _torch.caller():
            is_outermost, self._update = self._update.is_outermost, None
            self.updates += 1
            try:
                self._is_due = not self._is_scaled
                if self._is_due and is_outermost:
                    self._close()
            finally:
                self.recorder.resume()

    # What the recorder tells

    @_torch.uncompiled
    def backward(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        """`backward`, or `autograd.grad`, which counts as a backward pass if it is by the weights alone."""
        tape, roots, trains = self.tape, list(tensors_in(args[0])), function.__name__ == "backward"
        has_seed = kwargs.get("gradient") is not None or kwargs.get("grad_tensors") is not None
        with self._if_possible:
            if not (self.training.models or self.training.optimizers):
                self.members.meet_loose_tensors()
            self._open()
            if trains and not (has_seed or self._is_scaled):
                self._note_losses(roots)
        entry = self.recorder.begin(function, args, kwargs, frame, "effect" if trains else "call", draws=True)
        # An update inside the pass must come on this thread, which is the one that is watched.
        needs_thread = (call := self.driver.call) is not None and call.gate.may_update_on_the_devices_thread()
        with torch.autograd.set_multithreading_enabled(False) if needs_thread else contextlib.nullcontext():
            result = self.recorder.run(entry, function, args, kwargs, frame)
        frees = not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
        if trains or (frees and all(map(tape.is_weight, tensors_in(args[1])))):
            tape.has_backward = True
            if frees:
                tape.spend(filter(None, map(tape.known, roots)))
            self._after_backward(None if trains else [gradient for gradient in result if gradient is not None])
        return result

    def before_write(self) -> None:
        """The loop is about to write a weight: its update by hand, or a step along the gradients as SAM makes."""
        self.updates += self._may_update_by_hand
        self._may_update_by_hand, is_unread, self._is_unread = False, self._is_unread, False
        call = self.driver.call if is_unread and not self._is_scaled else None
        if call and call.gate.group is None and may_hold_non_finite(gradients_of(call.gate.plan.index.parameters)):
            self._close_by_hand(None)

    def tape_is_full(self) -> None:
        """Micro-batches that have left finite gradients need not be replayed."""
        call = self.driver.call
        if call is not None and self.tape.has_backward and self._update is None:
            gradients = gradients_of(call.gate.plan.index.parameters) + call.gate.plan.index.unreduced_gradients()
            if not may_hold_non_finite(gradients + call.measurer.losses):
                self.tape.forget_backward()
        self.tape.shorten()

    def leave(self, error: BaseException | None) -> None:
        """The block has ended, and the recorder is off."""
        with self._if_possible:
            if error is not None and not isinstance(error, NonFiniteError):
                source = TapeSource(self.tape, self.training)
                if source.explains(error) or (self.driver.options.dump_errors and self.training.models):
                    self._open(shorten=False)
                    assert self._source is not None
                    self._source.error = error
                    self.driver.abort(error)
            elif error is None and self.tape.has_backward and (call := self.driver.call) and not call.gate.group:
                try:
                    self.driver.end()
                except NonFiniteError as found:
                    if not self.updates:
                        raise
                    log.warning("the loop ended with no update on its last gradients: %s", found.finding)

    def _give_up(self, error: Exception) -> None:
        if self.gave_up is not None:
            return
        self.gave_up = str(error) if isinstance(error, CannotWatch) else f"it failed with {error!r}"
        self.recorder.thread = None
        self.step_aside()
        if not ranks.may_stop(self.members.group):
            message = f"Sapwood cannot go on watching this rank, and the others would wait for it: {self.gave_up}"
            raise ranks.StoppedAlone(message) from error
        log.warning("Sapwood has stopped watching, and the run goes on: %s", self.gave_up)

    def _do_without(self, error: Exception) -> None:
        """Other ranks count on this one's collectives, so it goes on if what has failed is no part of those."""
        if self.members.group is None or isinstance(error, CannotWatch):
            self._give_up(error)
        elif not self._has_warned:
            self._has_warned = True
            log.warning("Sapwood failed with %r, and may explain less of a fault on this rank", error)

    @_torch.passing_through
    def _entry(self, function: Function, args: Args, kwargs: Kwargs, frame: FrameType, kind: Kind) -> Any:
        entry = self.recorder.begin(function, args, kwargs, frame, kind, opaque=True)
        self._running = entry
        try:
            result = self.recorder.run(entry, function, args, kwargs)
        finally:
            self._running = None
        self._close_if_due()
        return result

    @_torch.passing_through
    def _call_by_call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        self.recorder.resume()
        try:
            return function(*args, **kwargs)
        finally:
            self.recorder.pause()

    @_torch.uncompiled
    def _close_if_due(self) -> None:
        """End the step if an update was made inside the call that has just returned."""
        if self._is_due and self._update is None:
            self._close()

    @_torch.uncompiled
    def _meet(self, module: nn.Module, frame: FrameType) -> Kind:
        members = self.members
        if id(module) not in members.has_buffers:
            with self._if_possible:
                members.meet(module, frame)
            if id(module) not in members.has_buffers:
                return "call"
        members.called.add(id(module))
        self._open()
        return "forward" if members.has_buffers[id(module)] and module.training else "call"

    def _after_backward(self, gradients: Sequence[Tensor] | None) -> None:
        self.backward_passes += 1
        self._is_unread = True
        if not (self.training.optimizers or self._is_scaled):
            self._may_update_by_hand = True
            self._close_by_hand(gradients)
        else:
            self._close_if_due()

    def _meet_optimizer(self, optimizer: Optimizer, frame: FrameType) -> None:
        if optimizer not in self.training.optimizers:
            with self._safely:
                self.members.meet_optimizer(optimizer, frame)

    def _note_losses(self, roots: list[Tensor]) -> None:
        for root in roots:
            if root.numel() == 1 and root.is_floating_point():
                self.driver.note_loss(root)
                self.tape.result.setdefault("loss", []).extend(filter(None, [self.tape.known(root)]))

    @_torch.uncompiled
    def _open(self, shorten: bool = True) -> None:
        if self._source is not None or self.gave_up:
            return
        if shorten:
            with self._if_possible:
                self.tape.shorten(effects=False)
            if self.gave_up:
                return
        with self._safely:
            self._source = TapeSource(self.tape, self.training)
            # A traced step cannot end from inside its gate, where the tracer is set aside.
            raises = self.driver.options.on_fault == "raise" and not self.driver.options.every_op
            on_stop = self._stop if raises else None
            number = self.updates + self.driver.monitor.resumed_at
            self.driver.begin(self._source, number, on_stop=on_stop, live=(_nothing, ((), {})))

    def _stop(self) -> None:
        """Raise from inside the update, which then has no hook after it. A backward pass is first left to end."""
        if _torch.running_node() is not None:
            return
        try:
            self._close()
        except NonFiniteError:
            self._leave_update()
            raise

    def _leave_update(self) -> None:
        if self._update is not None:
            self._update = None
            self.recorder.resume()

    def _close(self, result: Any = None) -> bool:
        is_healthy, self._is_due, self._is_scaled, self._is_unread = True, False, False, False
        if self._source is None:
            return True
        with self._safely:
            self.recorder.is_busy = True
            try:
                is_healthy = self.driver.end(result)
            finally:
                self._source, self.recorder.is_busy = None, False
                self.tape.end_step()
            with self._if_possible:
                self.members.end_step()
        return is_healthy

    def _close_by_hand(self, gradients: Sequence[Tensor] | None) -> None:
        """End a step whose gradients the loop goes on to use itself. It would fail on None, so bad ones become 0."""
        if gradients is not None:
            self.tape.result["gradients"] = list(filter(None, map(self.tape.known, gradients)))
        had = [parameter for parameter in self.driver.index().parameters if parameter.grad is not None]
        if not self._close(None if gradients is None else {"gradients": list(gradients)}):
            for parameter in had:
                parameter.grad = parameter.detach().new_zeros(parameter.shape)
            for gradient in gradients or ():
                gradient.zero_()

    def _is_updating(self, frame: FrameType) -> bool:
        """Whether `frame` is inside the update that began last. If that has raised, it is taken as ended."""
        if self._update is not None and all(each is not self._update.frame for each, _ in traceback.walk_stack(frame)):
            self._leave_update()
        return self._update is not None


def _nothing() -> None:
    """Stands for a closure whose calls are on the tape, or for the step, where `every_op` would name its arguments."""
