"""Spikes of the loss and of the gradient norm, and the episodes that they come in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

from sapwood._text import printable
from sapwood.guard.history.series import NEGLIGIBLE, Band, Series, What
from sapwood.guard.history.steps import Step
from sapwood.guard.step.record import Measure

NOUNS: dict[What, str] = {"loss": "the loss", "gradient": "the gradient norm"}

MANY = 10
"""After this many spikes, minor ones are ignored, and those like the earlier ones are listed but not logged."""
_EPISODE = 5
"""An episode is over after this many ordinary values."""
_MINOR = 0.1
"""A spike below this share of the run's highest level is minor, as a small mistake of an overfitted model is."""


@dataclass(frozen=True)
class Spike:
    """A loss or a gradient norm far above the `usual` one. `str(spike)` is its warning.

    `module` is the one whose gradients grew the most, if any stand out. `rows` are searched for only if the update
    was `skipped`; they are in the batch of `rank`, `indices` are their places in the dataset, and `samples` describes
    them.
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
        text += " The batch was skipped." * self.skipped
        return "\n".join([text, *(f"  {'' if i else 'samples':9}{printable(t)}" for i, t in enumerate(self.samples))])


class Excess(NamedTuple):
    """A value above its band. It is `new` if it begins an episode, and `minor` if the series was once far higher."""

    what: What
    value: float
    band: Band
    new: bool
    minor: bool


class Detector:
    """A series of losses and one of gradient norms for each optimizer. It is shown only what all ranks agree on."""

    def __init__(self, series: Sequence[Any] = (), calm: int = _EPISODE, top_rates: Sequence[Any] = ()) -> None:
        self.series = {optimizer: (Series(**loss), Series(**norm)) for optimizer, loss, norm in series}
        self.top_rates: dict[int, float] = dict(top_rates)
        """By optimizer, the highest learning rate of any update."""
        self._calm = calm

    @property
    def is_calm(self) -> bool:
        """Whether no episode is going on."""
        return self._calm >= _EPISODE

    def is_spike(self, measure: Measure) -> bool:
        pairs = zip(self.series.get(measure.optimizer, ()), (measure.loss, measure.norm), strict=False)
        return any(value is not None and series.exceeded_by(value) for series, value in pairs)

    def add(self, measure: Measure, has_updated: bool) -> list[Excess]:
        if has_updated and measure.lr is not None and measure.lr > self.top_rates.get(measure.optimizer, 0):
            self.top_rates[measure.optimizer] = measure.lr
        if (pair := self.series.get(measure.optimizer)) is None:
            pair = self.series[measure.optimizer] = Series("loss"), Series("gradient")
        found = []
        for series, value in (pair[0], measure.loss), (pair[1], measure.norm):
            if value is not None and math.isfinite(value):
                calm = series.calm
                if band := series.add(value):
                    found.append(Excess(series.what, value, band, calm >= _EPISODE, 0 < value < _MINOR * series.top))
        self._calm = 0 if found else self._calm + 1
        return found

    def state_dict(self) -> dict[str, Any]:
        series = [[optimizer, loss.state_dict(), norm.state_dict()] for optimizer, (loss, norm) in self.series.items()]
        return {"series": series, "calm": self._calm, "top_rates": [*map(list, self.top_rates.items())]}


def is_like_many(spike: Spike, earlier: Sequence[Spike], steps: int) -> bool:
    """Whether the latest `steps` had many spikes of about this height, as the ends of a game give a critic's loss."""
    rises = [each.value - each.usual for each in earlier if each.what == spike.what and each.step > spike.step - steps]
    return len(rises) >= MANY and spike.value - spike.usual < 2 * max(rises)


def grown_modules(before: Sequence[Step], step: Step, least: float) -> list[str]:
    """Those whose gradient norm in `step` is over `least` times their usual one, the most grown first."""
    earlier, growth = [each.module_norms for each in before], {}
    for module, norm in step.module_norms.items():
        usual = median([norms[module] for norms in earlier if module in norms] or [0.0])
        if 0 < least * usual < norm and norm > NEGLIGIBLE * (step.grad_norm or 0):
            growth[module] = norm / usual
    return sorted(growth, key=growth.__getitem__, reverse=True)


def module_name(module: str) -> str:
    return f"module {printable(module)}" if module else "the model's own parameters"
