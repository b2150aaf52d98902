"""Follows a run from step to step: writes its history, and answers spikes and divergence."""

import dataclasses
import json
import logging
import math
import weakref
from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from torch.optim import Optimizer

from sapwood import _ranks
from sapwood._finite.reading import Reading
from sapwood._ranks import on_any
from sapwood._text import counted
from sapwood.guard.finding import Finding, noted
from sapwood.guard.history import divergence, steps, trials
from sapwood.guard.history.early import NEAR_OVERFLOW, EarlyWarnings
from sapwood.guard.history.log import LENGTH, Log
from sapwood.guard.history.rollback import MOST_HELD, MOST_IN_A_ROW, Rollback
from sapwood.guard.history.series import Band
from sapwood.guard.history.spikes import Detector, Excess, Spike, growth_by_module
from sapwood.guard.history.steps import Outcome, Step
from sapwood.guard.options import Options
from sapwood.guard.step.call import StepRecord
from sapwood.guard.step.gate import Measure
from sapwood.guard.step.training import Training

log = logging.getLogger("sapwood")

_USUAL_FROM = 32
_SWOLLEN = 1_000_000


class Monitor:
    """With ranks, whatever leads to an action comes from numbers that they have agreed on, so all act alike."""

    def __init__(self, options: Options) -> None:
        self.spikes: list[Spike] = []
        self.early = EarlyWarnings()
        self.rollback = None if options.rollback is None else Rollback(options.rollback)
        self._on_spike = options.on_spike
        self._detector = Detector()
        self._log = Log()
        self._first_size = math.inf
        self._optimizers: list[weakref.ref[Optimizer]] = []

    @property
    def history(self) -> deque[Step]:
        return self._log.steps()

    def screen(self, measure: Measure) -> bool:
        """Whether to leave out the update that has been measured."""
        if self.rollback is not None and self.rollback.holds(measure):
            return True
        return self._on_spike == "skip" and self._detector.is_spike(measure)

    def begin(self, training: Training, number: int, is_damaged: bool) -> None:
        """The weights may be new: the run begins, or has been loaded."""
        self.early.of_settings(training)
        self._first_size = max(1.0, _largest_weight(training)[1])
        if self.rollback is not None and not self.rollback.states and training.optimizers and not is_damaged:
            self.rollback.keep(training, number, None, self._detector)

    def include(self, training: Training) -> None:
        """Models and optimizers have come or gone. What is known of an optimizer moves with it."""
        self.early.of_settings(training)
        self._first_size = max(1.0, _largest_weight(training)[1])
        if self.rollback is not None:
            self.rollback.include(training)
        now = {id(optimizer): position for position, optimizer in enumerate(training.optimizers)}
        moved = {position: now.get(id(known()), -1) for position, known in enumerate(self._optimizers)}
        self._optimizers = [weakref.ref(optimizer) for optimizer in training.optimizers]
        if any(old != new for old, new in moved.items()):
            series = self._detector.series.items()
            self._detector.series = {moved.get(old, old): pair for old, pair in series if moved.get(old, old) >= 0}
        self._log = Log(step._replace(optimizer=moved.get(step.optimizer, step.optimizer)) for step in self.history)

    def forget_weights(self) -> None:
        if self.rollback is not None:
            self.rollback = Rollback(self.rollback.every)

    def write(self, record: StepRecord, outcome: Outcome) -> None:
        self._log.write(record, outcome)
        if record.scale is not None and (record.updates or outcome == "overflow"):
            self.early.of_scale(record.number, record.scale, outcome != "overflow")

    def note_finite(self, record: StepRecord) -> Finding | None:
        """Take in a call with no NaN or Inf. A finding says that the weights have diverged, and must go back."""
        if not record.measures:  # an evaluation
            return None
        self.write(record, "skipped" if record.left_out else "ok")
        if record.largest >= NEAR_OVERFLOW:
            self.early.of_sizes(record.number, record.largest, record.training)
        detector, rollback = self._detector, self.rollback
        if self._on_spike is None and rollback is None:
            return None
        found: list[Excess] = []
        rise = None
        for measure in record.measures:
            found += detector.add(measure)
            if rollback is not None:
                rise = rollback.lasting_rise(measure, detector) or rise
        if found and self._on_spike is not None:
            self._note_spike(record, found)
        if rollback is None:
            return None
        rollback.updates += bool(record.updates or not record.training.optimizers)
        if rise is not None and rollback.states and self._is_in_the_weights(record, rise, rollback):
            return self._finding_of(record, rise)
        if record.updates or not record.training.optimizers:
            rollback.keep(record.training, record.number + 1, record.scale, detector)
        return None

    def with_history(self, training: Training, finding: Finding) -> Finding:
        """Only the rank at fault calls this."""
        name, norm = _largest_weight(training)
        swollen = None
        if finding.weights != "damaged" and norm > _SWOLLEN * self._first_size:
            swollen = f"the weights have grown over {_SWOLLEN:,} times, most of all {name}"
        return divergence.with_history(finding, list(self.history), swollen)

    def with_trial(self, record: StepRecord, finding: Finding) -> Finding:
        """Where the history only hints at a divergence, the good weights decide: does the step fail on them too?"""
        rollback = self.rollback
        is_open = finding.diverged_since is None and finding.weights != "damaged" and finding.reproduced
        if rollback is None or not rollback.states or not is_open or finding.phase == "input":
            return finding
        growth = divergence.growth_in(list(self.history))
        if not on_any(record.group, bool(growth or divergence.surge_in(list(self.history))))[0]:
            return finding
        with rollback.tried(record.training):
            is_finite = trials.Trial(record, "gradient").on_each_rank() is not None
        if not is_finite:
            return finding
        finding = noted(finding, f"this step is finite on the weights from before step {rollback.states[0].step}")
        return divergence.as_diverged(finding, growth.since if growth else finding.step)

    def _finding_of(self, record: StepRecord, rise: Band) -> Finding:
        """For weights that have diverged with no NaN or Inf."""
        history = list(self.history)
        growth = divergence.growth_in(history, {"loss": 1.0, "gradient": math.inf})
        finding = Finding(
            record.number,
            _ranks.rank(),
            weights="updated",
            headline=f"step {record.number} has a loss far above the usual {rise.usual:.4g}. The weights are intact.",
            because="the loss has stayed high, and on this very batch the earlier weights do far better",
            history=(*filter(None, [divergence.in_a_line(history)]), *(growth.lines() if growth else ())),
        )
        return divergence.as_diverged(finding, growth.since if growth else record.number)

    def roll_back(self, record: StepRecord, finding: Finding) -> tuple[Finding, bool]:
        """Go back to the good state. The finding says what was undone, and the flag whether the run is to go on."""
        rollback = self.rollback
        assert rollback is not None
        if not rollback.states:
            return noted(finding, "there was no good state to roll back to yet"), False
        surge = divergence.surge_in(list(self.history))
        rates = {surge[1].optimizer: 2 * surge[0]} if surge else {}
        state, undone = rollback.go_back(record.training)
        rollback.safe_rates, self._detector = rates, Detector(state.detector)
        for position, step in enumerate(list(self.history)):
            if step.step >= state.step:
                self.history[position] = step._replace(outcome="undone")
        lines = [
            f"rolled back {counted(undone, 'update')}: weights and optimizer state are as before step {state.step}"
        ]
        goes_on = rollback.in_a_row <= MOST_IN_A_ROW
        if goes_on and rates and rollback.held < MOST_HELD:
            most = counted(MOST_HELD - rollback.held, "update")
            lines.append(f"up to {most} will be left out while the learning rate is above {max(rates.values()):.3g}")
        if goes_on and finding.diverged_since is not None:
            finding = dataclasses.replace(finding, fix="if this comes again, lower the learning rate")
        finding = dataclasses.replace(finding, undone=tuple(lines), rolled_back_to=state.step)
        if not goes_on:
            finding = noted(finding, f"this is roll-back {rollback.in_a_row} with no progress, so the run stops")
        return finding, goes_on

    def stored_history(self) -> str:
        return steps.to_text(self.history)

    def state_dict(self) -> dict[str, Any]:
        """Text, since thousands of leaves would slow each checkpoint down."""
        spikes = [dataclasses.asdict(spike) for spike in self.spikes[-LENGTH:]]
        early = {"said": sorted(self.early.said), "top_scale": self.early.top_scale}
        learnt = {"series": self._detector.state(), "spikes": spikes, "early": early}
        return {"history": self.stored_history(), "monitor": json.dumps(learnt)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        history, learnt = steps.from_text(state.get("history", "")), json.loads(state.get("monitor", "{}"))
        self._log = Log(history)
        self._detector, self.early = Detector(learnt.get("series", ())), EarlyWarnings(**learnt.get("early", {}))
        self.spikes[:] = [Spike(**spike | {"samples": tuple(spike["samples"])}) for spike in learnt.get("spikes", ())]
        self.forget_weights()

    def _note_spike(self, record: StepRecord, found: list[Excess]) -> None:
        accumulates = not record.updates and bool(record.training.optimizers)
        skips = self._on_spike == "skip" and (record.left_out or accumulates)
        if not skips and not any(excess.new for excess in found):
            return
        excess = found[0] if skips else next(excess for excess in found if excess.new)
        *before, step = [step for step in self.history if step.optimizer == self.history[-1].optimizer]
        growth = growth_by_module(before[-_USUAL_FROM:], step)
        module = max(growth, key=growth.__getitem__) if growth and max(growth.values()) > 1 else None
        spike = Spike(record.number, excess.what, excess.value, excess.band.usual, module, rank=_ranks.rank())
        if skips:
            self.history[-1] = step._replace(outcome="skipped")
            record.training.index().drop_gradients()
            record.start.undo(flags=False, parameters=False)
            rank, (rows, indices, lines) = trials.samples_of(record, excess)
            spike = dataclasses.replace(spike, rows=rows, indices=indices, skipped=True, rank=rank, samples=lines)
        if spike.rows or self._detector.begins_episode(found):
            log.warning("%s", spike)
        self.spikes.append(spike)

    def _is_in_the_weights(self, record: StepRecord, rise: Band, rollback: Rollback) -> bool:
        """A new phase of the data raises the loss too, but there the earlier weights do no better."""
        loss = record.measures[-1].loss or 0.0
        now = trials.Trial(record, "loss").on_each_rank()
        with rollback.tried(record.training):
            then = trials.Trial(record, "loss").on_each_rank()
        if now is not None and then is not None and any(now):
            is_better = loss * fmean(then) / (fmean(now) or math.inf) < (loss + rise.usual) / 2
        else:  # the loss cannot be had again, or has overflowed since
            is_better = then is not None and now is None
        if not is_better:
            rollback.accept_level()
        return is_better


def _largest_weight(training: Training) -> tuple[str, float]:
    """The name and the norm of this rank's largest parameter. A mask does not count."""
    named = [(name, p) for name, p in training.named_parameters() if name not in training.masked_parameters]
    reading = Reading()
    reading.add("weights", [parameter for _, parameter in named])
    squares = reading.fetch().own["weights"]
    square, name = max(zip(squares, (name for name, _ in named), strict=True), default=(0.0, ""))
    return name, math.sqrt(square)
