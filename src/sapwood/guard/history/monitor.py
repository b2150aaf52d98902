"""Follows a run from step to step: writes its history, and answers spikes and divergence."""

import dataclasses
import functools
import itertools
import json
import logging
import math
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from sapwood import _ranks
from sapwood._finite import exact
from sapwood._finite.reading import squares_of
from sapwood._loop.training import Training
from sapwood._ranks import on_any
from sapwood._text import counted
from sapwood.guard.finding import Finding, noted
from sapwood.guard.history import divergence, rates, steps, trials
from sapwood.guard.history.early import NEAR_OVERFLOW, EarlyWarnings
from sapwood.guard.history.levels import LASTING, Level
from sapwood.guard.history.log import LENGTH, StepLog
from sapwood.guard.history.rollback import MOST_HELD, MOST_IN_A_ROW, Rollback, SafeRate
from sapwood.guard.history.spikes import MANY, Detector, Excess, Spike, grown_modules, is_like_many
from sapwood.guard.history.steps import Outcome, Step
from sapwood.guard.news import News
from sapwood.guard.options import Options
from sapwood.guard.step.record import Measure, StepRecord

log = logging.getLogger("sapwood")

_USUAL_FROM = 32
_SWOLLEN = 1_000_000
"""Weights that have grown this many times have diverged, whatever the loss shows."""


class Monitor:
    """With ranks, whatever leads to an action comes from numbers that they have agreed on, so all act alike."""

    def __init__(self, options: Options) -> None:
        self.spikes: News[Spike] = News()
        self.early = EarlyWarnings()
        self.rollback = None if options.rollback is None else Rollback(options.rollback)
        self._micro_batches = 1
        self.resumed_at = 0
        """The step that follows the history which was loaded, for a client that has no count of its own."""
        self._on_spike = options.on_spike
        self._detector = Detector()
        self._log = StepLog()
        self._first_size = math.inf
        # Under a watch, optimizers come and go, so each gets a number that outlasts its position.
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._number_at: dict[int, int] = {}
        self._numbered = 0

    @property
    def history(self) -> deque[Step]:
        return self._log.steps()

    def screen(self, measure: Measure) -> bool:
        """Whether to leave out the update that has been measured."""
        measure = self._comparable(measure)
        if self.rollback is not None and self.rollback.holds(measure):
            return True
        return self._on_spike == "skip" and self._detector.is_spike(measure)

    def begin(self, training: Training, number: int, is_damaged: bool) -> None:
        """The weights may be new: the run begins, or has been loaded."""
        self._meet(training)
        if self.rollback is not None and not self.rollback.states and training.optimizers and not is_damaged:
            self.rollback.keep(training, number, None, self._detector)

    def begin_step(self, micro_batches: int) -> None:
        """Note by how many the front end divides the next loss. An epoch's last window may be a short one."""
        self._micro_batches = micro_batches

    def release(self) -> None:
        self._log.forget_models()

    def include(self, training: Training) -> None:
        """Models and optimizers have come or gone."""
        self._log.forget_models()
        if new := [optimizer for optimizer in training.optimizers if optimizer not in self._numbers]:
            self._meet(training)
            self._numbers.update(zip(new, itertools.count(self._numbered)))
            self._numbered += len(new)
            for gone in self._detector.series.keys() - self._numbers.values():
                if gone < self._numbered:  # else it was loaded, and its optimizer is still to come
                    del self._detector.series[gone]
        self._number_at = dict(enumerate(map(self._numbers.__getitem__, training.optimizers)))
        if self.rollback is not None and self.rollback.lacks(training):
            self.rollback = Rollback(self.rollback.every)
            self.rollback.keep(training, self._next_step(), None, self._detector)

    def forget_weights(self) -> None:
        if self.rollback is not None:
            self.rollback = Rollback(self.rollback.every)

    def write(self, record: StepRecord, outcome: Outcome) -> Sequence[Measure]:
        """Enter a call in the history, and give its numbers."""
        measures = record.measures
        if self._number_at or self._micro_batches != 1:
            measures = [*map(self._comparable, measures)]
        self._log.write(record, outcome, measures)
        if record.scale is not None and (record.updates or outcome == "overflow"):
            self.early.of_scale(record.number, record.scale, outcome != "overflow")
        return measures

    def note_finite(self, record: StepRecord) -> Finding | None:
        """Take in a call with no NaN or Inf. A finding says that the weights have diverged, and must go back."""
        if not record.measures:  # an evaluation
            return None
        measures = self.write(record, "skipped" if record.left_out else "ok")
        training, detector, rollback = record.training, self._detector, self.rollback
        if record.largest >= NEAR_OVERFLOW:
            self.early.of_sizes(record.number, record.largest, training)
        if self._on_spike is None and rollback is None:
            return None
        was_calm, has_updated = detector.is_calm, bool(record.updates or not training.optimizers)
        found = []
        for measure in measures:
            found += detector.add(measure, has_updated)
        if found and self._on_spike is not None:
            self._note_spike(record, found, was_calm)
        if rollback is None:
            return None
        rollback.updates += has_updated
        if (finding := self._divergence(record, measures[-1], rollback)) is not None:
            return finding
        if has_updated:
            rollback.keep(training, record.number + 1, record.scale, detector)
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
        growth = divergence.growth_in(history := list(self.history))
        if not on_any(record.group, bool(growth or rates.surge_in(history)))[0]:
            return finding
        with rollback.tried():
            is_finite = trials.Trial(record, "gradient").on_each_rank() is not None
        if not is_finite:
            return finding
        finding = noted(finding, f"this step is finite on the weights from before step {rollback.states[0].step}")
        return divergence.as_diverged(finding, growth.since if growth else finding.step)

    def roll_back(self, record: StepRecord, finding: Finding) -> tuple[Finding, bool]:
        """Go back to the good state. The finding says what was undone, and the flag whether the run is to go on."""
        rollback = self.rollback
        assert rollback is not None
        if not rollback.states:
            return noted(finding, "there was no good state to roll back to yet"), False
        safe = {}
        surge = rates.surge_in(history := list(self.history))
        if surge is not None:
            own = [step for step in history if step.optimizer == surge.first.optimizer]
            if not rates.rates_of(own, surge.group)[-1] <= 2 * surge.usual:  # it may have ended in skipped steps
                safe[surge.first.optimizer] = SafeRate(surge.group, 2 * surge.usual)
        state, undone = rollback.go_back(record.training)
        rollback.safe_rates, self._detector = safe, Detector(**state.detector)
        for position, step in enumerate(history):
            if step.step >= state.step:
                self.history[position] = step._replace(outcome="undone")
        lines = [
            f"rolled back {counted(undone, 'update')}: weights and optimizer state are as before step {state.step}"
        ]
        goes_on = rollback.in_a_row <= MOST_IN_A_ROW
        if goes_on and safe and rollback.held < MOST_HELD:
            highest = max(each.rate for each in safe.values())
            most = counted(MOST_HELD - rollback.held, "update")
            lines.append(f"up to {most} will be skipped while the learning rate is above {highest:.3g}")
        if goes_on and finding.diverged_since is not None:
            finding = dataclasses.replace(finding, fix="if this happens again, lower the learning rate")
        finding = dataclasses.replace(finding, undone=tuple(lines), rolled_back_to=state.step)
        if not goes_on:
            finding = noted(finding, f"this is rollback {rollback.in_a_row} with no progress, so the run stops")
        return finding, goes_on

    def stored_history(self) -> str:
        return steps.to_text(self.history)

    def state_dict(self) -> dict[str, Any]:
        """Text, since thousands of leaves would slow each checkpoint down."""
        spikes = [dataclasses.asdict(spike) for spike in self.spikes[-LENGTH:]]
        early = {"said": sorted(self.early.said), "top_scale": self.early.top_scale}
        learnt = {"detector": self._detector.state_dict(), "spikes": spikes, "early": early}
        return {"history": self.stored_history(), "monitor": json.dumps(learnt)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        history, learnt = steps.from_text(state.get("history", "")), json.loads(state.get("monitor", "{}"))
        self._log = StepLog(history)
        self.resumed_at = self._next_step()
        self._detector, self.early = Detector(**learnt.get("detector", {})), EarlyWarnings(**learnt.get("early", {}))
        self.spikes[:] = [Spike(**spike | {"samples": tuple(spike["samples"])}) for spike in learnt.get("spikes", ())]
        self.forget_weights()

    def _next_step(self) -> int:
        return self.history[-1].step + (self.history[-1].outcome != "overflow") if self.history else 0

    def _meet(self, training: Training) -> None:
        self.early.of_settings(training)
        self._first_size = max(1.0, _largest_weight(training)[1])

    def _comparable(self, measure: Measure) -> Measure:
        """With the optimizer's number, and the loss as it was before it was divided among micro-batches."""
        number = self._number_at.get(measure.optimizer, measure.optimizer)
        if number == measure.optimizer and self._micro_batches == 1:
            return measure
        return measure._replace(optimizer=number, loss=measure.loss and measure.loss * self._micro_batches)

    def _divergence(self, record: StepRecord, measure: Measure, rollback: Rollback) -> Finding | None:
        """A new phase of the data raises the loss too, but there the earlier weights do no better."""
        if measure.loss is None or not math.isfinite(measure.loss):
            return None
        number, level = measure.optimizer, rollback.levels[measure.optimizer]
        level.add(measure.loss, self._detector.series[number][0], len(record.training.optimizers) > 1)
        if not rollback.states or (level.above < LASTING and level.spikes != LASTING):
            return None
        history = [step for step in self.history if step.optimizer == number and step.outcome == "ok"]
        recent, good = history[-2 * _USUAL_FROM :], rollback.states[0]
        group = rates.most_risen(recent)
        known = dict(good.detector["top_rates"]).get(number, 0.0)
        if group:  # the detector knows only the first group's
            known = max(rates.rates_of([step for step in history if step.step < good.step], group), default=0.0)
        is_suspect = level.is_suspect(rates.rates_of(recent, group), known)
        if is_suspect and trials.were_better(
            record.together("divergence"), rollback.tried(), measure.loss, level.best.usual
        ):
            return divergence.finding_of(list(self.history), level.best.usual)
        if is_suspect is not False:
            rollback.levels[number] = Level(settles=True)
        return None

    def _note_spike(self, record: StepRecord, found: list[Excess], was_calm: bool) -> None:
        accumulates = not record.updates and bool(record.training.optimizers)
        skips = self._on_spike == "skip" and (record.left_out or accumulates)
        if (excess := next((each for each in found if skips or each.new), None)) is None:
            return
        if excess.minor and not skips and len(self.spikes) >= MANY:
            return  # a model that knows its data by heart has a loss near 0, and a spike at each small mistake
        if skips:
            record = record.together("spike")
        history, group = self.history, record.group
        *before, step = [step for step in history if step.optimizer == history[-1].optimizer]
        module = next(iter(grown_modules(before[-_USUAL_FROM:], step, 2)), None)
        spike_of = functools.partial(Spike, record.number, excess.what, excess.value, excess.band.usual, module)
        spike = spike_of(rank=_ranks.rank())
        if skips:
            history[-1] = step._replace(outcome="skipped")
            record.training.index().drop_gradients()
            record.start.undo(flags=False, parameters=False)
            rank, named = trials.samples_of(record, excess)
            lines = (f"on rank {rank}:", *named.lines) if named.rows and group is not None else named.lines
            spike = spike_of(named.rows, named.indices, skipped=True, rank=rank, samples=lines)
        is_isolated = sum(each.outcome == "skipped" for each in before[-8:]) < 2
        is_news = (excess.new and was_calm) or (spike.rows and is_isolated)
        if is_news and _speaks_for_the_ranks(record.training):
            if skips or not is_like_many(spike, self.spikes[-LENGTH:], LENGTH):
                log.warning("%s", spike)
            else:
                self.early.say("spikes", "spikes are common in this run, so only much larger ones are logged for now")
        self.spikes.append(spike)


def _speaks_for_the_ranks(training: Training) -> bool:
    """Tell whether this is the first of the ranks that train together. A thousand must not all log one spike."""
    group = training.group(training.index())
    return group is None or dist.get_rank(group.process_group) == 0


def _largest_weight(training: Training) -> tuple[str, float]:
    """Give the name and the norm of this rank's largest parameter. One that holds a mask or a bound does not count."""
    named = list(training.named_parameters())
    squares = squares_of([parameter for _, parameter in named])
    for position, (_, parameter) in enumerate(named):
        if not math.isfinite(squares[position]) and exact.find([parameter])[0]:
            squares[position] = 0.0
    square, name = max(zip(squares, (name for name, _ in named), strict=True), default=(0.0, ""))
    return name, math.sqrt(square)
