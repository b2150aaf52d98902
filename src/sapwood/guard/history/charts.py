"""A history as line charts, in percent of their width and height, for a template to draw."""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from sapwood._text import printable
from sapwood.guard.history import rates
from sapwood.guard.history.steps import Step, by_optimizer

_MOST_LINES = 3
_CLOSE_UP = 40
"""So many steps fit a phone's width with a few pixels for each."""
_LEAD = 10
"""A close-up of a rise begins so many steps before it, to show what was usual."""
_LABEL_WIDTH = 12
"""The room that a step's number takes, in percent of a plot's width."""
_FIELDS = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate", "scale": "the loss scale"}

Lines = dict[str, list[tuple[int, float | None]]]


class Chart(NamedTuple):
    """`paths` are SVG's, by their labels. `low` and `high` are the values at the bottom and the top."""

    title: str
    paths: dict[str, str]
    low: float
    high: float
    is_logarithmic: bool
    values: dict[str, dict[int, str]]
    """By label and step, as text. Those that are not finite are among them."""


class Plot(NamedTuple):
    """Charts over the steps `first` to `last`. `marks` are places on that axis, by what happened there."""

    charts: list[Chart]
    first: int
    last: int
    marks: dict[str, list[float]]
    marked: dict[str, list[int]]
    """The steps of those marks."""
    labels: dict[int, float]
    """The places of as many of those steps as have room for their numbers."""


def close_up_of(history: Sequence[Step], diverged_since: int | None) -> Plot | None:
    """Plot the last steps, if they are a small part of the history. A rise is shown from its beginning."""
    if not history:
        return None
    first, last = min(step.step for step in history), max(step.step for step in history)
    start = last - _CLOSE_UP
    if diverged_since is not None and 2 * (last - diverged_since + _LEAD) <= last - first:
        start = min(start, diverged_since - _LEAD)
    if 2 * (last - start) > last - first:
        return None
    return plot_of([step for step in history if step.step >= start], diverged_since)


def plot_of(history: Sequence[Step], diverged_since: int | None) -> Plot | None:
    """Plot a history. None if there is no line to draw."""
    first, last = min((s.step for s in history), default=0), max((s.step for s in history), default=0)
    if first == last:
        return None
    charts = [chart for title, lines in _lines_of(history).items() if (chart := chart_of(title, lines, first, last))]
    if not charts:
        return None

    def place(step: int) -> float:
        return round(100 * (step - first) / (last - first), 2)

    marked: dict[str, list[int]] = {}
    if diverged_since is not None and first <= diverged_since <= last:
        marked["diverged"] = [diverged_since]
    for step in history:
        if step.outcome != "ok":
            marked.setdefault(step.outcome, []).append(step.step)
    labels: dict[int, float] = {}
    for kind in sorted(marked, key=lambda kind: (kind != "failed", kind != "diverged")):
        for number in reversed(marked[kind]):
            if all(abs(place(number) - other) >= _LABEL_WIDTH for other in labels.values()):
                labels[number] = place(number)
    marks = {kind: list(map(place, numbers)) for kind, numbers in marked.items()}
    return Plot(charts, first, last, marks, marked, labels)


def _lines_of(history: Sequence[Step]) -> dict[str, Lines]:
    """Give the lines of each chart, by its title."""
    optimizers = list(by_optimizer(history).items())[:_MOST_LINES]
    lines: dict[str, Lines] = {
        title: {whose.removeprefix(" of "): [(s.step, getattr(s, name)) for s in steps] for whose, steps in optimizers}
        for name, title in _FIELDS.items()
    }
    if any(step.rates for _, steps in optimizers for step in steps):
        lines[_FIELDS["lr"]] = _rates_by_group(optimizers)
    norms = [(step.step, step.module_norms) for step in history if step.gradients]
    # Among norms that have overflowed none is the largest, so the last step with no such norm chooses.
    finite = [step for step in history if step.gradients and math.isfinite(step.grad_norm or 0.0)]
    if finite and len(latest := finite[-1].module_norms) > 1:
        lines["the modules with the largest gradients"] = {
            printable(module, 60) or "the model's own": [(number, each.get(module)) for number, each in norms]
            for module in heapq.nlargest(_MOST_LINES, latest, key=latest.__getitem__)
        }
    return lines


def _rates_by_group(optimizers: Sequence[tuple[str, list[Step]]]) -> Lines:
    """Give a line for each group whose rates are like no other's, first for the one that rose the most."""
    lines: Lines = {}
    for whose, steps in optimizers:
        for group in dict.fromkeys([rates.most_risen(steps), *range(rates.count_groups(steps))]):
            line = [(step.step, step.rate(group)) for step in steps]
            if line not in lines.values() and len(lines) < _MOST_LINES:
                lines[f"group {group}{whose}"] = line
    return lines


def chart_of(title: str, lines: Lines, first: int, last: int) -> Chart | None:
    """Values that span more than a factor of 20 get a logarithmic axis.

    >>> chart = chart_of("loss", {"": [(0, 1.0), (1, None), (2, 10.0), (3, 100.0), (4, math.nan)]}, 0, 4)
    >>> chart.paths, chart.low, chart.high, chart.is_logarithmic
    ({'': 'M0,100 50,50 75,0'}, 1.0, 100.0, True)
    >>> chart.values
    {'': {0: '1', 2: '10', 3: '100', 4: 'nan'}}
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
    texts = {label: {x: f"{y:.4g}" for x, y in lines[label] if y is not None} for label in known}
    return Chart(title, paths, low, high, is_logarithmic, texts)
