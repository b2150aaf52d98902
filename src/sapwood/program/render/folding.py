"""Grouping a program's steps into few enough boxes to lay out and to read.

Modules fold first. Where they are missing or too flat, neighbouring boxes fold into runs, cut where the least data
crosses. Boxes stay in an order in which they could run, so folding never makes a cycle.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from sapwood.program.render.flow import FlowOperator

MAX_DEPTH = 12
MAX_SIDE_BY_SIDE = 4
_MAX_FEEDER_CHAIN = 3
_TOO_COARSE = 8
"""With fewer boxes than this in a phase, a drawing says too little: the next depth, cut into runs, is better."""

Path = tuple[str, ...]


@dataclass(slots=True, eq=False)
class Box:
    """Steps drawn as one. `inside` is the module around it; `title` names the module or optimizer that it is."""

    steps: list[FlowOperator]
    inside: Path
    title: str | None = None
    feeders: list[FlowOperator] = field(default_factory=list)

    @property
    def folded(self) -> bool:
        return self.title is not None or len(self.steps) > 1

    @property
    def members(self) -> list[FlowOperator]:
        return self.feeders + self.steps

    @property
    def section(self) -> tuple[str, int]:
        return self.steps[0].operator.phase, self.steps[0].block


def shared_start(paths: Sequence[Sequence[str]]) -> Path:
    """
    >>> shared_start([("a", "b", "c"), ("a", "b"), ("a", "b", "d")])
    ('a', 'b')
    """
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in levels)


def module_path(module: str | None) -> Path:
    return tuple(module.split(".", MAX_DEPTH - 1)) if module else ()


def unfolded(steps: list[FlowOperator], pinned: Collection[FlowOperator]) -> list[Box]:
    """A box for each operator. One that only prepares a weight or a constant becomes a feeder of its reader."""
    boxes = {step: Box([step], module_path(step.operator.module)) for step in steps}
    chain: dict[FlowOperator, int] = {}
    for step in steps:
        lengths = [
            chain.get(v.writer, math.inf) if v.writer else 0 if v.variable.persistable else math.inf for v in step.reads
        ]
        length = max(lengths, default=0) + 1
        if length <= _MAX_FEEDER_CHAIN and step not in pinned and (reader := _only_reader(step)):
            chain[step] = int(length)
            boxes[reader].feeders += boxes.pop(step).members
    return list(boxes.values())


def _only_reader(step: FlowOperator) -> FlowOperator | None:
    if step.operator.blocks or any(value.is_result or value.variable.role == "input" for value in step.writes):
        return None
    readers = {
        reader for value in step.writes for reader in value.readers if reader.operator.phase == step.operator.phase
    }
    if len(readers) != 1:
        return None
    reader = readers.pop()
    same_place = reader.block == step.block and step.operator.module in (None, reader.operator.module)
    return reader if same_place else None


def with_unconnected_together(boxes: list[Box], pinned: Collection[FlowOperator]) -> list[Box]:
    """Fold the operators that only make something that nothing reads, which would stand in one long row."""
    sections: dict[tuple[str, int], list[Box]] = {}
    for box in boxes:
        step = box.steps[0]
        idle = step.writes and not any(v.readers or v.is_result or v.variable.role == "input" for v in step.writes)
        if idle and not (step.reads or step.operator.blocks or box.inside or step in pinned):
            sections.setdefault(box.section, []).append(box)
    rows = [row for row in sections.values() if len(row) > MAX_SIDE_BY_SIDE]
    folds = {row[-1]: Box([box.steps[0] for box in row], (), "unconnected") for row in rows}
    gone = {box for row in rows for box in row[:-1]}
    return [folds.get(box, box) for box in boxes if box not in gone]


def with_feeders_apart(boxes: list[Box]) -> list[Box]:
    """`boxes`, with the feeders of each lone operator drawn as operators too."""
    apart = []
    for box in boxes:
        apart += [box] if box.folded else [Box([step], box.inside) for step in box.members]
    return apart


def by_module(boxes: list[Box], depth: int, pinned: Collection[FlowOperator], also: Collection[Path] = ()) -> list[Box]:
    """Fold the optimizer, and each call of a module that is `depth` levels down or in `also`.

    The modules around a pinned step stay open.
    """
    stay_open: set[tuple[str, Path]] = {
        (step.operator.phase, path[:length])
        for step in pinned
        for path in [module_path(step.operator.module)]
        for length in range(len(path) + 1)
    }
    folded: list[Box] = []
    order: dict[FlowOperator, int] = {}
    latest: dict[tuple[tuple[str, int], Path], int] = {}
    for box in boxes:
        level = min(depth, len(box.inside)) if box.inside in also else depth
        path = None if box.steps[0] in pinned else _fold_path(box, level, stay_open)
        index = len(folded)
        if path is None:
            folded.append(box)
        else:
            # Joining an earlier call is right only if nothing drawn since then lies between the two.
            earlier = latest.get((box.section, path), -1)
            if earlier >= 0 and all(order.get(step, -1) <= earlier for step in box.steps[0].predecessors()):
                index = earlier
            else:
                latest[box.section, path] = index
                title = ".".join(path) or ("optimizer" if box.section[0] == "optimizer" else "model")
                folded.append(Box([], path[:-1], title))
            folded[index].steps += box.steps
            folded[index].feeders += box.feeders
        order.update(dict.fromkeys(box.members, index))
    return folded


def _fold_path(box: Box, depth: int, stay_open: set[tuple[str, Path]]) -> Path | None:
    operator = box.steps[0].operator
    if operator.phase == "optimizer":
        return ()
    if operator.module is None:
        return None
    paths = (box.inside[:length] for length in range(depth, len(box.inside) + 1))
    return next((path for path in paths if (operator.phase, path) not in stay_open), None)


def to_fit(boxes: list[Box], budget: int, pinned: Collection[FlowOperator]) -> tuple[list[Box], int | None]:
    """About `budget` boxes at most, and the depth at which modules were folded, if any were."""
    finer, finer_depth = boxes, None
    modules = {box.inside for box in boxes} - {()}
    leaves = modules - {path[:length] for path in modules for length in range(len(path))}
    deepest = max(map(len, modules), default=0)
    for depth in range(deepest + 1, 0, -1):  # the first of these folds only the optimizer
        folded = by_module(boxes, depth, pinned, leaves if depth <= deepest else ())
        if len(folded) <= budget:
            phases = {box.section[0] for box in folded} - {"optimizer"}
            if len(folded) >= min(_TOO_COARSE * len(phases), budget // 2) or depth > deepest:
                return folded, depth if depth <= deepest else None
            break
        finer, finer_depth = folded, depth if depth <= deepest else None
    return _runs(finer, budget * 2 // 3, pinned), finer_depth


def _runs(boxes: list[Box], budget: int, pinned: Collection[FlowOperator]) -> list[Box]:
    """Fold neighbours, keeping phases and blocks apart unless there are too many of those."""

    def section(box: Box) -> object:
        return box if box.steps[0] in pinned else box.section

    sections = [list(group) for _, group in itertools.groupby(boxes, section)]
    if len(sections) > budget:
        sections = [list(group) for _, group in itertools.groupby(boxes, lambda box: box.steps[0] in pinned)]
    length = math.ceil(len(boxes) / budget)
    runs = []
    for members in sections:
        crossing, start = _crossing(members), 0
        while start < len(members):
            ends = range(min(start + length, len(members)), min(start + 2 * length, len(members)) + 1)
            end = min(ends, key=crossing.__getitem__)
            runs.append(_joined(members[start:end]))
            start = end
    return runs


def _crossing(boxes: list[Box]) -> list[int]:
    """For each gap between boxes, and both ends, the number of boxes before it that are read after it."""
    order = {step: index for index, box in enumerate(boxes) for step in box.steps}
    last_read = {
        order[source]: index for step, index in order.items() for source in step.predecessors() if source in order
    }
    changes = [0] * (len(boxes) + 1)
    for written, read in last_read.items():
        changes[written + 1] += 1
        changes[read + 1] -= 1
    return list(itertools.accumulate(changes))


def _joined(boxes: list[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    inside = shared_start([box.inside for box in boxes])
    steps = [step for box in boxes for step in box.steps]
    return Box(steps, inside, feeders=[step for box in boxes for step in box.feeders])
