"""Begins, ends and aborts guarded steps for any front end. `policy.py` says what follows from each."""

import contextlib
import dataclasses
import operator
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._loop.events import Backward, Clip, Event, Guarded, Listener, Scaling, Update
from sapwood._loop.index import ModelIndex
from sapwood._loop.listeners import Subscription, paused
from sapwood._loop.tracker import Tracker, current
from sapwood._loop.training import Training
from sapwood._observe.mode import OperatorMode
from sapwood.guard.blame import raised
from sapwood.guard.blame.trace import Tracing
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.finding import Finding, NonFiniteError
from sapwood.guard.history.monitor import Monitor
from sapwood.guard.history.steps import Step as HistoryStep
from sapwood.guard.inquiries import Inquiries
from sapwood.guard.news import News
from sapwood.guard.options import Options
from sapwood.guard.policy import Policy
from sapwood.guard.replay.limits import CheckBeforeLaunch
from sapwood.guard.running import Running
from sapwood.guard.step import damage
from sapwood.guard.step.client import Client
from sapwood.guard.step.damage import OnPurpose
from sapwood.guard.step.inputs import Arguments, Caption, Inputs, Rerun, Source, Step
from sapwood.guard.step.open import OpenStep
from sapwood.guard.step.plan import Plan
from sapwood.guard.step.progress import Subject
from sapwood.guard.step.results import Results

_EVENTS = frozenset({Backward, Clip, Update})
_EVENTS_WITH_A_SCALER = _EVENTS | {Scaling}


class Driver(Listener):
    """A front end calls `begin`, runs the step, and calls `end` or `abort`. Each thread has a step of its own.

    In between, the driver listens to the loop, unless the front end does that and passes the events on.
    """

    def __init__(self, training: Training, options: Options) -> None:
        self.options = options
        self.findings: News[Finding] = News()
        self.results = Results(options.ignore)
        self.steps = 0
        self._training = training
        self._monitor = Monitor(options)
        self.spikes = self._monitor.spikes
        self.inquiries = Inquiries(options, self._monitor)
        self._policy = Policy(options, self._monitor, self.inquiries, self.results, self.findings)
        self.survivals = self._policy.survivals
        self._plans: weakref.WeakKeyDictionary[Training, Plan] = weakref.WeakKeyDictionary()
        self._on_purpose: weakref.WeakKeyDictionary[Training, OnPurpose] = weakref.WeakKeyDictionary()
        self._running: dict[int, Running] = {}
        self._announced: dict[int, tuple[Tracker, Guarded]] = {}

    # What a front end may ask

    @property
    def training(self) -> Training:
        return self._training

    @property
    def history(self) -> list[HistoryStep]:
        return list(self._monitor.history)

    @property
    def resumed_at(self) -> int:
        """Give the step that follows the history which was loaded, for a front end that has no count of its own."""
        return self._monitor.resumed_at

    def is_in_step(self) -> bool:
        return threading.get_ident() in self._running

    def is_stopped(self) -> bool:
        running = self._running.get(threading.get_ident())
        return running is not None and running.step.stopped

    def has_doubt(self) -> bool:
        """Tell whether the open step has bad gradients that the script may yet deal with."""
        running = self._running.get(threading.get_ident())
        return running is not None and running.step.has_doubt

    def has_losses(self) -> bool:
        """Tell whether the open step has losses that wait for an update."""
        running = self._running.get(threading.get_ident())
        return running is not None and running.step.has_losses

    def has_spoilt_weights(self) -> bool:
        """Look at weights that the script has been left to update with bad gradients. If so, the step is stopped."""
        running = self._running.get(threading.get_ident())
        if running is None or not running.step.has_doubt:
            return False
        with _torch.unwatched():
            running.step.look_at_weights()
        return running.step.stopped

    def holds_tensors(self) -> bool:
        return any(plan.holds_tensors for plan in list(self._plans.values()))

    def is_finite_so_far(self) -> bool:
        """Read the gradients and losses that the open step has accumulated."""
        return self._running[threading.get_ident()].step.is_finite_so_far()

    def numbers_to_share(self, device: torch.device) -> Tensor | None:
        running = self._running.get(threading.get_ident())
        return None if running is None else running.step.numbers_to_share(device)

    def index(self) -> ModelIndex:
        return self._plan().index

    def rerun_of(self, step: Step, arguments: Arguments, caption: Caption | None = None) -> Rerun:
        """Make the source of a step that is a function. It keeps copies of the arguments."""
        plan = self._plans.get(self._training)
        return Rerun(step, Inputs(arguments, plan.index if plan and plan.holds_tensors else self.index()), caption)

    # What is trained

    def attach(self, model: Any, optimizer: Any, scaler: Any) -> None:
        """Take the members of a front end that learns of them only when training begins."""
        old = self._training
        self._training = Training.of(model, optimizer, scaler or old.scaler, old.state, old.process_group)
        self._policy.note_new_weights()
        self._monitor.forget_weights()

    def add_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self._training = dataclasses.replace(self._training, scaler=scaler)

    def use(self, training: Training) -> None:
        """Go on with these members, also in the open step. It is for a front end that finds them as the loop runs."""
        self._training = training
        with paused():
            self._monitor.include(training)
            if (running := self._running.get(threading.get_ident())) is not None:
                running.step.include(self._subject(running.client))

    def release(self) -> None:
        """Let go of every tensor, so that what the script has deleted is freed. What has been learnt stays."""
        for plan in list(self._plans.values()):
            plan.release()
        self._monitor.release()

    def _plan(self) -> Plan:
        plan = self._plans.get(self._training)
        if plan is None or not plan.fits(self._training):
            plan = self._plans[self._training] = Plan(self._training.index())
        return plan

    def _subject(self, client: Client) -> Subject:
        training = self._training
        on_purpose = self._on_purpose.get(training)
        if on_purpose is None:
            on_purpose = self._on_purpose[training] = OnPurpose.at_first_sight(training, is_strict=client.is_strict)
        return Subject(training, self._plan(), on_purpose)

    def on_purpose(self) -> OnPurpose:
        """Give what is known to hold a NaN or Inf on purpose, for a replay outside any step."""
        return self._on_purpose.get(self._training) or OnPurpose()

    # A step

    @_torch.uncompiled
    def begin(
        self,
        source: Source,
        number: int | None = None,
        *,
        client: Client,
        micro_batches: int = 1,
        live: tuple[Step, Arguments] | None = None,
    ) -> None:
        """Open a step. `micro_batches` is by how many the front end divides its loss.

        `live` is the step's function with its own arguments, for `every_op` to name them.
        """
        _torch.leave_graph()
        thread = threading.get_ident()
        if thread in self._running:
            self.abort(None)
        if not client.relays_events and (tracker := current.tracker) is not None:
            self._announced[thread] = tracker, (event := Guarded(self))
            tracker.begin(event)
        with paused():
            running = self._running[thread] = self._new_step(source, self.steps if number is None else number, client)
        running.live = live
        self._monitor.begin_step(micro_batches)
        self.steps += 1
        if not client.relays_events:
            self.wants = _EVENTS if self._training.scaler is None else _EVENTS_WITH_A_SCALER
            running.subscription = Subscription(self)
            running.subscription.start()
        if self.options.every_op and live is not None:
            running.tracing = Tracing(self._training, *live, Blame(keeps_all=True), record=True)
            running.enter(contextlib.closing(running.tracing))
            running.enter(OperatorMode([CheckBeforeLaunch(), *running.tracing.observers], self._training.roots))

    def _new_step(self, source: Source, number: int, client: Client) -> Running:
        training, options = self._training, self.options
        began_damaged = False
        if self._policy.has_new_weights:
            self._on_purpose.pop(training, None)
        subject = self._subject(client)
        if self._policy.has_new_weights:
            found = damage.in_parameters(training, subject.on_purpose)
            began_damaged = bool(found or damage.in_optimizer_state(training, subject.on_purpose))
            self._monitor.begin(training, number, began_damaged)
            self._policy.note_weights_read()
        screen = self._monitor.screen if options.on_spike == "skip" or options.rollback is not None else None
        step = OpenStep(subject, source, number, client=client, options=options, results=self.results, screen=screen)
        return Running(step, client, began_damaged)

    def before(self, event: Event) -> None:
        running = self._running.get(threading.get_ident())
        if running is None:
            return
        if type(event) is Backward and event.trains and running.step.plan.may_update_on_the_devices_thread():
            running.enter(torch.autograd.set_multithreading_enabled(False))  # only this thread's events are heard
        if running.tracing is None:
            running.step.before(event)
        else:
            with _torch.unwatched():
                running.step.before(event)
        if running.step.stopped or running.step.survived is not None:
            self._act(running)

    def after(self, event: Event, result: Any) -> None:
        running = self._running.get(threading.get_ident())
        if running is None:
            return
        if running.tracing is None:
            running.step.after(event, result)
        else:
            with _torch.unwatched():
                running.step.after(event, result)
        if running.step.stopped or running.step.survived is not None:
            self._act(running)

    def name_loss(self, loss: Any) -> None:
        """Take the loss of the backward passes so far, from a client that `names_loss`. It must be one number."""
        running = self._running.get(threading.get_ident())
        if running is not None and isinstance(loss, Tensor) and loss.numel() == 1:
            with _torch.unwatched():
                running.step.name_loss(loss)

    def conclude(self) -> None:
        """End any doubt of the open step, since the loop is over. It may turn out to be stopped."""
        if (running := self._running.get(threading.get_ident())) is not None:
            with _torch.unwatched():
                running.step.conclude()
            self._explain_what_is_survived(running)

    def _act(self, running: Running) -> None:
        self._explain_what_is_survived(running)
        if running.step.stopped and running.client.on_stop is not None:
            running.client.on_stop()

    def _explain_what_is_survived(self, running: Running) -> None:
        if (survived := running.step.take_survived()) is not None:
            with paused(), _torch.unwatched():
                self._policy.survive(running, survived)

    @_torch.uncompiled
    def end(self, result: Any = None) -> bool:
        """Close the open step, if there is one. Return False if the run goes on without it, or raise."""
        _torch.leave_graph()
        running = self._leave()
        try:
            if running is None:
                return True
            with paused():
                return self._policy.after_step(running, running.step.close(result), self.steps)
        finally:
            self._finish(running)

    @_torch.uncompiled
    def abort(self, error: BaseException | None, *, can_skip: bool = False) -> bool:
        """Close the open step, if there is one, and explain `error` in a note on it. True if it is to be skipped."""
        _torch.leave_graph()
        running = self._leave()
        try:
            if running is None or error is None or raised.is_control_flow(error) or isinstance(error, NonFiniteError):
                return False
            with paused():
                return self._policy.after_error(running, error, can_skip=can_skip)
        finally:
            self._finish(running)

    def _leave(self) -> Running | None:
        """Stop listening. The step stays open until that is done, so that after a Ctrl-C in here `abort` finds it."""
        running = self._running.get(threading.get_ident())
        if running is not None:
            if running.blocks is not None:
                running.blocks.close()
            if running.subscription is not None:
                running.subscription.stop()
            del self._running[threading.get_ident()]
        return running

    def _finish(self, running: Running | None) -> None:
        """Give the loop back: to the script, and to a watch around this guard."""
        if running is not None:
            running.step.give_gradients_back()
        if self._announced and (announced := self._announced.pop(threading.get_ident(), None)) is not None:
            tracker, event = announced
            tracker.end(event, None)

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.steps} | self._policy.state_dict() | self._monitor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = operator.index(state["step"])
        self._policy.load_state_dict(state)
        self._monitor.load_state_dict(state)
