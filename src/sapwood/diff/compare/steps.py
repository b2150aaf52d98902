"""Goes through the steps of two runs, and finds the first in which they are further apart than rounding explains."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sapwood.diff.compare import settings
from sapwood.diff.compare.limits import Gap, Judge, What, Yardstick, median
from sapwood.diff.compare.pairing import Pair
from sapwood.diff.records import Step

CLEAR = 10
"""A distance of so many times its limit does not come by chance."""


@dataclass(frozen=True)
class Parting:
    """The first step in which the runs differ. `gaps` are those that are over their limits, in the model's order."""

    number: int
    a: Step
    b: Step
    pairs: list[Pair]
    gaps: list[Gap]
    setting: settings.Mismatch | None = None

    def over(self, what: What) -> list[Gap]:
        return [gap for gap in self.gaps if gap.what == what]


class Stretch(NamedTuple):
    """Steps in a row that agree, with the largest of their limits for a typical gradient."""

    first: int
    last: int
    limit: float


class Leap(NamedTuple):
    """A step in which the two sides have moved apart all at once, after the twin had drifted off."""

    number: int
    drift: float
    """How far apart their weights were before it."""


@dataclass
class Scan:
    """What a pass through the steps has found. Steps after the last stretch were too noisy to judge."""

    stretches: list[Stretch] = field(default_factory=list)
    parting: Parting | None = None
    leap: Leap | None = None
    without_effect: Parting | None = None
    """The first step with other settings or gradients, for as long as the weights still agree."""


def scan(
    a: Iterator[Step],
    b: Iterator[Step],
    twins: Sequence[Iterator[Step]],
    first: int,
    yardstick: Yardstick,
    earlier: Sequence[Stretch] = (),
) -> Scan:
    """Compare the steps, of which the first has the number `first`. `earlier` covers those before the twins' start."""
    found, judge = Scan(list(earlier)), Judge(yardstick, first)
    is_too_noisy = False
    for number, (ours, theirs, *others) in enumerate(zip(a, b, *twins, strict=False), first):
        drift, pairs = judge.drift, judge.pairs(ours, theirs)
        gaps = judge.gaps(ours, theirs, others)
        if number < yardstick.start:
            continue
        if not yardstick.allows_tentative:
            gaps = [gap for gap in gaps if not gap.is_tentative]
        typical = median([gap.tight_limit for gap in gaps if gap.what == "gradient" and not gap.is_tentative])
        # The twin's first step always counts, since the weights may tell where the gradients cannot.
        is_too_noisy = is_too_noisy or (judge.is_too_noisy(typical) and number > yardstick.start)
        if not is_too_noisy and _has_leapt(gaps):
            found.leap = Leap(number, drift)
            break
        over = [] if is_too_noisy else _over_their_limits(gaps)
        parting = Parting(number, ours, theirs, pairs, over, settings.first_mismatch(ours, theirs, pairs))
        if _has_parted(parting):
            found.parting = _earliest(parting, found.without_effect)
            break
        if found.without_effect is None and (parting.setting is not None or parting.over("gradient")):
            found.without_effect = parting
        is_too_noisy = is_too_noisy or judge.is_too_noisy(typical)
        if not is_too_noisy:
            _extend(found.stretches, number, typical)
    return found


def _over_their_limits(gaps: list[Gap]) -> list[Gap]:
    """Pick the gaps that count. Among many parameters one may just pass its limit by chance, so that does not."""
    over = [gap for gap in gaps if gap.excess > 1]
    counts = Counter(gap.what for gap in over if not gap.is_tentative)
    totals = Counter(gap.what for gap in gaps if not gap.is_tentative)
    telling = {what for what, count in counts.items() if count >= max(min(2, totals[what]), totals[what] / 4)}
    telling |= {gap.what for gap in over if gap.excess > CLEAR and not gap.is_tentative}
    return [gap for gap in over if gap.what in telling or gap.what == "before" or gap.is_tentative]


def _has_leapt(gaps: list[Gap]) -> bool:
    """Tell whether any gradient, or most weights, are over a tight limit. One weight alone leaps by chance."""
    leaps = [gap.what for gap in gaps if gap.tight_limit < min(gap.distance, gap.limit)]
    return "gradient" in leaps or 2 * leaps.count("after") > sum(gap.what == "after" for gap in gaps)


def _has_parted(parting: Parting) -> bool:
    """Tell whether a step's differences count.

    Other gradients can be made up for by other settings, as a summed loss is by a lower learning rate, or by another
    optimizer, such as one that clips by itself. Then only the weights can tell.
    """
    if parting.over("after") or parting.over("buffer"):
        return True
    if parting.over("gradient"):
        ours, theirs = ({group.optimizer for group in step.groups} for step in (parting.a, parting.b))
        return parting.setting is None and ours == theirs
    return parting.setting is not None and parting.setting.always_matters


def _earliest(parting: Parting, without_effect: Parting | None) -> Parting:
    """Go back to an earlier difference, if it is only now that its effect shows in the weights."""
    if without_effect is None or not parting.over("after"):
        return parting
    if parting.over("gradient") and not without_effect.over("gradient"):  # weights that agreed gave other gradients
        return parting
    return without_effect


def _extend(stretches: list[Stretch], number: int, limit: float) -> None:
    """Add a step that agrees. A limit of another order of magnitude begins a new stretch."""
    if stretches and _order(limit) <= _order(stretches[-1].limit):
        stretches[-1] = Stretch(stretches[-1].first, number, max(limit, stretches[-1].limit))
    else:
        stretches.append(Stretch(number, number, limit))


def _order(limit: float) -> int:
    return (limit > 1e-3) + (limit > 3e-2)
