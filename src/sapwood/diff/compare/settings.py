"""Compares the settings of two sides' optimizers."""

import math
from typing import NamedTuple

from sapwood.diff.compare.pairing import Pair
from sapwood.diff.records import Group, Setting, Step

_ALWAYS_MATTER = frozenset(
    ["lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad", "maximize", "alpha", "rho"]
)
_NEVER_MATTER = frozenset(["foreach", "fused", "capturable", "differentiable", "initial_lr", "step"])
_TOLERANCE = 1e-6
"""Two schedules may work out the same learning rate in other ways, or keep it in a float32 tensor."""


class Mismatch(NamedTuple):
    name: str
    parameter: str
    a: Group
    b: Group

    @property
    def always_matters(self) -> bool:
        """Tell whether it is bound to change the training, if perhaps too slowly to be seen in a few steps."""
        return self.name in _ALWAYS_MATTER and self.a.optimizer == self.b.optimizer


def first_mismatch(a: Step, b: Step, pairs: list[Pair]) -> Mismatch | None:
    """Find a setting that both sides' optimizers have, and give another value for the same weights."""
    mismatches = []
    for pair in pairs:
        ours, theirs = _groups(a, pair.a), _groups(b, pair.b)
        for group, parameter in theirs:
            mismatches += [Mismatch(name, parameter, ours[0][0], group) for name in _unlike_all(group, ours)]
        for group, parameter in ours:
            mismatches += [Mismatch(name, parameter, group, theirs[0][0]) for name in _unlike_all(group, theirs)]
    return min(mismatches, key=lambda mismatch: mismatch.name not in _ALWAYS_MATTER, default=None)


def _groups(step: Step, positions: tuple[int, ...]) -> list[tuple[Group, str]]:
    """Give the groups that these parameters are in, each with the name of one of them."""
    names = {step.parameters[at].group: step.parameters[at].name for at in reversed(positions)}
    return [(step.groups[group], name) for group, name in names.items() if group is not None]


def _unlike_all(group: Group, others: list[tuple[Group, str]]) -> list[str]:
    """Name the settings for which each of the other groups has another value."""
    names = []
    for name, value in group.settings.items():
        values = [other.settings.get(name) for other, _ in others]
        if name not in _NEVER_MATTER and values and all(each is not None and _differ(value, each) for each in values):
            names.append(name)
    return names


def _differ(one: Setting, other: Setting) -> bool:
    ours, theirs = (value if isinstance(value, list) else [value] for value in (one, other))
    return not all(math.isclose(x, y, rel_tol=_TOLERANCE) for x, y in zip(ours, theirs, strict=False))
