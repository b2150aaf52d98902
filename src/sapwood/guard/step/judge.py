"""From what a step has left behind to its verdict. These functions read no tensor and ask no rank."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sapwood._finite import masks
from sapwood.guard.step.damage import Damage
from sapwood.guard.step.results import Role
from sapwood.guard.step.verdict import Fault, Healthy, Overflow, Unclear, Verdict


class StepFacts(NamedTuple):
    """What one rank has seen."""

    damage: Collection[Damage]
    roles: Mapping[Damage, Role]
    """What each damaged part of the result is."""
    stopped: bool
    overflowed: bool
    accumulated: bool
    scale: float | None
    is_strict: bool


class Claims(NamedTuple):
    """What a rank tells the others. A claim holds for all if any rank makes it."""

    is_fault: bool
    is_fatal: bool
    is_unclear: bool
    overflowed: bool
    in_weights: bool


def claims_of(facts: StepFacts) -> Claims:
    """Say what this rank's own damage amounts to.

    >>> facts = StepFacts([Damage("gradient", "w", True)], {}, False, True, False, 1024.0, True)
    >>> verdict_of(facts, claims_of(facts))
    Overflow(scale=1024.0, damage=(Damage(kind='gradient', name='w', nan=True),))
    """
    unclear = [damage for damage in facts.damage if _is_unclear(damage, facts)]
    harmful = [damage for damage in facts.damage if damage not in unclear and not _is_harmless(damage, facts)]
    return Claims(
        is_fault=facts.stopped or bool(harmful),
        is_fatal=facts.stopped or any(map(_is_fatal, harmful)),
        is_unclear=bool(unclear),
        overflowed=facts.overflowed,
        in_weights=any(damage.in_weights for damage in facts.damage),
    )


def verdict_of(facts: StepFacts, agreed: Claims) -> Verdict:
    """Give the verdict of a rank that has seen `facts`, once the ranks have `agreed` on their claims."""
    metrics = tuple(damage for damage in facts.damage if facts.roles.get(damage) == "metric")
    damage = tuple(each for each in facts.damage if each not in metrics)
    if agreed.overflowed and not any(each.kind == "gradient" for each in damage):
        damage += (Damage("gradient", "", nan=True),)  # the scaler saw it, and we did not
    if agreed.is_fault:
        return Fault(
            damage,
            stopped=facts.stopped,
            overflowed=agreed.overflowed,
            in_weights=agreed.in_weights,
            is_fatal=agreed.is_fatal,
        )
    if agreed.is_unclear:
        return Unclear(damage, agreed.overflowed)
    if agreed.overflowed:
        return Overflow(facts.scale or 1.0, damage)
    return Healthy(facts.accumulated, metrics)


def _is_harmless(damage: Damage, facts: StepFacts) -> bool:
    if damage.kind == "gradient":
        return facts.overflowed
    return facts.roles.get(damage) == "metric"


def _is_unclear(damage: Damage, facts: StepFacts) -> bool:
    """Tell whether only a replay can show what a value is: a loss or a metric, the model's doing or the script's."""
    if damage.kind == "buffer":
        return not facts.is_strict and not masks.is_running_statistic(damage.name)
    return facts.roles.get(damage) == "unclear"


def _is_fatal(damage: Damage) -> bool:
    """Tell whether a run cannot go on with this damage. No later step takes a NaN out of either of these."""
    if damage.kind == "buffer":
        return masks.is_running_statistic(damage.name)
    return damage.kind == "parameter"
