"""A core as a drawing, or as a page that opens on its finding."""

import functools
import itertools
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from sapwood._files import PathLike
from sapwood._text import printable
from sapwood.guard.core import contents
from sapwood.guard.core.read import Core
from sapwood.guard.history.charts import close_up_of, plot_of
from sapwood.guard.history.divergence import in_a_line
from sapwood.program.inputs import Input, named_inputs
from sapwood.program.render import drawing
from sapwood.program.render.listing import file_and_line
from sapwood.program.render.page import page
from sapwood.program.render.picture import BUDGET, Picture
from sapwood.program.render.routes import route_through
from sapwood.program.render.view import MarkedWay, Patterns, View, compiled
from sapwood.tree.rows import Row, row_of

_MAX_ROWS = 40
_EASY_TO_FOLLOW = 50
"""In a step of more operators, the modules away from the origin are folded, so that more of the way is in sight."""


@dataclass(frozen=True)
class _Link:
    """A node, and the positions of the operators to mark in it."""

    node: int
    operators: Iterable[int] = ()


@dataclass(frozen=True)
class _Table:
    """Statistics. `more` counts the rows that are left out, and `remarks` say what a row is, by its name."""

    id: str
    heading: str
    rows: list[Row]
    more: int
    remarks: dict[str, str] = field(default_factory=dict)


def draw(
    core: Core, path: PathLike, *, highlight: Patterns = (), depth: int | None = None, backward: bool = True
) -> None:
    """Draw the core's step with the way from origin to damage marked. An .html page also holds the finding."""
    core = _without_credentials(core)
    if depth is None and core.way and _EASY_TO_FOLLOW < len(core.program.blocks[0].operators) <= BUDGET:
        depth = 1
    view = View(compiled(highlight), depth, backward, route=_route(core))
    drawing.draw(core.program, path, view, functools.partial(_page, core))


def _without_credentials(core: Core) -> Core:
    """Mask the source lines, which an older release stored as they were."""
    sources = {file: contents.masked_lines(lines) for file, lines in core.sources.items()}
    return replace(core, finding=contents.masked_finding(core.finding), sources=sources)


def _route(core: Core) -> MarkedWay:
    """Find the way from origin to damage in the core's program, with the captions of its two ends."""
    operators = core.program.blocks[0].operators
    if not all(isinstance(position, int) and 0 <= position < len(operators) for position in core.way):
        raise ValueError(
            f"{printable(core.path)} is damaged: its path to the damage names an operator that is not in its program"
        )
    finding = core.finding
    variable, caption = None, ""
    if finding.phase in ("input", "state"):
        variable = _variable_of_leaf(core)
        caption = f"first read of {finding.leaf or 'the bad value'}"
    elif _is_in_a_derivative(core):
        caption = f"backward of {finding.op}"
    damage = printable(finding.then or "").rpartition(" -> ")[2]
    route = replace(route_through(core.program, core.way, variable), caption=caption, damage=damage)
    if finding.error is not None and finding.then is None:  # a call has refused a finite value, and nothing is damaged
        return replace(route, caption=f"raised {finding.error}", end=None)
    if finding.error is not None and route.end == route.start:  # what raised over the value ran no operator
        return replace(route, end=None)
    if _stops_at_the_loss(core):
        return _ending_at_the_loss(route, core)
    # The way may stop at another gradient than the one that the finding names.
    if (named := re.match(r"gradients? of ([^\s;]+)", damage)) and f"{named[1]}.grad" not in route.variables:
        writers = [position for position, each in enumerate(operators) if f"{named[1]}.grad" in each.writes]
        return replace(route, end=writers[-1] if writers and core.way else None)
    return route


def _stops_at_the_loss(core: Core) -> bool:
    """Tell whether the way ends in the value that a backward pass begins from."""
    operators = core.program.blocks[0].operators
    seeds = [each for each in operators if each.phase == "backward" and _short_name(each.type) == "ones_like"]
    losses = {name for seed in seeds for name in seed.reads}
    return bool(core.way) and not losses.isdisjoint(operators[core.way[-1]].writes)


def _ending_at_the_loss(route: MarkedWay, core: Core) -> MarkedWay:
    """End a route at the loss. The gradients may be bad too, but the backward pass does not read the loss's value."""
    last = core.way[-1]
    return replace(
        route,
        operators=frozenset(position for position in route.operators if position <= last),
        variables=frozenset(core.program.blocks[0].operators[last].writes),
        end=last,
        damage="the loss",
    )


def _is_in_a_derivative(core: Core) -> bool:
    """Tell a derivative from a forward call that activation checkpointing runs again in the backward pass."""
    return (core.finding.origin or "").startswith("backward of ")


def _variable_of_leaf(core: Core) -> str:
    """Name the finding's leaf as the program does. A finding numbers the positional arguments."""
    leaves = [each.name for each in named_inputs((core.args, core.kwargs)) if isinstance(each.leaf, Tensor)]
    inputs = [variable.name for variable in core.program.blocks[0].variables if variable.role == "input"]
    if core.finding.phase == "input" and core.finding.leaf in leaves and len(leaves) == len(inputs):
        return inputs[leaves.index(core.finding.leaf)]
    return core.finding.leaf or ""


def _page(core: Core, picture: Picture, svg: str) -> str:
    title, _, outcome = printable(core.finding.headline).partition(". ")
    links = _Links(core, picture)
    history, diverged_since = core.history, core.finding.diverged_since
    bars = in_a_line(history)  # the plot takes their place
    shown = replace(core.finding, core_path=None, history=tuple(line for line in core.finding.history if line != bars))
    return page(
        picture,
        svg,
        "core.html",
        "sapwood.guard",
        title=title,
        outcome=outcome,
        weights="diverged" if diverged_since is not None and shown.weights != "damaged" else shown.weights,
        sections=[(label, [links.in_text(line) for line in lines]) for label, lines in shown.sections()],
        sources=[(printable(file), _excerpt(core, file, links)) for file, lines in core.sources.items() if lines],
        tables=[*_origin_tables(core), _table("batch", "The batch", named_inputs((core.args, core.kwargs)))],
        plot=plot_of(history, diverged_since),
        close_up=close_up_of(history, diverged_since),
        way=_stops(core, links),
        has_damage=picture.route.end is not None,
        versions=printable(" · ".join(f"{name} {version}" for name, version in core.versions.items())),
    )


class _Links:
    """Finds the nodes of what a finding speaks of. What is not drawn has no link."""

    def __init__(self, core: Core, picture: Picture) -> None:
        self._finding, self._way, self._operators = core.finding, core.way, core.program.blocks[0].operators
        self._nodes = {step.position: index for index, node in enumerate(picture.nodes) for step in node.steps}
        marked = {mark: index for index, node in enumerate(picture.nodes) for mark in node.marks}
        self._origin = _Link(marked["start"], core.way[:1]) if "start" in marked else None
        self._damage = _Link(marked["damage"], [picture.route.end or 0]) if "damage" in marked else None
        self._damaged = picture.route.damage
        self._places: dict[str, list[int]] = {}
        for position, operator in enumerate(self._operators):
            self._places.setdefault(file_and_line(operator.file, operator.line), []).append(position)

    def to(self, positions: list[int]) -> _Link | None:
        """Link to the first of these operators that is drawn."""
        node = next((self._nodes[position] for position in positions if position in self._nodes), None)
        return None if node is None else _Link(node, [p for p in positions if self._nodes.get(p) == node])

    def to_line(self, place: str, *, file: str | None = None, op: str = "") -> _Link | None:
        """Link to a line, which may run in every layer: to `op` on the way, else on the way, else near the origin."""
        positions = {p for p in self._places.get(place, ()) if file in (None, self._operators[p].file)}
        on_way = [position for position in self._way if position in positions]
        named = [p for p in self._way[1:] if p in positions and _short_name(self._operators[p].type).strip("_") == op]
        nearest = sorted(positions, key=lambda position: abs(position - next(iter(self._way), 0)))
        return self.to(named) or self.to(on_way) or self.to(nearest)

    def in_text(self, text: str) -> list[tuple[str, _Link | None]]:
        """Split a line of the finding into parts: the origin, each `file.py:12` and the damage have links."""
        if text == printable(self._finding.origin or ""):
            return [(text, self._origin)]
        is_way = text == printable(self._finding.then or "")
        end = self._damaged if is_way and text.endswith(self._damaged) else ""
        words, *rest = re.split(r"([^\s(]+:\d+)", text.removesuffix(end))
        parts: list[tuple[str, _Link | None]] = [(words, None)]
        for place, after in zip(rest[::2], rest[1::2], strict=True):
            op = parts[-1][0].removesuffix(" (").rpartition(" ")[2]  # as in "NaN in mul (model.py:12)"
            parts += [(place, self.to_line(place, op=op)), (after, None)]
        return [part for part in [*parts, (end, self._damage)] if part[0]]


def _excerpt(core: Core, file: str, links: _Links) -> list[tuple[int, str, bool, _Link | None]]:
    """Give for each line its number, its text, whether it is the guilty one, and its link."""
    lines = sorted(core.sources[file].items())
    texts = textwrap.dedent("\n".join(printable(text.expandtabs(4), 400) for _, text in lines)).split("\n")
    guilty = core.finding.line if file == core.finding.file else None
    return [
        (number, text, number == guilty, links.to_line(file_and_line(file, number), file=file))
        for (number, _), text in zip(lines, texts, strict=True)
    ]


def _stops(core: Core, links: _Links) -> list[tuple[str, str, _Link | None]]:
    """List the way, a source line at a time: its operators' names, where they ran, and its link."""
    operators = core.program.blocks[0].operators

    def where(position: int) -> str:
        operator = operators[position]
        return " · ".join(filter(None, [operator.phase, operator.module, file_and_line(operator.file, operator.line)]))

    stops = []
    for text, group in itertools.groupby(core.way, where):
        positions = list(group)
        names = ", ".join(dict.fromkeys(_short_name(operators[position].type) for position in positions))
        stops.append((printable(names, 80), printable(text, 160), links.to(positions)))
    return stops


def _short_name(operator: str) -> str:
    return operator.removeprefix("aten.").partition(".")[0]


def _origin_tables(core: Core) -> list[_Table]:
    """Tabulate the origin's inputs. For a derivative, which the user never called, the forward call's come first."""
    operands = named_inputs(((), core.origin_inputs), parameters=())
    if not _is_in_a_derivative(core):
        return [_table("origin-inputs", "The origin's inputs", operands)]
    op, inner = core.finding.op, _short_name(core.operator or "")
    forward = named_inputs(((), core.forward_inputs), parameters=())
    table = _table("origin-inputs", f"The operands of {inner}, inside the backward of {op}", operands)
    return [
        _table("forward-inputs", f"What {op} was given in the forward pass", forward),
        replace(table, remarks=_operand_remarks(core)),
    ]


def _operand_remarks(core: Core) -> dict[str, str]:
    """Give for each operand of the origin its name in the drawing and where it came from."""
    block = core.program.blocks[0]
    if not core.way or block.operators[core.way[0]].type != core.operator:
        return {}
    roles = {variable.name: variable.role for variable in block.variables}
    writers = {name: each for each in block.operators[: core.way[0]] for name in each.writes}

    def remark(name: str) -> str:
        if roles.get(name) == "gradient":
            return f"{name}, the incoming gradient"
        if name in writers and writers[name].phase == "backward":
            return f"{name}, made by {_short_name(writers[name].type)} in the backward pass"
        return f"{name}, saved by the forward pass"

    slots = block.operators[core.way[0]].inputs
    return {slot: printable(remark(names[0]), 160) for slot, names in slots.items() if len(names) == 1}


def _table(id: str, heading: str, inputs: list[Input]) -> _Table:
    """Tabulate `inputs`. The plain values in lists, such as the samples' ids, get no row."""
    inputs = [each for each in inputs if isinstance(each.leaf, Tensor | np.ndarray) or not each.in_list]
    rows = [row_of(each.name, each.leaf, digits=4) for each in inputs[:_MAX_ROWS]]
    return _Table(id, printable(heading), rows, len(inputs) - len(rows))
