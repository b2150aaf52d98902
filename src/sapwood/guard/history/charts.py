"""A history as line charts, in percent of their width and height, for a template to draw."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from sapwood._text import printable
from sapwood.guard.history.steps import Step, by_optimizer

_MOST_LINES = 3
_FIELDS = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate", "scale": "the scaler's scale"}

Lines = dict[str, list[tuple[int, float | None]]]


class Chart(NamedTuple):
    """`paths` are SVG's, by their labels. `low` and `high` are the values at the bottom and the top."""

    title: str
    paths: dict[str, str]
    low: float
    high: float
    is_logarithmic: bool


class Plot(NamedTuple):
    """Charts over the steps `first` to `last`. `marks` are places on that axis, by what happened there."""

    charts: list[Chart]
    first: int
    last: int
    marks: dict[str, list[float]]


def plot_of(history: Sequence[Step], diverged_since: int | None) -> Plot | None:
    """None if there is no line to draw."""
    first, last = min((s.step for s in history), default=0), max((s.step for s in history), default=0)
    optimizers = list(by_optimizer(history).items())[:_MOST_LINES]
    lines: dict[str, Lines] = {
        title: {whose.removeprefix(" of "): [(s.step, getattr(s, name)) for s in steps] for whose, steps in optimizers}
        for name, title in _FIELDS.items()
    }
    norms = [(step.step, step.module_norms) for step in history if step.gradients]
    if norms and len(latest := norms[-1][1]) > 1:
        lines["the modules with the largest gradients"] = {
            printable(module, 60) or "the model's own": [(number, each.get(module)) for number, each in norms]
            for module in heapq.nlargest(_MOST_LINES, latest, key=latest.__getitem__)
        }
    charts = [chart for title in lines if first < last and (chart := chart_of(title, lines[title], first, last))]
    events = [("diverged", diverged_since), *((s.outcome, s.step) for s in history if s.outcome != "ok")]
    marks: dict[str, list[float]] = {}
    for kind, step in events if charts else ():
        if step is not None and first <= step <= last:
            marks.setdefault(kind, []).append(round(100 * (step - first) / (last - first), 2))
    return Plot(charts, first, last, marks) if charts else None


def chart_of(title: str, lines: Lines, first: int, last: int) -> Chart | None:
    """Values that span more than a factor of 20 get a logarithmic axis.

    >>> chart_of("loss", {"": [(0, 1.0), (1, None), (2, 10.0), (3, 100.0), (4, math.nan)]}, 0, 4)
    Chart(title='loss', paths={'': 'M0,100 50,50 75,0'}, low=1.0, high=100.0, is_logarithmic=True)
    """
    known = {label: [(x, y) for x, y in line if y is not None and math.isfinite(y)] for label, line in lines.items()}
    if not (known := {label: line for label, line in known.items() if len(line) > 1}):
        return None
    values = [y for line in known.values() for _, y in line]
    low, high = min(values), max(values)
    is_logarithmic = 0 < 20 * low < high
    axis = math.log if is_logarithmic else float

    def point(x: int, y: float) -> str:
        height = (axis(y) - axis(low)) / (axis(high) - axis(low)) if low < high else 0.5
        return f"{100 * (x - first) / (last - first):.4g},{100 - 100 * height:.3g}"

    paths = {label: "M" + " ".join(point(*each) for each in line) for label, line in known.items()}
    return Chart(title, paths, low, high, is_logarithmic)
