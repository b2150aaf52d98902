"""What a drawing holds, whatever it is written as: nodes, edges, the clusters around them, and marks."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from sapwood._text import counted, printable
from sapwood.program.graph.flow import Flow, FlowOperator, Value, flow
from sapwood.program.graph.routes import Route
from sapwood.program.record import Record
from sapwood.program.render import captions, folding
from sapwood.program.render.folding import Box
from sapwood.program.render.view import View

BUDGET = 120
"""About how many operators and folds a drawing holds when it chooses its own depth."""
_NODES_PER_BOX, _EDGES_PER_BOX = 3, 4
_FEWEST_BOXES = 8

Kind = Literal["operator", "fold", "parameter", "input", "variable", "undeclared"]
Cluster = tuple[Literal["phase", "block", "module"], str]


@dataclass(slots=True, eq=False)
class Node:
    """`steps` are in the order in which they run. `values` are its own, or the ones that were folded into it."""

    kind: Kind
    lines: tuple[str, ...]
    clusters: tuple[Cluster, ...]
    phase: str
    steps: list[FlowOperator] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    marks: set[Literal["highlight", "route", "damage", "start"]] = field(default_factory=set)

    def names(self) -> Iterable[str]:
        """All that a highlight or a search looks in."""
        operators = [step.operator for step in self.steps]
        names = [
            *(op.type for op in operators),
            *(op.module for op in operators),
            *(v.variable.name for v in self.values),
        ]
        return filter(None, dict.fromkeys(names))


@dataclass(slots=True)
class Edge:
    """`control` is true from a body to the operator that runs it."""

    tail: Node
    head: Node
    control: bool = False
    on_route: bool = False


@dataclass(frozen=True)
class Picture:
    """`note` says how the program was folded, if that was not asked for."""

    nodes: list[Node]
    edges: list[Edge]
    route: Route
    note: str = ""


def picture(program: Record, view: View, budget: int = BUDGET) -> Picture:
    data = flow(program, backward=view.backward, block=view.block)
    pinned = {step for step in data.steps if step.block == 0 and step.position == view.route.start}
    boxes = folding.with_unconnected_together(folding.unfolded(data.steps, pinned), pinned)
    if view.depth is not None:
        boxes = folding.by_module(boxes, view.depth, pinned)

    apart = folding.with_feeders_apart(boxes)
    drawn = _Builder(program, view.route, compact=False).build(data, apart) if len(apart) <= budget else None
    most = budget
    while drawn is None or not _fits(drawn, budget):
        fewer, depth = folding.to_fit(boxes, most, pinned) if view.depth is None else (boxes, view.depth)
        how = f"{counted(len(data.steps), 'operator')} in {len(fewer):,} boxes"
        how += "" if depth is None else f", at module depth {depth}"
        note = f"Folded to fit: {how}, without intermediate variables."
        drawn = _Builder(program, view.route, compact=True).build(data, fewer, note)
        most //= 2
        if view.depth is not None or most < _FEWEST_BOXES:
            break
    for node in drawn.nodes:
        if any(pattern.search(name) for pattern in view.highlight for name in node.names()):
            node.marks.add("highlight")
    return drawn


def _fits(drawn: Picture, budget: int) -> bool:
    return len(drawn.nodes) <= budget * _NODES_PER_BOX and len(drawn.edges) <= budget * _EDGES_PER_BOX


class _Builder:
    """Makes the nodes and edges. A compact picture has nodes only for the values that enter or leave the program."""

    def __init__(self, program: Record, route: Route, *, compact: bool) -> None:
        self.program, self.route, self.compact = program, route, compact
        self.nodes: list[Node] = []
        self.edges: dict[tuple[Node, Node], Edge] = {}
        self.node_of: dict[FlowOperator, Node] = {}

    def build(self, data: Flow, boxes: list[Box], note: str = "") -> Picture:
        several_phases = len({box.section[0] for box in boxes}) > 1
        for box in boxes:
            self._add_box(box, several_phases)
        for step in data.steps:
            self.node_of[step].steps.append(step)
            for end in step.bodies:
                self._link(self.node_of[end], self.node_of[step], control=True)
        ends: dict[tuple[Node | None, bool], list[tuple[Value, list[FlowOperator]]]] = {}
        for value in data.values:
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
        for step in data.steps:
            if (step.block, step.position) == (0, self.route.end):
                self._mark_damage(step)
        return Picture(self.nodes, list(self.edges.values()), self.route, note)

    def _may_bundle(self, value: Value, beside: Node | None) -> bool:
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
        node = Node("fold" if box.folded else "operator", lines, tuple(clusters), phase)
        for step in box.members:
            self.node_of[step] = node
            if self._on_route(step):
                node.marks.add("start" if step.position == self.route.start else "route")
        self.nodes.append(node)

    def _block_clusters(self, block: int) -> list[Cluster]:
        return (
            [*self._block_clusters(self.program.blocks[block].parent), ("block", f"block {block}")] if block > 0 else []
        )

    def _appearances(self, value: Value) -> list[list[FlowOperator]]:
        """The readers of each node that `value` gets. Where it gets none, it goes into a box and becomes edges."""
        variable = value.variable
        always = variable.role == "input" or variable.name == self.route.start or value.is_result
        if value.writer:
            tail = self.node_of[value.writer]
            plain = tail.kind == "operator" and (not self.compact or (variable.name in self.route.variables))
            if plain or value.is_result or variable.role == "input":
                return [value.readers]
            tail.values.append(value)
            if tail.kind == "operator" and value.writer is not tail.steps[-1]:
                return []  # a feeder's weight or constant, which other phases need no edge for
            for reader in value.readers:
                self._link(tail, self.node_of[reader], self._on_route(value.writer) and self._on_route(reader))
            return []
        if always or not value.declared:
            return [value.readers]
        if not value.readers:
            return [] if self.compact else [[]]
        by_phase: dict[
            str, list[FlowOperator]
        ] = {}  # a weight stands once in each phase, which saves the longest edges
        for reader in value.readers:
            if (node := self.node_of[reader]).kind == "fold":
                node.values.append(value)
            else:
                by_phase.setdefault(node.phase, []).append(reader)
        return list(by_phase.values())

    def _add_values(self, found: list[tuple[Value, list[FlowOperator]]], beside: Node | None) -> None:
        values = [value for value, _ in found]
        clusters = beside.clusters if beside else tuple(self._block_clusters(values[0].block))
        kind = _kind(values[0])
        if beside and not values[0].writer and kind != "parameter":  # it comes from outside the modules
            blocks = self._block_clusters(values[0].block)
            clusters = tuple(cluster for cluster in clusters if cluster[0] == "phase" or cluster in blocks)
        node = Node(kind, captions.of_values(values), clusters, beside.phase if beside else "forward", values=values)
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

    def _link(self, tail: Node, head: Node, on_route: bool = False, *, control: bool = False) -> None:
        if tail is not head:
            self.edges.setdefault((tail, head), Edge(tail, head, control)).on_route |= on_route

    def _on_route(self, step: FlowOperator) -> bool:
        return step.block == 0 and (step.position in self.route.operators or step.position == self.route.start)


def _kind(value: Value) -> Kind:
    if not value.declared:
        return "undeclared"
    if value.variable.role in ("parameter", "buffer") or (value.variable.persistable and value.variable.dtype):
        return "parameter"
    return "input" if value.variable.role == "input" else "variable"
