"""Begins, ends and aborts guarded steps for any front end, and acts on their verdicts."""

import contextlib
import dataclasses
import functools
import logging
import operator
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood import _ranks, _signals, _torch
from sapwood._loop.events import Backward, Clip, Event, Guarded, Listener, Scaling, Update
from sapwood._loop.index import ModelIndex
from sapwood._loop.listeners import Subscription, paused
from sapwood._loop.tracker import Tracker, current
from sapwood._loop.training import Training
from sapwood._observe.mode import OperatorMode
from sapwood._ranks import on_any
from sapwood._text import listed
from sapwood.guard.blame import raised
from sapwood.guard.blame.trace import Trace, Tracing
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.core.write import CoreDirectory
from sapwood.guard.explain import Failure, Inquiry, explain, is_everyday
from sapwood.guard.explain.evidence.handlers import will_be_caught
from sapwood.guard.explain.evidence.usual import Usual
from sapwood.guard.explain.evidence.witness import Witness
from sapwood.guard.finding import Finding, NonFiniteError, noted
from sapwood.guard.history.monitor import Monitor
from sapwood.guard.history.steps import Step as HistoryStep
from sapwood.guard.news import News
from sapwood.guard.options import Options
from sapwood.guard.replay.doubts import is_really_fault
from sapwood.guard.replay.limits import CheckBeforeLaunch
from sapwood.guard.step import damage
from sapwood.guard.step.client import Client
from sapwood.guard.step.damage import OnPurpose
from sapwood.guard.step.inputs import Arguments, Caption, Inputs, Rerun, Source, Step
from sapwood.guard.step.open import OpenStep, Survived
from sapwood.guard.step.overflow import Overflows
from sapwood.guard.step.plan import Plan
from sapwood.guard.step.progress import Subject
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.results import Results
from sapwood.guard.step.verdict import Fault, Healthy, Overflow, Survival, Unclear
from sapwood.guard.survivals import Survivals

log = logging.getLogger("sapwood")

_EVENTS = frozenset({Backward, Clip, Update})
_EVENTS_WITH_A_SCALER = _EVENTS | {Scaling}


@dataclass(slots=True)
class _Open:
    """A thread's step that has begun, with what has to be taken down when it ends."""

    step: OpenStep
    client: Client
    began_damaged: bool
    live: tuple[Step, Arguments] | None = None
    subscription: Subscription | None = None
    tracing: Tracing | None = None
    blocks: contextlib.ExitStack | None = None
    """What the step runs inside: the live trace, or a backward pass that has to stay on this thread."""

    def enter(self, block: contextlib.AbstractContextManager[Any]) -> None:
        self.blocks = self.blocks or contextlib.ExitStack()
        self.blocks.enter_context(block)


class Driver(Listener):
    """A front end calls `begin`, runs the step, and calls `end` or `abort`. Each thread has a step of its own.

    In between, the driver listens to the loop, unless the front end does that and passes the events on.
    """

    def __init__(self, training: Training, options: Options) -> None:
        self.options = options
        self.findings: News[Finding] = News()
        self.results = Results(options.ignore)
        self.survivals = Survivals()
        self.steps = 0
        self.witness: Witness | None = None
        """That of a front end whose steps are no functions."""
        self._usual = Usual()
        self._training = training
        self._monitor = Monitor(options)
        self.spikes = self._monitor.spikes
        self._skips = 0
        self._cores = None
        if options.core_dir is not None:
            path = os.fspath(options.core_dir)
            self._cores = CoreDirectory(path, options.keep, options.core_weights, self._monitor.stored_history)
        self._overflows = Overflows()
        self._plans: weakref.WeakKeyDictionary[Training, Plan] = weakref.WeakKeyDictionary()
        self._on_purpose: weakref.WeakKeyDictionary[Training, OnPurpose] = weakref.WeakKeyDictionary()
        self._has_new_weights = True
        self._open: dict[int, _Open] = {}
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
        return threading.get_ident() in self._open

    def is_stopped(self) -> bool:
        opened = self._open.get(threading.get_ident())
        return opened is not None and opened.step.stopped

    def has_doubt(self) -> bool:
        """Tell whether the open step has bad gradients that the script may yet deal with."""
        opened = self._open.get(threading.get_ident())
        return opened is not None and opened.step.has_doubt

    def has_losses(self) -> bool:
        """Tell whether the open step has losses that wait for an update."""
        opened = self._open.get(threading.get_ident())
        return opened is not None and opened.step.has_losses

    def has_spoilt_weights(self) -> bool:
        """Look at weights that the script has been left to update with bad gradients. If so, the step is stopped."""
        opened = self._open.get(threading.get_ident())
        if opened is None or not opened.step.has_doubt:
            return False
        with _torch.unwatched():
            opened.step.look_at_weights()
        return opened.step.stopped

    def holds_tensors(self) -> bool:
        return any(plan.holds_tensors for plan in list(self._plans.values()))

    def is_finite_so_far(self) -> bool:
        """Read the gradients and losses that the open step has accumulated."""
        return self._open[threading.get_ident()].step.is_finite_so_far()

    def numbers_to_share(self, device: torch.device) -> Tensor | None:
        opened = self._open.get(threading.get_ident())
        return None if opened is None else opened.step.numbers_to_share(device)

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
        self._has_new_weights = True
        self._monitor.forget_weights()

    def add_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self._training = dataclasses.replace(self._training, scaler=scaler)

    def use(self, training: Training) -> None:
        """Go on with these members, also in the open step. It is for a front end that finds them as the loop runs."""
        self._training = training
        with paused():
            self._monitor.include(training)
            if (opened := self._open.get(threading.get_ident())) is not None:
                opened.step.include(self._subject(opened.client))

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
        if thread in self._open:
            self.abort(None)
        if not client.relays_events and (tracker := current.tracker) is not None:
            self._announced[thread] = tracker, (event := Guarded(self))
            tracker.begin(event)
        with paused():
            opened = self._open[thread] = self._new_step(source, self.steps if number is None else number, client)
        opened.live = live
        self._monitor.begin_step(micro_batches)
        self.steps += 1
        if not client.relays_events:
            self.wants = _EVENTS if self._training.scaler is None else _EVENTS_WITH_A_SCALER
            opened.subscription = Subscription(self)
            opened.subscription.start()
        if self.options.every_op and live is not None:
            opened.tracing = Tracing(self._training, *live, Blame(keeps_all=True), record=True)
            opened.enter(contextlib.closing(opened.tracing))
            opened.enter(OperatorMode([CheckBeforeLaunch(), *opened.tracing.observers], self._training.roots))

    def _new_step(self, source: Source, number: int, client: Client) -> _Open:
        training, options = self._training, self.options
        began_damaged = False
        if self._has_new_weights:
            self._on_purpose.pop(training, None)
        subject = self._subject(client)
        if self._has_new_weights:
            found = damage.in_parameters(training, subject.on_purpose)
            began_damaged = bool(found or damage.in_optimizer_state(training, subject.on_purpose))
            self._monitor.begin(training, number, began_damaged)
            self._has_new_weights = False
        screen = self._monitor.screen if options.on_spike == "skip" or options.rollback is not None else None
        step = OpenStep(subject, source, number, client=client, options=options, results=self.results, screen=screen)
        return _Open(step, client, began_damaged)

    def before(self, event: Event) -> None:
        opened = self._open.get(threading.get_ident())
        if opened is None:
            return
        if type(event) is Backward and event.trains and opened.step.plan.may_update_on_the_devices_thread():
            opened.enter(torch.autograd.set_multithreading_enabled(False))  # only this thread's events are heard
        if opened.tracing is None:
            opened.step.before(event)
        else:
            with _torch.unwatched():
                opened.step.before(event)
        if opened.step.stopped or opened.step.survived is not None:
            self._act(opened)

    def after(self, event: Event, result: Any) -> None:
        opened = self._open.get(threading.get_ident())
        if opened is None:
            return
        if opened.tracing is None:
            opened.step.after(event, result)
        else:
            with _torch.unwatched():
                opened.step.after(event, result)
        if opened.step.stopped or opened.step.survived is not None:
            self._act(opened)

    def name_loss(self, loss: Any) -> None:
        """Take the loss of the backward passes so far, from a client that `names_loss`. It must be one number."""
        opened = self._open.get(threading.get_ident())
        if opened is not None and isinstance(loss, Tensor) and loss.numel() == 1:
            with _torch.unwatched():
                opened.step.name_loss(loss)

    def conclude(self) -> None:
        """End any doubt of the open step, since the loop is over. It may turn out to be stopped."""
        if (opened := self._open.get(threading.get_ident())) is not None:
            with _torch.unwatched():
                opened.step.conclude()
            self._explain_what_is_survived(opened)

    def _act(self, opened: _Open) -> None:
        self._explain_what_is_survived(opened)
        if opened.step.stopped and opened.client.on_stop is not None:
            opened.client.on_stop()

    def _explain_what_is_survived(self, opened: _Open) -> None:
        if (survived := opened.step.take_survived()) is not None:
            with paused(), _torch.unwatched():
                self._survive(opened, survived)

    @_torch.uncompiled
    def end(self, result: Any = None) -> bool:
        """Close the open step, if there is one. Return False if the run goes on without it, or raise."""
        _torch.leave_graph()
        opened = self._leave()
        try:
            if opened is None:
                return True
            with paused():
                return self._end(opened, opened.step.close(result))
        finally:
            self._finish(opened)

    def _end(self, opened: _Open, record: StepRecord) -> bool:
        if not isinstance(record.verdict, Healthy):
            record = self._resolved(record, opened.client)
        verdict = record.verdict
        if isinstance(verdict, Fault):
            if (survival := self._survival_of(verdict, opened.client)) is None:
                return self._fail(opened, record, verdict)
            survived = record._replace(verdict=dataclasses.replace(verdict, survival=survival))
            self._survive(opened, Survived(survived, record.snapshot if record.updates else None))
            return True
        if isinstance(verdict, Overflow):
            self._skips = 0
            self._monitor.write(record, "overflow")
            return True
        assert isinstance(verdict, Healthy)
        self._learn(opened.step, record, verdict)
        if self.steps >= self._usual.due:
            with _signals.errors_ignored():
                self._usual.note(self._witness(opened), self.steps)
        diverged = self._monitor.note_finite(record)
        if diverged is not None and not self._rolls_back(record, diverged):
            raise NonFiniteError(self.findings[-1])
        return True

    @_torch.uncompiled
    def abort(self, error: BaseException | None, *, can_skip: bool = False) -> bool:
        """Close the open step, if there is one, and explain `error` in a note on it. True if it is to be skipped."""
        _torch.leave_graph()
        opened = self._leave()
        try:
            if opened is None or error is None or raised.is_control_flow(error) or isinstance(error, NonFiniteError):
                return False
            with paused():
                return self._abort(opened, error, can_skip=can_skip)
        finally:
            self._finish(opened)

    def _abort(self, opened: _Open, error: BaseException, *, can_skip: bool) -> bool:
        try:
            if is_everyday(error) and will_be_caught(error):
                return False
            may_read = not (raised.has_lost_the_device(error) or _torch.is_out_of_memory(error))
            record = opened.step.abort(error, has_device=may_read)
            if isinstance(error, Exception):
                self._monitor.write(record, "failed")
            inquiry = Inquiry(self._failure(opened, record))
            finding = explain(inquiry)
        except Exception as second:  # the user's exception matters more
            if _signals.came_from_a_handler(second):
                raise
            log.error("step %d raised, and could not be looked into: %r", opened.step.number, second)
            return False
        if finding is None:
            return False
        if not finding.reproduced and finding.because is None:
            log.error("%s", finding)
            return False
        # Other ranks are in the middle of the step, so this one cannot leave it out.
        is_alone = opened.step.group is None and not (opened.step.plan.index.replicated and _ranks.world_size() > 1)
        can_skip = can_skip and inquiry.has_undone and is_alone and not isinstance(error, SystemExit)
        if can_skip:
            finding = self._monitor.with_trial(record, finding)
        if can_skip and (self.options.on_fault == "skip" or self._needs_rollback(finding)):
            if self._goes_on(record, finding):
                return True
        else:
            self.findings.append(finding)
        error.add_note(f"\nSapwood: {self.findings[-1]}")
        if isinstance(error, SystemExit):  # whose notes Python does not print
            log.error("%s", finding)
        return False

    def _leave(self) -> _Open | None:
        """Stop listening. The step stays open until that is done, so that after a Ctrl-C in here `abort` finds it."""
        opened = self._open.get(threading.get_ident())
        if opened is not None:
            if opened.blocks is not None:
                opened.blocks.close()
            if opened.subscription is not None:
                opened.subscription.stop()
            del self._open[threading.get_ident()]
        return opened

    def _finish(self, opened: _Open | None) -> None:
        """Give the loop back: to the script, and to a watch around this guard."""
        if opened is not None:
            opened.step.give_gradients_back()
        if self._announced and (announced := self._announced.pop(threading.get_ident(), None)) is not None:
            tracker, event = announced
            tracker.end(event, None)

    # Verdicts

    def _resolved(self, record: StepRecord, client: Client) -> StepRecord:
        """Settle the verdict by a replay, where only that can tell whether the step was healthy."""
        verdict = record.verdict
        if isinstance(verdict, Unclear):
            if is_really_fault(record):
                return record._replace(verdict=Fault(verdict.damage, overflowed=verdict.overflowed))
            # The models did not write these buffers, so the script has, as it does a metric.
            record.on_purpose.stored.update(each.name for each in verdict.damage if each.kind == "buffer")
            return record._replace(verdict=Healthy(metrics=tuple(d for d in verdict.damage if d.kind == "result")))
        if isinstance(verdict, Overflow):
            return self._resolved_overflow(record, verdict, client)
        return record

    def _resolved_overflow(self, record: StepRecord, overflow: Overflow, client: Client) -> StepRecord:
        fault = Fault(overflow.damage, overflowed=True)
        survival = self._survival_of(fault, client)
        if survival is not None and not self.survivals.is_due(record.training, survival):
            return record  # whichever it is, the run goes on and nothing more is said
        is_doubtful = self._overflows.is_doubtful(overflow, record)
        if is_doubtful:
            record = record.together("overflow")
        if not on_any(record.group, is_doubtful)[0]:
            return record
        is_fault = is_really_fault(record)
        if is_fault:
            return record._replace(verdict=fault)
        if is_fault is not None:
            self._overflows.note_routine(overflow, record)
        return record

    def _survival_of(self, fault: Fault, client: Client) -> Survival | None:
        """Say why the run may go on from a fault as it is, or None if the step has to be undone."""
        if self.options.on_fault == "warn":
            return Survival.WARNED
        if fault.is_fatal or self.options.stops_at_once(is_strict=client.is_strict):
            return None
        return Survival.SCALER if fault.overflowed else Survival.WEIGHTS_FINITE

    def _learn(self, step: OpenStep, record: StepRecord, verdict: Healthy) -> None:
        step.plan.learn(record.start, step.written, bool(record.updates) or not record.training.optimizers)
        if record.training.scaler is not None:
            self._overflows.note_healthy(record)
        if not verdict.accumulated:  # such a window may never reach its update
            self._skips = 0
        names = [metric.name for metric in verdict.metrics if metric.name not in self.results.metrics]
        if names:
            self.results.metrics.update(names)
            log.warning(
                "step %d: %s in the result is NaN or Inf, and is no loss. That is no fault, and is not said again.",
                record.number,
                listed([name or "the value" for name in names], 4),
            )

    # Faults

    def _failure(self, opened: _Open, record: StepRecord, live: Trace | None = None) -> Failure:
        fault = record.verdict
        assert isinstance(fault, Fault)
        return Failure(
            record=record,
            fault=fault,
            cores=self._cores,
            with_history=functools.partial(self._monitor.with_history, record.training),
            was_cut_short=fault.error is not None or (fault.stopped and opened.client.on_stop is not None),
            began_damaged=opened.began_damaged,
            live=live,
            may_undo=self.options.on_fault != "warn",
            dumps_errors=self.options.dump_errors,
            history=self._monitor.history,
            witness=self._witness(opened),
            usual=self._usual,
        )

    def _witness(self, opened: _Open) -> Witness:
        return self.witness or Witness(opened.step.source, opened.live)

    def _survive(self, opened: _Open, survived: Survived) -> None:
        """Explain a fault that the run goes on from, unless one like it has been explained. Nothing is changed."""
        record, fault = survived.record, survived.record.verdict
        assert isinstance(fault, Fault) and fault.survival is not None
        self._monitor.write(record, "failed")
        finding = None
        is_due = self.survivals.is_due(record.training, fault.survival)
        if record.group is not None or is_due:
            record = record.together("survived")
            (is_due,) = on_any(record.group, is_due)
        if is_due:
            weights = contextlib.nullcontext() if survived.weights is None else survived.weights.in_place()
            with _signals.signals_held(), weights:
                finding = explain(Inquiry(self._failure(opened, record)))
        self.survivals.note(record.training, fault, was_explained=is_due)
        if finding is not None:
            self.findings.append(finding)
            if record.group is None or finding.rank == _ranks.rank():
                log.warning("Sapwood: %s", finding)

    def _fail(self, opened: _Open, record: StepRecord, fault: Fault) -> bool:
        """Undo and explain a step. Return False if the run goes on without it, and raise if not."""
        live = None
        if opened.tracing is not None and not fault.overflowed:
            live = opened.tracing.trace(record.damaged)
        self._monitor.write(record, "failed")
        finding = explain(Inquiry(self._failure(opened, record, live)))
        assert finding is not None
        if not self._goes_on(record, self._monitor.with_trial(record, finding)):
            raise NonFiniteError(self.findings[-1])
        return False

    def _needs_rollback(self, finding: Finding) -> bool:
        is_lost = finding.weights == "damaged" or finding.diverged_since is not None
        is_stuck = self.options.on_fault != "raise" and self._skips >= self.options.max_skips
        return self.options.rollback is not None and (is_lost or is_stuck)

    def _rolls_back(self, record: StepRecord, finding: Finding) -> bool:
        finding, goes_on = self._monitor.roll_back(record, finding)
        self.findings.append(finding)
        self._skips, self._has_new_weights = 0, True
        if goes_on:
            log.warning("rolled back: %s", finding)
        return goes_on

    def _goes_on(self, record: StepRecord, finding: Finding) -> bool:
        """Record a fault, and say whether the run goes on."""
        if self._needs_rollback(finding):
            return self._rolls_back(record, finding)
        self._skips += 1
        self._has_new_weights = finding.weights == "damaged"
        limit = self.options.max_skips
        goes_on = self.options.on_fault != "raise"
        if goes_on and finding.weights == "damaged":
            finding = noted(finding, "a step that leaves the weights damaged cannot be skipped")
            goes_on = False
        elif goes_on and self._skips > limit:
            finding = noted(finding, f"this is fault {self._skips} in a row, and max_skips is {limit}")
            goes_on = False
        self.findings.append(finding)
        if goes_on:
            log.warning("skipped: %s", finding)
        return goes_on

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps,
            "skips": self._skips,
            "overflows": self._overflows.state_dict(),
            "metrics": sorted(self.results.metrics),
        } | self._monitor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self._skips = operator.index(state["step"]), operator.index(state["skips"])
        self._overflows = Overflows(**state.get("overflows", {}))
        self.results.metrics = set(state.get("metrics", ()))
        self._monitor.load_state_dict(state)
        self._has_new_weights = True
