"""Tells a bad run from a bad batch: whether the numbers had been growing before a fault, and since when."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from sapwood import _ranks
from sapwood.guard.finding import Finding
from sapwood.guard.history import rates
from sapwood.guard.history.series import FEWEST, NEGLIGIBLE, What, band_of
from sapwood.guard.history.spikes import NOUNS, grown_modules, module_name
from sapwood.guard.history.steps import Step, by_optimizer

_BEFORE = 32
"""How many steps before a rise show what was usual."""
_GROWN = 2.0
"""A rise by this factor is reported."""
_DIVERGED: dict[What, float] = {"loss": 10.0, "gradient": 100.0}
"""A lasting rise by this factor puts the blame on the run. The unit is the usual value or, if larger, the margin of a
spike. So it takes about 1,000 times the usual gradient norm, and more on a noisy curve or in a run's first steps."""
_BEYOND_DOUBT = 1e4
"""The factor that it takes after one high value, where samples explain the fault, or in a run that ended well."""
_BARS = "▁▂▃▄▅▆▇█"
_SHOWN = 24


@dataclass(frozen=True)
class Growth:
    """A number that has stayed above its `usual` value through `steps`. `factor` is how far, with 1 for not at all."""

    what: What
    whose: str
    usual: float
    value: float
    factor: float
    before: list[Step]
    steps: list[Step]

    @property
    def since(self) -> int:
        return self.steps[0].step

    def lines(self) -> list[str]:
        """Since when, where first, and what the learning rate did."""
        first = (self.steps[0].value(self.what) or 0.0) - self.usual
        did = "been growing" if len(self.steps) < FEWEST or self.value - self.usual > 2 * first else "stayed high"
        since = f"since step {self.since}, from {self.usual:.4g} to {self.value:.4g}"
        lines = [f"{NOUNS[self.what]}{self.whose} has {did} {since}"]
        for step in self.steps[:_BEFORE]:
            if grown := grown_modules(self.before, step, 3):
                how = "in several modules at once, and most" if len(grown) > 1 else "first"
                lines.append(f"the gradients grew {how} in {module_name(grown[0])}")
                break
        return lines + rates.account(self.before, self.steps)


def growth_in(history: Sequence[Step], is_proven: bool = False) -> Growth | None:
    """The rise that the history ends in: of a loss, or else of a gradient norm. Any counts that a replay proved."""
    kept = by_optimizer([step for step in history if step.outcome != "undone"])
    found = [_growth(steps, what, whose, is_proven) for what in NOUNS for whose, steps in kept.items()]
    grown = [growth for growth in found if growth is not None and (is_proven or growth.factor >= _GROWN)]
    return max(grown, key=lambda growth: growth.factor >= _DIVERGED[growth.what], default=None)


def _growth(steps: list[Step], what: What, whose: str, is_proven: bool) -> Growth | None:
    steps = [step for step in steps if (value := step.value(what)) is not None and math.isfinite(value)]
    values = [step.value(what) or 0.0 for step in steps]
    lowest_from = list(itertools.accumulate(reversed(values), min))[::-1]
    size, value = abs(median(values[:_BEFORE] or [0.0])), max(values[-2:], default=0.0)
    for start in range(1, len(values)):
        if values[start - 1] >= lowest_from[start]:
            continue
        before = slice(max(0, start - _BEFORE), start)
        usual, limit = band_of(values[before], what)
        unit = max(abs(usual), limit - usual, NEGLIGIBLE * size * (start >= _BEFORE))
        if start < FEWEST:  # a run's first values do not show how much they vary, and may be near 0 by chance
            unit = 10 * max(unit, 1)
        factor = 1 + (value - usual) / unit
        # One high value may be one bad batch, and so may any number of them that reached no update.
        has_lasted = len(values) - start > 1 and any(step.outcome == "ok" for step in steps[start:])
        if lowest_from[start] > limit and (start >= FEWEST or factor >= _GROWN):
            is_sure = is_proven or has_lasted or factor >= _BEYOND_DOUBT
            return Growth(what, whose, usual, value, factor, steps[before], steps[start:]) if is_sure else None
    return None


def with_history(finding: Finding, history: Sequence[Step], swollen: str | None = None) -> Finding:
    """`finding` with the latest steps in a line, and with the account of a rise that led to it.

    `swollen` tells of weights that have grown beyond doubt. One update can do that, and leave no rise to be seen.
    """
    if finding.phase == "input":  # which no weights can have caused
        return dataclasses.replace(finding, history=tuple(filter(None, [in_a_line(history)])))
    growth, surge = growth_in(history), rates.surge_in(history)
    lines = [in_a_line(history), *(growth.lines() if growth else ()), swollen]
    if growth is None and surge is not None:
        lines.append(str(surge))
    elif growth is None and swollen:
        lines.append(rates.latest(history))
    finding = dataclasses.replace(finding, history=tuple(filter(None, lines)))
    if swollen or (growth is not None and _is_decisive(growth, finding)):
        return as_diverged(finding, growth.since if growth else finding.step)
    return finding


def at_the_end(history: Sequence[Step], has_raised: bool) -> list[str]:
    """The account of a loss that ends far above where it was. A run that has ended well gets it only beyond doubt."""
    growth = growth_in(history)
    if growth is None or growth.what != "loss" or growth.factor < (_DIVERGED["loss"] if has_raised else _BEYOND_DOUBT):
        return []
    return growth.lines()


def finding_of(history: Sequence[Step], usual: float) -> Finding:
    """For weights that have diverged with no NaN or Inf."""
    number, growth = history[-1].step, growth_in(history, is_proven=True)
    finding = Finding(
        number,
        _ranks.rank(),
        weights="updated",
        headline=f"step {number} has a loss far above the usual {usual:.4g}. The weights are finite but have diverged.",
        because="the loss has stayed high, and on the same batch the earlier weights do far better",
        history=tuple(filter(None, [in_a_line(history), *(growth.lines() if growth else ())])),
    )
    return as_diverged(finding, growth.since if growth else number)


def _is_decisive(growth: Growth, finding: Finding) -> bool:
    """Whether the weights are to blame for this fault. Where samples were found too, it takes far more to say so."""
    if finding.phase == "state":  # a carried value that grows makes the loss grow too, whatever the weights do
        return False
    lasted = sum(step.outcome != "failed" for step in growth.steps) > 1
    if finding.rows or finding.indices:
        return lasted and growth.factor >= _BEYOND_DOUBT
    return growth.factor >= _DIVERGED[growth.what]


def as_diverged(finding: Finding, since: int) -> Finding:
    """`finding`, with the blame on the run."""
    headline = re.sub(r"(?<=he weights are )(intact|updated, and finite)", "finite but have diverged", finding.headline)
    weights = "start again" if since < FEWEST else f"go back to weights from well before step {since}"
    fix = f"skipping will not help: {weights}, with a lower learning rate or a longer warm-up"
    if finding.rows or finding.indices:  # they are only the first on which these weights overflow
        finding = dataclasses.replace(finding, rows=None, indices=None, samples=())
    return dataclasses.replace(finding, headline=headline, fix=fix, diverged_since=since)


def in_a_line(history: Sequence[Step]) -> str | None:
    """The latest losses, or else gradient norms, as bars. A cross is one that is not finite.

    >>> in_a_line([Step(7, 4.0), Step(8, 3.9), Step(9, 40.0), Step(10, 4e3), Step(11, math.nan)])
    'loss ▁▁▃█x from 4 to 4000 in steps 7 to 11'
    """
    whose, steps = next(iter(by_optimizer(history).items()), ("", []))
    latest = steps[-_SHOWN:]
    for what, noun in NOUNS.items():
        shown = [(s.step, v) for s in latest if (v := s.value(what)) is not None or s.outcome == "failed"]
        finite = [value for _, value in shown if value is not None and math.isfinite(value)]
        if len(finite) > 1:
            bars = "".join(_bar(value, min(finite), max(finite)) for _, value in shown)
            span = f"from {finite[0]:.4g} to {finite[-1]:.4g} in steps {shown[0][0]} to {shown[-1][0]}"
            return f"{noun.removeprefix('the ')}{whose} {bars} {span}"
    return None


def _bar(value: float | None, low: float, high: float) -> str:
    if value is None or not math.isfinite(value):
        return "x"
    if low > 0:  # the range is at least a doubling, so that noise looks flat
        share = (math.log(value) - math.log(low)) / max(math.log(high) - math.log(low), math.log(2))
    else:
        share = (value - low) / (high - low or 1)
    return _BARS[round(share * (len(_BARS) - 1))]
