"""What follows from a step's verdict: the run goes on, skips the step, rolls back, or stops."""

import contextlib
import dataclasses
import logging
import operator
from collections.abc import Mapping
from typing import Any

from sapwood import _ranks, _signals, _torch
from sapwood._ranks import on_any
from sapwood._text import listed
from sapwood.guard.blame import raised
from sapwood.guard.explain import explain, is_everyday
from sapwood.guard.explain.evidence.handlers import will_be_caught
from sapwood.guard.finding import Finding, NonFiniteError, noted
from sapwood.guard.history.monitor import Monitor
from sapwood.guard.inquiries import Inquiries
from sapwood.guard.options import Options
from sapwood.guard.replay.doubts import is_really_fault
from sapwood.guard.running import Running
from sapwood.guard.step.client import Client
from sapwood.guard.step.open import OpenStep, Survived
from sapwood.guard.step.overflow import Overflows
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.results import Results
from sapwood.guard.step.verdict import Fault, Healthy, Overflow, Survival, Unclear
from sapwood.guard.survivals import Survivals

log = logging.getLogger("sapwood")


class Policy:
    """Applies `on_fault`, `max_skips` and `rollback` to each step that has ended, and has its faults explained."""

    def __init__(
        self, options: Options, monitor: Monitor, inquiries: Inquiries, results: Results, findings: list[Finding]
    ) -> None:
        self._options, self._monitor, self._inquiries = options, monitor, inquiries
        self._results, self._findings = results, findings
        self.survivals = Survivals()
        self.has_new_weights = True
        """Whether the weights have to be read before the next step: they are new, put back, or known to be damaged."""
        self._skips = 0
        self._overflows = Overflows()

    def note_new_weights(self) -> None:
        self.has_new_weights = True

    def note_weights_read(self) -> None:
        self.has_new_weights = False

    def after_step(self, running: Running, record: StepRecord, steps: int) -> bool:
        """Act on a step that has ended, the latest of `steps`. Return False if the run goes on without it, or raise."""
        if not isinstance(record.verdict, Healthy):
            record = self._resolved(record, running.client)
        verdict = record.verdict
        if isinstance(verdict, Fault):
            if (survival := self._survival_of(verdict, running.client)) is None:
                return self._fail(running, record, verdict)
            survived = record._replace(verdict=dataclasses.replace(verdict, survival=survival))
            self.survive(running, Survived(survived, record.snapshot if record.updates else None))
            return True
        if isinstance(verdict, Overflow):
            self._skips = 0
            self._monitor.write(record, "overflow")
            return True
        assert isinstance(verdict, Healthy)
        self._learn(running.step, record, verdict)
        if steps >= self._inquiries.usual.due:
            self._inquiries.note_usual(running, steps)
        diverged = self._monitor.note_finite(record)
        if diverged is not None and not self._rolls_back(record, diverged):
            raise NonFiniteError(self._findings[-1])
        return True

    def after_error(self, running: Running, error: BaseException, *, can_skip: bool) -> bool:
        """Explain an exception of the step's in a note on it. Return True if the step is skipped instead."""
        try:
            if is_everyday(error) and will_be_caught(error):
                return False
            may_read = not (raised.has_lost_the_device(error) or _torch.is_out_of_memory(error))
            record = running.step.abort(error, has_device=may_read)
            if isinstance(error, Exception):
                self._monitor.write(record, "failed")
            inquiry = self._inquiries.about(running, record)
            finding = explain(inquiry)
        except Exception as second:  # the user's exception matters more
            if _signals.came_from_a_handler(second):
                raise
            log.error("step %d raised, and the error could not be analysed: %r", running.step.number, second)
            return False
        if finding is None:
            return False
        if not finding.reproduced and finding.because is None:
            log.error("%s", finding)
            return False
        # Other ranks are in the middle of the step, so this one cannot leave it out.
        is_alone = running.step.group is None and not (running.step.plan.index.replicated and _ranks.world_size() > 1)
        can_skip = can_skip and inquiry.has_undone and is_alone and not isinstance(error, SystemExit)
        if can_skip:
            finding = self._monitor.with_trial(record, finding)
        if can_skip and (self._options.on_fault == "skip" or self._needs_rollback(finding)):
            if self._goes_on(record, finding):
                return True
        else:
            self._findings.append(finding)
        error.add_note(f"\nSapwood: {self._findings[-1]}")
        if isinstance(error, SystemExit):  # whose notes Python does not print
            log.error("%s", finding)
        return False

    def survive(self, running: Running, survived: Survived) -> None:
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
                finding = explain(self._inquiries.about(running, record))
        self.survivals.note(record.training, fault, was_explained=is_due)
        if finding is not None:
            self._findings.append(finding)
            if record.group is None or finding.rank == _ranks.rank():
                log.warning("Sapwood: %s", finding)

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
        if self._options.on_fault == "warn":
            return Survival.WARNED
        if fault.is_fatal or self._options.stops_at_once(is_strict=client.is_strict):
            return None
        return Survival.SCALER if fault.overflowed else Survival.WEIGHTS_FINITE

    def _learn(self, step: OpenStep, record: StepRecord, verdict: Healthy) -> None:
        step.plan.learn(record.start, step.written, bool(record.updates) or not record.training.optimizers)
        if record.training.scaler is not None:
            self._overflows.note_healthy(record)
        if not verdict.accumulated:  # such a window may never reach its update
            self._skips = 0
        names = [metric.name for metric in verdict.metrics if metric.name not in self._results.metrics]
        if names:
            self._results.metrics.update(names)
            log.warning(
                "step %d: %s in the result is NaN or Inf. It is not the loss, so it is ignored from now on.",
                record.number,
                listed([name or "the value" for name in names], 4),
            )

    # Faults that cost a step

    def _fail(self, running: Running, record: StepRecord, fault: Fault) -> bool:
        """Undo and explain a step. Return False if the run goes on without it, and raise if not."""
        live = None
        if running.tracing is not None and not fault.overflowed:
            live = running.tracing.trace(record.damaged)
        self._monitor.write(record, "failed")
        finding = explain(self._inquiries.about(running, record, live))
        assert finding is not None
        if not self._goes_on(record, self._monitor.with_trial(record, finding)):
            raise NonFiniteError(self._findings[-1])
        return False

    def _needs_rollback(self, finding: Finding) -> bool:
        is_lost = finding.weights == "damaged" or finding.diverged_since is not None
        is_stuck = self._options.on_fault != "raise" and self._skips >= self._options.max_skips
        return self._options.rollback is not None and (is_lost or is_stuck)

    def _rolls_back(self, record: StepRecord, finding: Finding) -> bool:
        finding, goes_on = self._monitor.roll_back(record, finding)
        self._findings.append(finding)
        self._skips, self.has_new_weights = 0, True
        if goes_on:
            log.warning("rolled back: %s", finding)
        return goes_on

    def _goes_on(self, record: StepRecord, finding: Finding) -> bool:
        """Record a fault, and say whether the run goes on."""
        if self._needs_rollback(finding):
            return self._rolls_back(record, finding)
        self._skips += 1
        self.has_new_weights = finding.weights == "damaged"
        limit = self._options.max_skips
        goes_on = self._options.on_fault != "raise"
        if goes_on and finding.weights == "damaged":
            finding = noted(finding, "a step that leaves the weights damaged cannot be skipped")
            goes_on = False
        elif goes_on and self._skips > limit:
            finding = noted(finding, f"this is fault {self._skips} in a row, and max_skips is {limit}")
            goes_on = False
        self._findings.append(finding)
        if goes_on:
            log.warning("skipped: %s", finding)
        return goes_on

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {
            "skips": self._skips,
            "overflows": self._overflows.state_dict(),
            "metrics": sorted(self._results.metrics),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._skips = operator.index(state["skips"])
        self._overflows = Overflows(**state.get("overflows", {}))
        self._results.metrics = set(state.get("metrics", ()))
        self.has_new_weights = True
