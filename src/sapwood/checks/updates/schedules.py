"""A scheduler that is stepped in other units than those of its length."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from sapwood._loop.index import parameters_of
from sapwood.checks.evidence.passes import LoaderPass
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Check, NotMade, Run, WeightUpdate


class _Span(NamedTuple):
    """A scheduler's count at the first and at the last update of one pass."""

    first: int
    last: int


class SchedulerRate(Check):
    """Reads each scheduler's count at each update, and compares it with the passes over the data."""

    kind = "scheduler-rate"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._spans = defaultdict[LRScheduler, dict[LoaderPass, _Span]](dict)
        self._places: dict[LRScheduler, Place] = {}

    def scheduled(self, scheduler: LRScheduler, place: Place) -> None:
        if _length(scheduler):
            self._places[scheduler] = place

    def update(self, update: WeightUpdate) -> None:
        current = self.run.passes.latest
        if current is None:
            return
        for scheduler in self._places:
            if not set(map(id, update.parameters)).isdisjoint(map(id, parameters_of(scheduler.optimizer))):
                count = scheduler.last_epoch
                earlier = self._spans[scheduler].get(current, _Span(count, count))
                self._spans[scheduler][current] = _Span(earlier.first, count)

    def problems(self) -> Iterator[Problem]:
        if not self._spans:
            raise NotMade("no scheduler of known length was used with a DataLoader")
        found = []
        for scheduler, spans in self._spans.items():
            trained = {each: span for each, span in spans.items() if each.trains}
            if message := _too_fast(scheduler, trained) or self._too_slow(scheduler, trained):
                fix = "Set the schedule's length in the unit that you step it in: batches or epochs."
                found.append(self.problem(None, self._places[scheduler], message, fix))
        if not found:
            self._refuse_if_too_short()
        return iter(found)

    def _too_slow(self, scheduler: LRScheduler, spans: dict[LoaderPass, _Span]) -> str | None:
        """Describe a schedule that is as long as several passes have updates, and is stepped once per epoch."""
        counts, length = list(spans.values()), _length(scheduler)
        if len(counts) < 2 or any(span != (counts[0].first + at,) * 2 for at, span in enumerate(counts)):
            return None
        in_a_pass = next(iter(spans)).updates
        if in_a_pass < ENOUGH or length is None or length % in_a_pass or length == in_a_pass:
            return None
        is_whole_run = length == self.run.updates and not self.run.is_cut_short
        if not is_whole_run and _may_be_typed(length):
            return None
        message = f"{type(scheduler).__name__} has {length} steps, as many as {length // in_a_pass} epochs of "
        return message + f"{in_a_pass} updates, but it was stepped once per epoch."

    def _refuse_if_too_short(self) -> None:
        """Raise NotMade if the evidence would come only later in the run."""
        for scheduler, spans in self._spans.items():
            if len(spans) > 1:
                continue
            ((only, span),) = spans.items()
            if span.first == span.last:
                raise self.too_short("the scheduler was not stepped")
            if isinstance(scheduler, lr_scheduler.CosineAnnealingLR) and self.run.is_cut_short:
                needed = _overrun(scheduler) + 1
                if needed <= (only.expected_updates() or 0):
                    steps = only.updates_before + needed
                    raise NotMade(f"the cosine schedule is shorter than an epoch; use --steps {steps} to check it")


def _length(scheduler: LRScheduler) -> int | None:
    attributes = dict(vars(scheduler))
    for function in attributes.get("lr_lambdas", ()):  # those of transformers are partial functions
        attributes |= getattr(function, "keywords", {})
    for name in ("T_max", "total_steps", "num_training_steps"):
        if isinstance(attributes.get(name), int):
            return int(attributes[name])
    return None


def _overrun(cosine: lr_scheduler.CosineAnnealingLR) -> int:
    """Count the steps in which a cosine climbs half way back. Fewer may be a slip (test_a_cosine_that_ends_early)."""
    return int(cosine.T_max + max(ENOUGH, cosine.T_max / 2))


def _too_fast(scheduler: LRScheduler, spans: dict[LoaderPass, _Span]) -> str | None:
    """Describe a cosine that has run far past its end within one pass."""
    if not isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        return None
    most = max((span.last - span.first for span in spans.values()), default=0)
    if most < _overrun(scheduler):
        return None
    message = f"{type(scheduler).__name__} has T_max={scheduler.T_max}, but it was stepped {most} times within one "
    return message + "epoch. After T_max the learning rate rises again."


def _may_be_typed(length: int) -> bool:
    """Tell a number such as 120 or 256, which may count epochs (test_a_round_number_of_epochs), from a product."""
    return len(str(length).rstrip("0")) <= 2 or length % 25 == 0 or length.bit_count() == 1
