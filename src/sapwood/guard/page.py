"""A core as a drawing, or as a page that opens on its finding."""

import functools
import itertools
import textwrap
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sapwood._files import PathLike
from sapwood._text import printable
from sapwood.guard.core import Core
from sapwood.guard.report import place
from sapwood.program.graph.routes import Route, route_through
from sapwood.program.inputs import Arguments, named_inputs
from sapwood.program.record import Record
from sapwood.program.render import drawing
from sapwood.program.render.page import page, templates
from sapwood.program.render.picture import BUDGET, Picture
from sapwood.program.render.view import Patterns, View, compiled
from sapwood.tree.rows import Row, row_of

_MAX_ROWS = 40
_EASY_TO_FOLLOW = 50
"""In a step of more operators, the modules away from the origin are folded, so that more of the way is in sight."""


@dataclass(frozen=True)
class _Stop:
    """The operators of one source line on the way to the damage, and the node of the first."""

    types: str
    where: str
    node: int | None


def draw(
    core: Core, path: PathLike, *, highlight: Patterns = (), depth: int | None = None, backward: bool = True
) -> None:
    """Draw the core's step with the way from origin to damage marked. An .html page also holds the finding."""
    if depth is None and core.way and _EASY_TO_FOLLOW < len(core.program.blocks[0].operators) <= BUDGET:
        depth = 1
    view = View(compiled(highlight), depth, backward, route=_route(core))
    drawing.draw(core.program, path, view, functools.partial(_page, core))


def _route(core: Core) -> Route:
    operators = core.program.blocks[0].operators
    if not all(isinstance(position, int) and 0 <= position < len(operators) for position in core.way):
        raise ValueError(f"{printable(core.path)} is damaged: its way to the damage leaves its program")
    finding = core.finding
    if finding.phase in ("input", "state"):
        caption = f"first read of {finding.leaf or 'the bad value'}"
        return route_through(core.program, core.way, _variable_of_leaf(core), caption)
    return route_through(core.program, core.way, caption=f"backward of {finding.op}" * (finding.phase == "backward"))


def _variable_of_leaf(core: Core) -> str:
    """A finding numbers the positional arguments, where a program has the names of the step's parameters."""
    leaves = [each.name for each in named_inputs((core.args, core.kwargs)) if isinstance(each.leaf, Tensor)]
    inputs = [variable.name for variable in core.program.blocks[0].variables if variable.role == "input"]
    if core.finding.phase == "input" and core.finding.leaf in leaves and len(leaves) == len(inputs):
        return inputs[leaves.index(core.finding.leaf)]
    return core.finding.leaf or ""


def _page(core: Core, program: Record, picture: Picture, svg: str) -> str:
    title, _, outcome = printable(core.finding.headline).partition(". ")
    sections = [(label, lines) for label, lines in core.finding.sections() if label != "core"]
    return page(
        program,
        picture,
        svg,
        templates("sapwood.guard").get_template("core.html"),
        title=title,
        outcome=outcome,
        weights=core.finding.weights,
        sections=sections,
        sources=[_excerpt(core, file, lines) for file, lines in core.sources.items() if lines],
        way=_stops(core, picture),
        batch=_rows((core.args, core.kwargs)),
        origin_inputs=_rows(((core.origin_inputs,), {})),
        versions=printable(" · ".join(f"{name} {version}" for name, version in core.versions.items())),
    )


def _excerpt(core: Core, file: str, lines: dict[int, str]) -> tuple[str, list[tuple[int, str, bool]]]:
    """The file's name, and for each line its number, its text and whether it is the guilty one."""
    numbers = sorted(lines)
    texts = textwrap.dedent("\n".join(printable(lines[number].expandtabs(4), 400) for number in numbers)).split("\n")
    guilty = core.finding.line if file == core.finding.file else None
    return printable(file), [(number, text, number == guilty) for number, text in zip(numbers, texts, strict=True)]


def _stops(core: Core, picture: Picture) -> list[_Stop]:
    operators = core.program.blocks[0].operators
    nodes = {step.position: index for index, node in enumerate(picture.nodes) for step in node.steps}

    def where(position: int) -> str:
        operator = operators[position]
        return " · ".join(
            filter(None, [operator.phase, operator.module, operator.file and place(operator.file, operator.line)])
        )

    stops = []
    for text, group in itertools.groupby(core.way, where):
        positions = list(group)
        types = ", ".join(dict.fromkeys(operators[p].type.removeprefix("aten.").partition(".")[0] for p in positions))
        stops.append(_Stop(printable(types, 80), printable(text, 160), nodes.get(positions[0])))
    return stops


def _rows(arguments: Arguments) -> tuple[list[Row], int]:
    """The first rows, and how many more there are. The plain values in lists, such as the samples' ids, get none."""
    inputs = [
        each for each in named_inputs(arguments) if not each.in_list or isinstance(each.leaf, Tensor | np.ndarray)
    ]
    return [row_of(each.name, each.leaf, digits=4) for each in inputs[:_MAX_ROWS]], len(inputs[_MAX_ROWS:])
