"""Spikes of the loss and of the gradient norm, and the episodes that they come in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from sapwood._text import printable
from sapwood.guard.history.series import Band, Series, What
from sapwood.guard.history.steps import Step
from sapwood.guard.step.gate import Measure

NOUNS: dict[What, str] = {"loss": "the loss", "gradient": "the gradient norm"}

_EPISODE = 5
"""An episode is over after this many ordinary values."""


@dataclass(frozen=True)
class Spike:
    """A loss or a gradient norm far above the `usual` one. `str(spike)` is its warning.

    `module` is the one whose gradients grew the most, if any stand out. `rows` are searched for only if the update
    was `skipped`; `indices` are their places in the dataset, and `samples` describes them.
    """

    step: int
    what: What
    value: float
    usual: float
    module: str | None = None
    rows: list[int] | None = None
    indices: list[int] | None = None
    skipped: bool = False
    rank: int = 0
    samples: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"step {self.step}: {NOUNS[self.what]} spiked to {self.value:.4g}, where {self.usual:.4g} is usual."
        if self.module is not None:
            text += f" The gradients grew most in {module_name(self.module)}."
        text += " The update was skipped." * self.skipped
        return "\n".join([text, *(f"  {'' if i else 'samples':9}{printable(t)}" for i, t in enumerate(self.samples))])


class Excess(NamedTuple):
    """A value above its band. It is `new` if it begins an episode of its series."""

    what: What
    value: float
    band: Band
    new: bool


class Detector:
    """A series of losses and one of gradient norms for each optimizer. It is shown only what all ranks agree on."""

    def __init__(self, state: Sequence[Any] = ()) -> None:
        self.series = {position: (Series(**loss), Series(**norm)) for position, loss, norm in state}

    @property
    def is_calm(self) -> bool:
        """Whether no episode is going on."""
        return all(series.calm >= _EPISODE for pair in self.series.values() for series in pair)

    def begins_episode(self, found: Sequence[Excess]) -> bool:
        """Whether these values, the latest, are all that there is of an episode."""
        troubled = sum(series.calm < _EPISODE for pair in self.series.values() for series in pair)
        return all(excess.new for excess in found) and troubled <= len(found)

    def is_spike(self, measure: Measure) -> bool:
        pairs = zip(self.series.get(measure.optimizer, ()), (measure.loss, measure.norm), strict=False)
        return any(value is not None and series.exceeded_by(value) for series, value in pairs)

    def add(self, measure: Measure) -> list[Excess]:
        if (pair := self.series.get(measure.optimizer)) is None:
            pair = self.series[measure.optimizer] = Series("loss"), Series("gradient")
        found = []
        for series, value in (pair[0], measure.loss), (pair[1], measure.norm):
            if value is not None and math.isfinite(value):
                calm = series.calm
                if band := series.add(value):
                    found.append(Excess(series.what, value, band, calm >= _EPISODE))
        return found

    def state(self) -> list[Any]:
        return [[position, loss.state_dict(), norm.state_dict()] for position, (loss, norm) in self.series.items()]


def growth_by_module(before: Sequence[Step], step: Step) -> dict[str, float]:
    """Each module's gradient norm in `step`, over its usual one. Those with next to no share of it are left out."""
    earlier = [each.module_norms for each in before]
    growth = {}
    for module, norm in step.module_norms.items():
        usual = median([norms[module] for norms in earlier if module in norms] or [0.0])
        if usual > 0 and norm > 0.01 * (step.grad_norm or 0):
            growth[module] = norm / usual
    return growth


def module_name(module: str) -> str:
    return printable(module) or "the model's own parameters"
