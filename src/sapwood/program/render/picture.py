"""What a drawing holds, whatever it is written as: nodes, edges, the clusters around them, and marks."""

from dataclasses import dataclass, field
from typing import Literal

from sapwood._text import counted, printable
from sapwood.program.record import Record
from sapwood.program.render import captions, folding
from sapwood.program.render.flow import Flow, FlowOperator, Value
from sapwood.program.render.folding import Box
from sapwood.program.render.view import View

BUDGET = 120
"""About how many operators and folds a drawing holds when it chooses its own depth."""
_NODES_PER_BOX, _EDGES_PER_BOX = 3, 4
_FEWEST_BOXES = 8

Kind = Literal["operator", "fold", "parameter", "input", "variable", "undeclared"]
Cluster = tuple[Literal["phase", "block", "module"], str]


@dataclass(slots=True, eq=False)
class PictureNode:
    """`steps` are in the order in which they run. `values` are its own, or the ones that were folded into it."""

    kind: Kind
    lines: tuple[str, ...]
    clusters: tuple[Cluster, ...]
    phase: str
    steps: list[FlowOperator] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    marks: set[Literal["highlight", "route", "damage", "start"]] = field(default_factory=set)

    def names(self) -> list[str]:
        """All that a highlight or a search looks in."""
        types = [step.operator.type for step in self.steps]
        modules = [step.operator.module for step in self.steps]
        own = [step.operator.name for step in self.steps]
        variables = [value.variable.name for value in self.values]
        return [name for name in dict.fromkeys([*types, *modules, *own, *variables]) if name]


@dataclass(slots=True)
class Edge:
    """`control` is true from a body to the operator that runs it."""

    tail: PictureNode
    head: PictureNode
    control: bool = False
    on_route: bool = False


def picture(program: Record, view: View, budget: int = BUDGET) -> "Picture":
    """The program whole if that fits the budget, and otherwise compact, in ever fewer boxes."""
    data = Flow(program, view)
    pinned = {step for step in data.steps if step.block == 0 and step.position == view.route.start}
    boxes = folding.with_unconnected_together(folding.unfolded(data.steps, pinned), pinned)
    if view.depth is not None:
        boxes = folding.by_module(boxes, view.depth, pinned)
    apart = folding.with_feeders_apart(boxes)
    if len(apart) <= budget and (whole := Picture(data, apart)).fits(budget):
        return whole
    most = budget
    while True:
        fewer, depth = folding.to_fit(boxes, most, pinned) if view.depth is None else (boxes, view.depth)
        how = f"{counted(len(data.steps), 'operator')} in {len(fewer):,} boxes"
        how += "" if depth is None else f", at module depth {depth}"
        compact = Picture(data, fewer, f"Folded to fit: {how}, without intermediate variables.")
        most //= 2
        if compact.fits(budget) or view.depth is not None or most < _FEWEST_BOXES:
            return compact


class Picture:
    """The nodes and edges of `boxes`.

    With a `note`, which says how the program was folded, it is compact: it has nodes only for the values that enter
    or leave the program.
    """

    def __init__(self, data: Flow, boxes: list[Box], note: str = "") -> None:
        self.program, self.route, self.note, self.compact = data.program, data.view.route, note, bool(note)
        self.nodes: list[PictureNode] = []
        self._edges: dict[tuple[PictureNode, PictureNode], Edge] = {}
        self.edges = self._edges.values()
        self.node_of: dict[FlowOperator, PictureNode] = {}
        several_phases = len({box.section[0] for box in boxes}) > 1
        for box in boxes:
            self._add_box(box, several_phases)
        for step in data.steps:
            self.node_of[step].steps.append(step)
            for end in step.bodies:
                self._link(self.node_of[end], self.node_of[step], control=True)
        self._place(data.values)
        for step in data.steps:
            if (step.block, step.position) == (0, self.route.end):
                self._mark_damage(step)
        for node in self.nodes:
            if any(pattern.search(name) for pattern in data.view.highlight for name in node.names()):
                node.marks.add("highlight")

    def fits(self, budget: int) -> bool:
        return len(self.nodes) <= budget * _NODES_PER_BOX and len(self.edges) <= budget * _EDGES_PER_BOX

    def _place(self, values: list[Value]) -> None:
        """Give the values their nodes. Many that go into one box, or come out of it, may share one."""
        ends: dict[tuple[PictureNode | None, bool], list[tuple[Value, list[FlowOperator]]]] = {}
        for value in values:
            for readers in self._appearances(value):
                beside = self.node_of[value.writer or readers[0]] if value.writer or readers else None
                ends.setdefault((beside, value.writer is None), []).append((value, readers))
        for (beside, _), found in ends.items():
            bundled = [each for each in found if self._may_bundle(each[0], beside)]
            if len(bundled) > folding.MAX_SIDE_BY_SIDE:
                self._add_values(bundled, beside)
                found = [each for each in found if not self._may_bundle(each[0], beside)]
            for each in found:
                self._add_values([each], beside)

    def _may_bundle(self, value: Value, beside: PictureNode | None) -> bool:
        unconnected = beside is None and value.variable.role != "input"
        return (self.compact or unconnected) and value.variable.name != self.route.start

    def _mark_damage(self, last: FlowOperator) -> None:
        """Label what `last` makes. Where that has no node to itself, label the operator."""
        results = (node for node in self.nodes if not node.steps and node.values == last.writes)
        node = next(results, self.node_of[last])
        node.marks.add("damage")
        node.lines += captions.of_damage(self.route.damage)

    def _add_box(self, box: Box, several_phases: bool) -> None:
        phase, block = box.section
        clusters: list[Cluster] = [("phase", phase)] if several_phases and box.title != phase else []
        clusters += self._block_clusters(block)
        clusters += [("module", ".".join(box.inside[: level + 1])) for level in range(len(box.inside))]
        lines = captions.of_box(box, with_result=self.compact or box.folded)
        if self.route.caption and box.steps[0].position == self.route.start:
            lines = (*lines, printable(self.route.caption, 80))
        node = PictureNode("fold" if box.folded else "operator", lines, tuple(clusters), phase)
        for step in box.members:
            self.node_of[step] = node
            if self._on_route(step):
                node.marks.add("start" if step.position == self.route.start else "route")
        self.nodes.append(node)

    def _block_clusters(self, block: int) -> list[Cluster]:
        if block <= 0:
            return []
        return [*self._block_clusters(self.program.blocks[block].parent), ("block", f"block {block}")]

    def _appearances(self, value: Value) -> list[list[FlowOperator]]:
        """The readers of each node that `value` gets. Where it gets none, it goes into a box and becomes edges."""
        variable = value.variable
        if variable.role == "input" or value.is_result:
            return [value.readers]
        if value.writer:
            tail = self.node_of[value.writer]
            if tail.kind == "operator" and (not self.compact or variable.name in self.route.variables):
                return [value.readers]
            tail.values.append(value)
            if tail.kind == "operator" and value.writer is not tail.steps[-1]:
                return []  # a feeder's weight or constant, which other phases need no edge for
            for reader in value.readers:
                self._link(tail, self.node_of[reader], self._on_route(value.writer) and self._on_route(reader))
            return []
        if variable.name == self.route.start or not value.declared:
            return [value.readers]
        if not value.readers:
            return [] if self.compact else [[]]
        # A weight stands once in each phase, which saves the longest edges.
        by_phase: dict[str, list[FlowOperator]] = {}
        for reader in value.readers:
            if (node := self.node_of[reader]).kind == "fold":
                node.values.append(value)
            else:
                by_phase.setdefault(node.phase, []).append(reader)
        return list(by_phase.values())

    def _add_values(self, found: list[tuple[Value, list[FlowOperator]]], beside: PictureNode | None) -> None:
        values = [value for value, _ in found]
        clusters = beside.clusters if beside else tuple(self._block_clusters(values[0].block))
        kind = _kind(values[0])
        if beside and not values[0].writer and kind != "parameter":  # it comes from outside the modules
            blocks = self._block_clusters(values[0].block)
            clusters = tuple(cluster for cluster in clusters if cluster[0] == "phase" or cluster in blocks)
        node = PictureNode(
            kind, captions.of_values(values), clusters, beside.phase if beside else "forward", values=values
        )
        self.nodes.append(node)
        for value, readers in found:
            name, onward = value.variable.name, [reader for reader in readers if self._on_route(reader)]
            if value.writer:
                marked = self._on_route(value.writer) and (bool(onward) or name in self.route.variables)
                self._link(self.node_of[value.writer], node, marked)
            else:
                marked = name == self.route.start
            if marked:
                node.marks.add("route" if value.writer else "start")
            for reader in readers:
                self._link(node, self.node_of[reader], marked and self._on_route(reader))

    def _link(self, tail: PictureNode, head: PictureNode, on_route: bool = False, *, control: bool = False) -> None:
        if tail is not head:
            self._edges.setdefault((tail, head), Edge(tail, head, control)).on_route |= on_route

    def _on_route(self, step: FlowOperator) -> bool:
        return step.block == 0 and (step.position in self.route.operators or step.position == self.route.start)


def _kind(value: Value) -> Kind:
    if not value.declared:
        return "undeclared"
    if value.variable.role in ("parameter", "buffer") or (value.variable.persistable and value.variable.dtype):
        return "parameter"
    return "input" if value.variable.role == "input" else "variable"
