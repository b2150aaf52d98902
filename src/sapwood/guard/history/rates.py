"""What the learning rates did. Each parameter group has its own, and any one of them can ruin a run."""

import itertools
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from sapwood._text import listed, plural
from sapwood.guard.history.levels import SURGE
from sapwood.guard.history.steps import Step

_RECENT = 64
"""So many updates show the usual rate. A surge of up to half as many does not move their median."""
_SAME = 0.05
"""A change by less than this share is none, as over a few steps of a cosine schedule."""
_MOST_LINES = 3
"""With a rate for each layer there are dozens of groups. Those that rose the most are told."""


class Surge(NamedTuple):
    """A group's rate that has been far above the `usual` one from the step `first` to the last, where it is `now`."""

    group: int
    usual: float
    first: Step
    now: float

    def __str__(self) -> str:
        rate = self.first.rate(self.group) or 0.0
        did = f"rose from {self.usual:.3g} to {rate:.3g}" if rate == rate else f"went from {self.usual:.3g} to NaN"
        return f"{_name([self.group], count_groups([self.first]))} {did} at step {self.first.step}"


def count_groups(steps: Sequence[Step]) -> int:
    return max((len(step.rates) or 1 for step in steps), default=1)


def rates_of(steps: Sequence[Step], group: int) -> list[float]:
    return [rate for step in steps if (rate := step.rate(group)) is not None]


def most_risen(steps: Sequence[Step]) -> int:
    """Give the group whose highest rate is the furthest above its median."""

    def rise(group: int) -> float:
        rates = rates_of(steps, group) or [0.0]
        return max(rates) / median(rates) if median(rates) else 0.0

    return max(range(count_groups(steps)), key=rise)


def surge_in(history: Sequence[Step]) -> Surge | None:
    """Find the group whose rate at the last update was the furthest above its usual one, if any was far above."""
    steps = [step for step in history if step.lr is not None and step.outcome in ("ok", "failed")]
    steps = [step for step in steps if step.optimizer == steps[-1].optimizer][-_RECENT:]
    surges = filter(None, (_surge_of(steps, group) for group in range(count_groups(steps))))
    return max(surges, key=lambda surge: surge.now / surge.usual, default=None)


def _surge_of(steps: Sequence[Step], group: int) -> Surge | None:
    usual = median(rates_of(steps, group) or [0.0])

    def is_high(step: Step) -> bool:
        return not (step.rate(group) or 0.0) <= SURGE * usual  # which a NaN is too

    high = list(itertools.takewhile(is_high, reversed(steps)))
    if not (high and usual):
        return None
    return Surge(group, usual, first=high[-1], now=high[0].rate(group) or 0.0)


def account(before: Sequence[Step], during: Sequence[Step]) -> list[str]:
    """Say what the rates did `during` a rise, the group that rose the most first. Like groups share a line."""
    count = count_groups([*before, *during])
    changes = []
    for group in range(count):
        if earlier := rates_of(before, group):
            # It is the update before the first high value that made it high.
            usual, rates = median(earlier), earlier[-2:] + rates_of(during, group)
            changes.append((max(rates) / usual if usual else 0.0, group, _did(usual, max(rates), rates[-1])))
    by_words: dict[str, list[int]] = {}
    for _, group, did in sorted(changes, key=lambda change: -change[0]):
        by_words.setdefault(did, []).append(group)
    return [f"{_name(groups, count)} {did}" for did, groups in by_words.items()][:_MOST_LINES]


def latest(history: Sequence[Step]) -> str | None:
    """Say what the highest rate of the last update was."""
    step = next((step for step in reversed(history) if step.lr is not None), None)
    if step is None:
        return None
    rates = step.rates or (step.lr or 0.0,)
    top = max(rates)
    groups = [group for group, rate in enumerate(rates) if not rate < top]
    return f"{_name(groups, len(rates))} was {top:.3g}"


def _did(usual: float, top: float, last: float) -> str:
    if top > (1 + _SAME) * usual:
        rose = f"rose from {usual:.3g} to {top:.3g}"
        return f"{rose}, and is now {last:.3g}" if last < (1 - _SAME) * top else rose
    if last < (1 - _SAME) * usual:
        return f"fell from {usual:.3g} to {last:.3g}"
    return f"stayed at {top:.3g}"


def _name(groups: Sequence[int], count: int) -> str:
    if len(groups) == count:
        return "the learning rate"
    return f"the learning rate of parameter {plural(len(groups), 'group')} {listed(groups, 4)}"
