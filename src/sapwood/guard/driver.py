"""Begins, ends and aborts guarded steps for any client, and acts on their verdicts."""

import contextlib
import dataclasses
import functools
import logging
import operator
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._loop.index import ModelIndex, gradients_of
from sapwood._loop.training import Training
from sapwood._observe.mode import Watcher
from sapwood._ranks import on_any, world_size
from sapwood._text import listed
from sapwood.guard.blame import raised
from sapwood.guard.blame.trace import Trace, Tracing
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.core.write import CoreDirectory
from sapwood.guard.diagnose import LOST_DEVICE, Diagnosis
from sapwood.guard.finding import Finding, NonFiniteError, noted
from sapwood.guard.history.monitor import Monitor
from sapwood.guard.options import Options
from sapwood.guard.replay.doubts import is_really_fault
from sapwood.guard.replay.limits import CheckBeforeLaunch
from sapwood.guard.step import damage
from sapwood.guard.step.call import GuardedCall
from sapwood.guard.step.inputs import Arguments, Caption, Inputs, Rerun, Source, Step
from sapwood.guard.step.overflow import Overflows
from sapwood.guard.step.plan import Plan
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.results import Results
from sapwood.guard.step.verdict import Fault, Healthy, Overflow, Unclear

log = logging.getLogger("sapwood")


@dataclass
class _Open:
    """A thread's call that has begun."""

    call: GuardedCall
    unwinds: bool
    began_damaged: bool
    tracing: Tracing | None = None
    watching: contextlib.ExitStack | None = None

    def enter(self, block: contextlib.AbstractContextManager[Any]) -> None:
        """Stay in `block` until the call is left."""
        self.watching = self.watching or contextlib.ExitStack()
        self.watching.enter_context(block)


class Driver:
    """A client calls `begin`, runs the step, and calls `end` or `abort`. Each thread has a call of its own."""

    def __init__(self, training: Training, options: Options) -> None:
        self.training, self.options = training, options
        self.findings: list[Finding] = []
        self.results = Results(options.ignore)
        self.steps = self.updates = 0
        self._skips = 0
        self.monitor = Monitor(options)
        self._cores = None
        if options.core_dir is not None:
            path = os.fspath(options.core_dir)
            self._cores = CoreDirectory(path, options.keep, options.core_weights, self.monitor.stored_history)
        self._overflows = Overflows()
        self._plan: Plan | None = None
        self._weights_read = False
        self._open: dict[int, _Open] = {}

    @property
    def call(self) -> GuardedCall | None:
        """This thread's open call."""
        opened = self._open.get(threading.get_ident())
        return None if opened is None else opened.call

    def attach(self, model: Any, optimizer: Any, scaler: Any) -> None:
        """For a client that learns of its model only when training begins."""
        old = self.training
        self.training = Training.of(model, optimizer, scaler or old.scaler, old.state, old.process_group)
        self._plan, self._weights_read = None, False
        self.monitor.forget_weights()

    def rerun_of(self, step: Step, arguments: Arguments, caption: Caption | None = None) -> Rerun:
        """The source of a step that is a function. It keeps copies of the arguments."""
        return Rerun(step, Inputs(arguments, self._plan.index if self._plan else self.index()), caption)

    def index(self) -> ModelIndex:
        return self._current_plan().index

    @_torch.uncompiled
    def begin(
        self,
        source: Source,
        number: int | None = None,
        *,
        on_stop: Callable[[], None] | None = None,
        top: FrameType | None = None,
        live: tuple[Step, Arguments] | None = None,
    ) -> GuardedCall:
        """Open a call. Bad gradients are dropped before the update, unless `on_stop` raises.

        `top` is the frame that calls the step. `live` is the step and its own arguments, for `every_op` to name them.
        """
        self._leave()
        training, options, plan = self.training, self.options, self._current_plan()
        began_damaged, number = False, self.steps if number is None else number
        if not self._weights_read:
            training.on_purpose = damage.on_purpose(training)
            began_damaged = bool(damage.in_parameters(training) or damage.in_optimizer_state(training))
            self.monitor.begin(training, number, began_damaged)
        traces = options.every_op and live is not None
        call = GuardedCall(
            training, plan, self.results, source, number, keep_weights=options.snapshot, on_stop=on_stop, top=top,
            watched=traces,
        )  # fmt: skip
        if options.on_spike == "skip" or options.rollback is not None:
            call.gate.screen, call.measurer.needs_loss = self.monitor.screen, options.on_spike == "skip"
        opened = _Open(call, on_stop is not None, began_damaged)
        self._open[threading.get_ident()] = opened
        self.steps, self._weights_read = self.steps + 1, True
        call.open()
        if training.scaler is not None:
            opened.enter(self._overflows.watching(training.scaler))
        if traces and live is not None:
            opened.tracing = Tracing(training, *live, Blame(keeps_all=True), record=True)
            opened.enter(contextlib.closing(opened.tracing))
            opened.enter(Watcher([CheckBeforeLaunch(), *opened.tracing.observers], training.roots))
        return call

    def include(self) -> None:
        """Take in what a client has added to `training`, also for the open call."""
        self._plan = None
        self.training.on_purpose |= damage.on_purpose(self.training)
        self.monitor.include(self.training)
        if (call := self.call) is not None:
            call.include(self._current_plan())

    @_torch.uncompiled
    def end(self, result: Any = None) -> bool:
        """Close the open call, if there is one. It was healthy (True) or is skipped (False), or this raises."""
        if (opened := self._leave()) is None:
            return True
        record = opened.call.close(result)
        verdict = record.verdict if isinstance(record.verdict, Healthy) else self._resolved(record)
        if isinstance(verdict, Fault):
            live = None
            if opened.tracing is not None and not verdict.overflowed:
                live = opened.tracing.trace(record.damaged)
            self.monitor.write(record, "failed")
            finding = self._diagnosis(opened, record, verdict, live).of_damage()
            if not self._goes_on(record, self.monitor.with_trial(record, finding)):
                raise NonFiniteError(self.findings[-1])
            return False
        self.updates += len(record.updates)
        if isinstance(verdict, Healthy):
            plan = opened.call.gate.plan
            plan.learn(record.start, bool(record.updates) or not self.training.optimizers)
            if opened.call.written:  # a codebook that is trained too
                plan.kept = list({id(p): p for p in (*plan.kept, *opened.call.written)}.values())
            if self.training.scaler is not None:
                self._overflows.note_healthy(record)
            if verdict.metrics:
                self._note_metrics(record, verdict)
        if not (isinstance(verdict, Healthy) and verdict.accumulated):  # such a window may never reach its update
            self._skips = 0
        if isinstance(verdict, Overflow):
            self.monitor.write(record, "overflow")
            return True
        if record.group is not opened.call.gate.group:  # the ranks had agreed before the update, and go on together
            record = record._replace(group=opened.call.gate.group)
        if (diverged := self.monitor.note_finite(record)) is not None and not self._rolls_back(record, diverged):
            raise NonFiniteError(self.findings[-1])
        return True

    @_torch.uncompiled
    def abort(self, error: BaseException | None, *, can_skip: bool = False) -> bool:
        """Close the open call, if there is one, and explain `error` in a note on it. True if it is to be skipped."""
        opened = self._leave()
        if opened is None or error is None or raised.is_control_flow(error) or isinstance(error, NonFiniteError):
            return False
        if raised.has_lost_the_device(error):
            error.add_note(LOST_DEVICE)
            return False
        try:
            record = opened.call.abort(error)
            assert isinstance(record.verdict, Fault)
            found = damage.in_gradients(self.training, gradients_of(opened.call.gate.plan.index.parameters))
            fault = dataclasses.replace(record.verdict, damage=tuple(found))
            del found
            dump = self.options.dump_errors and self._cores is not None and isinstance(error, Exception)
            if isinstance(error, Exception):
                self.monitor.write(record, "failed")
            outcome = self._diagnosis(opened, record, fault).of_error(dump=dump)
        except Exception as second:  # the user's exception matters more
            log.error("step %d raised, and could not be looked into: %r", opened.call.number, second)
            return False
        if outcome is None:
            return False
        finding, is_non_finite = outcome
        if not finding.reproduced:
            log.error("%s", finding)
            return False
        # Other ranks are in the middle of the step, so this one cannot leave it out.
        is_alone = opened.call.gate.group is None and not (opened.call.gate.plan.index.replicated and world_size() > 1)
        can_skip &= is_non_finite and is_alone and not isinstance(error, SystemExit)
        finding = self.monitor.with_trial(record, finding) if can_skip else finding
        if can_skip and (self.options.on_fault == "skip" or self._needs_rollback(finding)):
            if self._goes_on(record, finding):
                return True
        else:
            self.findings.append(finding)
        error.add_note(f"\nSapwood: {self.findings[-1]}")
        if isinstance(error, SystemExit):  # whose notes Python does not print
            log.error("%s", finding)
        return False

    def note_loss(self, loss: Tensor) -> None:
        """Tell the open call what a backward pass begins from, so that it is read before the update."""
        if (call := self.call) is not None:
            call.measurer.losses.append(loss.detach())

    def note_norm(self, norm: Tensor) -> None:
        """Tell the open call the gradients' norm before clipping. It is read with them, before the next update."""
        if (call := self.call) is not None:
            call.measurer.unclipped = norm.detach()

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.steps,
            "skips": self._skips,
            "overflows": self._overflows.state_dict(),
            "metrics": sorted(self.results.metrics),
        } | self.monitor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self._skips = operator.index(state["step"]), operator.index(state["skips"])
        self._overflows = Overflows(**state.get("overflows", {}))
        self.results.metrics = set(state.get("metrics", ()))
        self.monitor.load_state_dict(state)
        self._weights_read = False

    def _current_plan(self) -> Plan:
        if self._plan is None or not self._plan.index.is_current():
            self._plan = Plan(self.training.index())
        return self._plan

    @_torch.uncompiled
    def _leave(self) -> _Open | None:
        """The call stays open until its hooks are gone, so that after a Ctrl-C in here `abort` still finds it."""
        _torch.leave_graph()
        opened = self._open.get(threading.get_ident())
        if opened is not None:
            if opened.watching is not None:
                opened.watching.close()
            opened.call.leave()
            del self._open[threading.get_ident()]
        return opened

    def _diagnosis(self, opened: _Open, record: StepRecord, fault: Fault, live: Trace | None = None) -> Diagnosis:
        unwound = fault.error is not None or (opened.unwinds and fault.stopped)
        return Diagnosis(
            record,
            fault,
            self._cores,
            unwound,
            opened.began_damaged,
            live,
            functools.partial(self.monitor.with_history, self.training),
        )

    def _resolved(self, record: StepRecord) -> Healthy | Overflow | Fault:
        """The verdict, with a replay where only that can tell whether the step was healthy."""
        verdict = record.verdict
        if isinstance(verdict, Unclear):
            if is_really_fault(record):
                return Fault(verdict.damage, overflowed=verdict.overflowed)
            return Healthy(metrics=tuple(d for d in verdict.damage if d.kind == "result"))
        if isinstance(verdict, Overflow):
            overflows = self._overflows
            is_sure, is_doubtful = on_any(
                record.group, overflows.has_bad_loss(), overflows.is_doubtful(verdict, record.loss)
            )
            if is_fault := is_sure or (is_really_fault(record) if is_doubtful else None):
                return Fault(verdict.damage, overflowed=True)
            if is_fault is not None:
                overflows.note_routine(verdict)
        return verdict

    def _note_metrics(self, record: StepRecord, verdict: Healthy) -> None:
        if names := [metric.name for metric in verdict.metrics if metric.name not in self.results.metrics]:
            self.results.metrics.update(names)
            log.warning(
                "step %d: %s in the result is NaN or Inf, and is no loss. That is no fault, and is not said again.",
                record.number,
                listed([name or "the value" for name in names], 4),
            )

    def _needs_rollback(self, finding: Finding) -> bool:
        is_lost = finding.weights == "damaged" or finding.diverged_since is not None
        is_stuck = self.options.on_fault != "raise" and self._skips >= self.options.max_skips
        return self.options.rollback is not None and (is_lost or is_stuck)

    def _rolls_back(self, record: StepRecord, finding: Finding) -> bool:
        finding, goes_on = self.monitor.roll_back(record, finding)
        self.findings.append(finding)
        self._skips, self._weights_read = 0, False
        if goes_on:
            log.warning("rolled back: %s", finding)
        return goes_on

    def _goes_on(self, record: StepRecord, finding: Finding) -> bool:
        """Record a fault, and say whether the run goes on."""
        if self._needs_rollback(finding):
            return self._rolls_back(record, finding)
        self._skips += 1
        self._weights_read = finding.weights != "damaged"
        limit, goes_on = self.options.max_skips, self.options.on_fault != "raise"
        if goes_on and finding.weights == "damaged":
            finding, goes_on = noted(finding, "a step that leaves the weights damaged cannot be skipped"), False
        elif goes_on and self._skips > limit:
            finding, goes_on = noted(finding, f"this is fault {self._skips} in a row, and max_skips is {limit}"), False
        self.findings.append(finding)
        if goes_on:
            log.warning("skipped: %s", finding)
        return goes_on
