"""Tells a bad run from a bad batch: whether the numbers had been growing before a fault, and since when."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from sapwood.guard.finding import Finding
from sapwood.guard.history.series import NEGLIGIBLE, What, band_of
from sapwood.guard.history.spikes import NOUNS, growth_by_module, module_name
from sapwood.guard.history.steps import Step

_BEFORE = 32
"""How many steps before a rise show what was usual."""
_GROWN: dict[What, float] = {"loss": 2.0, "gradient": 10.0}
_DIVERGED: dict[What, float] = {"loss": 10.0, "gradient": 1000.0}
_BEYOND_DOUBT = 1e4
_SURGE = 3
_BARS = "▁▂▃▄▅▆▇█"
_SHOWN = 24


@dataclass(frozen=True)
class Growth:
    """A number that has stayed above its `usual` value through `steps`, and has reached `factor` times that."""

    what: What
    usual: float
    value: float
    factor: float
    before: list[Step]
    steps: list[Step]

    @property
    def since(self) -> int:
        return self.steps[0].step

    @property
    def usual_rate(self) -> float | None:
        rates = [step.lr for step in self.before if step.lr is not None]
        return median(rates) if rates else None

    @property
    def top_rate(self) -> float | None:
        """The highest learning rate, from the update before the first high value on."""
        return max((step.lr for step in (*self.before[-2:], *self.steps) if step.lr is not None), default=None)

    def lines(self) -> list[str]:
        """Since when, where first, and what the learning rate did."""
        since = f"since step {self.since}, from {self.usual:.4g} to {self.value:.4g}"
        lines = [f"{NOUNS[self.what]} has been growing {since}"]
        if (module := self._first_module()) is not None:
            lines.append(f"the gradients grew first in {module_name(module)}")
        if (usual := self.usual_rate) is not None and (top := self.top_rate) is not None:
            last = next((step.lr for step in reversed(self.steps) if step.lr is not None), top)
            if top > 1.05 * usual:
                did = f"rose from {usual:.3g} to {top:.3g}" + f", and is now {last:.3g}" * (last < 0.95 * top)
            else:
                did = f"fell from {usual:.3g} to {last:.3g}" if last < 0.95 * usual else f"stayed at {top:.3g}"
            lines.append(f"the learning rate {did}")
        return lines

    def _first_module(self) -> str | None:
        for step in self.steps[:_BEFORE]:
            growth = growth_by_module(self.before, step)
            if growth and max(growth.values()) > 3:
                return max(growth, key=growth.__getitem__)
        return None


def growth_in(history: Sequence[Step], least: dict[What, float] = _GROWN) -> Growth | None:
    """The rise that the history ends in: of a loss if there is one, or else of a gradient norm."""
    kept = [step for step in history if step.outcome != "undone" and step.optimizer >= 0]
    optimizers = dict.fromkeys(step.optimizer for step in reversed(kept[-_BEFORE:]))
    found = [_growth([s for s in kept if s.optimizer == o], what) for what in NOUNS for o in optimizers]
    grown = [growth for growth in found if growth is not None and growth.factor >= least[growth.what]]
    return max(grown, key=lambda growth: growth.factor >= _DIVERGED[growth.what], default=None)


def _growth(steps: list[Step], what: What) -> Growth | None:
    steps = [step for step in steps if (value := _value(step, what)) is not None and math.isfinite(value)]
    values = [_value(step, what) or 0.0 for step in steps]
    lowest_from = list(itertools.accumulate(reversed(values), min))[::-1]
    size = abs(median(values[:_BEFORE] or [0.0]))
    for start in range(1, len(values)):
        if values[start - 1] >= lowest_from[start]:
            continue
        usual, limit = band_of(values[max(0, start - _BEFORE) : start], what)
        unit = max(abs(usual), NEGLIGIBLE * size * (start >= _BEFORE))
        if lowest_from[start] > limit and unit:
            value = max(values[start:][-2:])
            factor = 1 + (value - usual) / unit
            # One high value may be one bad batch, and so may any number of them that reached no update.
            moved = any(step.outcome == "ok" for step in steps[start:])
            if (len(values) - start > 1 and moved) or factor >= _BEYOND_DOUBT:
                return Growth(what, usual, value, factor, steps[max(0, start - _BEFORE) : start], steps[start:])
            return None
    return None


def _value(step: Step, what: What) -> float | None:
    return step.loss if what == "loss" else step.grad_norm


def surge_in(history: Sequence[Step]) -> tuple[float, Step] | None:
    """If the last update's learning rate was far above the usual one: that, and the first step of the surge."""
    steps = [step for step in history if step.lr is not None and step.outcome in ("ok", "failed")]
    steps = [step for step in steps if step.optimizer == steps[-1].optimizer][-2 * _BEFORE :]
    usual = median([step.lr or 0.0 for step in steps] or [0.0])
    high = list(itertools.takewhile(lambda step: not (step.lr or 0.0) <= _SURGE * usual, reversed(steps)))
    return (usual, high[-1]) if high and usual else None


def with_history(finding: Finding, history: Sequence[Step], swollen: str | None = None) -> Finding:
    """`finding` with the latest steps in a line, and with the account of a rise that led to it.

    `swollen` tells of weights that have grown beyond doubt. One update can do that, and leave no rise to be seen.
    """
    growth, surge = growth_in(history), surge_in(history)
    lines = [in_a_line(history), *(growth.lines() if growth else ()), swollen]
    rate = next((step.lr for step in reversed(history) if step.lr is not None), None)
    if growth is None and surge is not None:
        lines.append(f"the learning rate rose from {surge[0]:.3g} to {surge[1].lr:.3g} at step {surge[1].step}")
    elif growth is None and swollen and rate is not None:
        lines.append(f"the learning rate was {rate:.3g}")
    finding = dataclasses.replace(finding, history=tuple(filter(None, lines)))
    if finding.phase != "input" and (swollen or (growth is not None and _is_decisive(growth, finding))):
        return as_diverged(finding, growth.since if growth else finding.step)
    return finding


def _is_decisive(growth: Growth, finding: Finding) -> bool:
    """Whether the weights are to blame for this fault. Where samples were found too, it takes far more to say so."""
    lasted = sum(step.outcome != "failed" for step in growth.steps) > 1
    return growth.factor >= _DIVERGED[growth.what] and (not finding.rows or (lasted and growth.factor >= _BEYOND_DOUBT))


def as_diverged(finding: Finding, since: int) -> Finding:
    """`finding`, with the blame on the run."""
    headline = re.sub(r"(?<=he weights are )(intact|updated, and finite)", "finite but have diverged", finding.headline)
    fix = (
        "skipping will not help, since the run is at fault and not this batch: go back to weights from well before "
        f"step {since}, and lower the learning rate or warm it up for longer"
    )
    return dataclasses.replace(finding, headline=headline, fix=fix, diverged_since=since)


def in_a_line(history: Sequence[Step]) -> str | None:
    """The latest losses, or else gradient norms, as bars. A cross is one that is not finite.

    >>> in_a_line([Step(7, 4.0), Step(8, 3.9), Step(9, 40.0), Step(10, 4e3), Step(11, math.nan)])
    'loss 4 ▁▁▃█x nan in steps 7 to 11'
    """
    latest = [step for step in history if step.optimizer == history[-1].optimizer][-_SHOWN:]
    for what, noun in NOUNS.items():
        if sum(_value(step, what) is not None for step in latest) < 2:
            continue
        shown = [(s.step, v) for s in latest if (v := _value(s, what)) is not None or s.outcome == "failed"]
        finite = [value for _, value in shown if value is not None and math.isfinite(value)]
        if finite:
            bars = "".join(_bar(value, min(finite), max(finite)) for _, value in shown)
            first, last = ("" if value is None else f" {value:.4g}" for _, value in (shown[0], shown[-1]))
            return f"{noun.removeprefix('the ')}{first} {bars}{last} in steps {shown[0][0]} to {shown[-1][0]}"
    return None


def _bar(value: float | None, low: float, high: float) -> str:
    if value is None or not math.isfinite(value):
        return "x"
    if low > 0:  # the range is at least a doubling, so that noise looks flat
        share = (math.log(value) - math.log(low)) / max(math.log(high) - math.log(low), math.log(2))
    else:
        share = (value - low) / (high - low or 1)
    return _BARS[round(share * (len(_BARS) - 1))]
