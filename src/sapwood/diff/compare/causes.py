"""Finds where two traced steps first part, given which of their values agree.

The first value that has no equal on the other side is often harmless, such as the attention scores that a fused call
never shows. So the search walks back from where the difference is known to matter, and stops at values that agree.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sapwood.diff.compare.graphs import Graph, Vertex, inputs_of, walk_back
from sapwood.diff.compare.limits import SIDES, Side
from sapwood.diff.records import Place, Trace

_NEAR = 0.02
"""Two values this close are meant to be the same one."""
_JUMPING = frozenset(
    [
        *("threshold_backward", "leaky_relu_backward", "hardtanh_backward", "hardswish_backward"),
        *("hardsigmoid_backward", "_prelu_kernel_backward", "sgn", "sign", "round", "floor", "ceil", "trunc"),
    ]
)
"""Operators whose result can jump when an input moves by a rounding error. So can any that gives integers or a mask."""

InputKind = Literal["weight", "batch", "draw", "old gradient", "other"]


class Input(NamedTuple):
    """A tensor that goes into the first value that differs, and has no equal on the other side."""

    kind: InputKind
    vertex: Vertex
    """For a draw, the draw itself; for a loader's batch, that batch."""
    trail: list[Vertex]
    """All that it was made from since values last agreed, oldest first."""


@dataclass(frozen=True)
class Branch:
    """One side's way from the values that agree to those that differ."""

    first: Vertex
    way: list[Vertex]
    inputs: list[Input] = field(default_factory=list)


@dataclass(frozen=True)
class Cause:
    """A side has no branch if the other only does more than it."""

    branches: dict[Side, Branch]
    flip: Vertex | None = None
    """An operator that has turned a rounding error into a jump, and so explains the difference."""

    @property
    def leading(self) -> Branch:
        """Give the branch whose first operator the other lacks. The other's first is then only the next in line."""
        if len(self.branches) == 1:
            return next(iter(self.branches.values()))
        a, b = self.branches["a"], self.branches["b"]
        b_is_next_in_a = any(_are_counterparts(b.first, vertex) for vertex in a.way if vertex is not a.first)
        return a if b_is_next_in_a and not _are_counterparts(a.first, b.first) else b

    @property
    def only_layout_differs(self) -> bool:
        """Tell whether both sides run one operator on the same numbers, which must then stand in other places."""
        if len(self.branches) < 2:
            return False
        a, b = self.branches["a"].first, self.branches["b"].first
        return _is_same_call(a, b) and _have_equal_parents(a, b) and a.distance > _NEAR / 10


@dataclass(frozen=True)
class Traced:
    """What the trace of the step has shown."""

    graphs: dict[Side, Graph]
    cause: Cause | None
    parts_again: bool
    """Whether the traced runs, which are never compiled, have parted too."""

    def trace(self, side: Side) -> Trace:
        return self.graphs[side].traces[0]

    def first_use(self, side: Side) -> Place | None:
        """Give the line of a side's first operator that differs."""
        branch = None if self.cause is None else self.cause.branches.get(side)
        return None if branch is None else branch.first.value.place

    @property
    def was_compiled(self) -> bool:
        return any(self.trace(side).was_compiled for side in SIDES)

    @property
    def has_16_bits(self) -> bool:
        dtypes = {vertex.value.dtype for graph in self.graphs.values() for vertex in graph.vertices}
        return not dtypes.isdisjoint(["float16", "bfloat16"])


def in_forward_pass(a: Graph, b: Graph) -> Cause | None:
    """Look for a difference in what the losses are made from."""
    ours, theirs = (_forward(graph) for graph in (a, b))
    roots_a = [*a.losses, *_sure_to_differ(ours)]
    roots_b = [*b.losses, *_sure_to_differ(theirs)]
    way_a, way_b = (walk_back(roots, _differs_in_forward) for roots in (roots_a, roots_b))
    return _cause(way_a, way_b, _flips(way_a, way_b))


def in_backward_pass(a: Graph, b: Graph, names_a: list[str], names_b: list[str]) -> Cause | None:
    """Look for a difference in how the gradients of the named parameters are made."""
    way_a, way_b = (
        walk_back((graph.gradients[name] for name in names if name in graph.gradients), _differs_in_backward)
        for graph, names in ((a, names_a), (b, names_b))
    )
    return _cause(way_a, way_b, _flips(a.vertices, b.vertices))


def _forward(graph: Graph) -> list[Vertex]:
    """List what differs on the way to the losses. That leaves out what is only kept for the backward pass."""
    return list(filter(_differs_in_forward, walk_back(graph.losses, lambda vertex: vertex.is_computed)))


def _differs_in_forward(vertex: Vertex) -> bool:
    return vertex.is_computed and vertex.differs and not vertex.value.follows_backward


def _differs_in_backward(vertex: Vertex) -> bool:
    return vertex.is_computed and vertex.differs and vertex.value.follows_backward


def _sure_to_differ(vertices: list[Vertex]) -> list[Vertex]:
    """Pick the values that have a counterpart which differs too.

    The loss alone will not do: a small error can vanish in a residual stream, and would then be blamed on the backward
    pass. A counterpart is a value that is very close, or one of the same size that is made with the same weight.
    """
    # A bias that has no effect, as before a BatchNorm, drifts apart in any two runs. So does what it is added to.
    drifted: set[Vertex] = set()
    for vertex in vertices:
        if _has_drifted_weight(vertex) or not drifted.isdisjoint(vertex.parents):
            drifted.add(vertex)
    return [each for each in vertices if each not in drifted and (_is_near_miss(each) or _shares_a_weight(each))]


def _has_drifted_weight(vertex: Vertex) -> bool:
    """Tell whether a weight is far enough from the other side's to explain this value's own distance."""
    weights = [parent for parent in vertex.parents if parent.value.origin == "weight"]
    return any(weight.differs or weight.distance > vertex.distance / 10 for weight in weights)


def _is_near_miss(vertex: Vertex) -> bool:
    return vertex.nearest is not None and vertex.nearest.differs and vertex.distance < _NEAR and _count(vertex) > 1


def _shares_a_weight(vertex: Vertex) -> bool:
    """Tell whether the other side applies an equal weight with the same operator, and gets no equal for that."""
    for weight in inputs_of(vertex):
        if weight.value.origin == "weight":
            users = (user for equal in weight.equals for user in equal.users)
            if any(_differs_in_forward(user) and _is_same_call(vertex, user) for user in users):
                return True
    return False


def _cause(way_a: list[Vertex], way_b: list[Vertex], flips: list[Vertex]) -> Cause | None:
    starts_a, starts_b = _starts(way_a), _starts(way_b)
    forks = [(x, y) for x in starts_a for y in starts_b if _share_a_parent(x, y)]
    if forks:
        earliest = forks[0][0]
        first_b = min((y for x, y in forks if x is earliest), key=lambda y: not _are_counterparts(earliest, y))
        starts_a, starts_b = [earliest], [first_b]
    branches: dict[Side, Branch] = {}
    if starts_a:
        branches["a"] = _branch(starts_a[0], way_a)
    if starts_b:
        branches["b"] = _branch(starts_b[0], way_b)
    if not branches:
        return None
    if flips and "a" in branches and flips[0].order <= branches["a"].first.order:
        return Cause(branches, flips[0])
    return Cause(branches)


def _starts(way: list[Vertex]) -> list[Vertex]:
    """Pick the values that are made from none that differ. Putting micro-batches together can close a circle."""
    members = set(way)
    return [vertex for vertex in way if members.isdisjoint(vertex.parents)] or way[:1]


def _branch(first: Vertex, way: list[Vertex]) -> Branch:
    inputs = [_input(vertex) for vertex in inputs_of(first) if vertex.differs]
    return Branch(first, [vertex for vertex in way if vertex.order >= first.order], inputs)


def _input(vertex: Vertex) -> Input:
    """Find out what a tensor is that goes into the model's computation and differs."""
    trail = walk_back([vertex], lambda each: not each.is_computed and not each.equals)
    if vertex.value.origin == "weight":
        return Input("weight", vertex, trail)
    if vertex.value.origin == "old gradient":
        return Input("old gradient" if vertex.digest and vertex.digest.norm else "other", vertex, trail)
    for each in trail:
        if each.value.given_by == "loader":
            return Input("batch", each, trail)
    for each in trail:
        if each.value.origin == "draw":
            return Input("draw", each, trail)
    for each in trail:
        if each.value.given_by == "caller" and each.value.origin == "data":
            return Input("batch", each, trail)
    # Targets never enter the model. They are data that was made outside it, and not from inputs that agree.
    follows_inputs = any(parent.equals and parent.value.given_by for each in trail for parent in each.parents)
    sources = [each for each in trail if each.value.origin == "data" and each.value.module is None]
    if sources and not follows_inputs and not vertex.value.follows_backward:
        return Input("batch", sources[-1], trail)
    return Input("other", vertex, trail)


def _flips(ours: list[Vertex], theirs: list[Vertex]) -> list[Vertex]:
    """Find the operators that have jumped: the same call on both sides, with inputs that differ only by rounding."""
    others = [vertex for vertex in theirs if _may_have_jumped(vertex)]
    flips = []
    for one in filter(_may_have_jumped, ours):
        for other in others:
            if _is_same_call(one, other) and _have_equal_parents(one, other) and _bits(one) != _bits(other):
                flips.append(one)
                break
    return flips


def _may_have_jumped(vertex: Vertex) -> bool:
    if not vertex.is_computed or not vertex.differs:
        return False
    return vertex.value.is_discrete or vertex.value.operator.rstrip("_") in _JUMPING


def _bits(vertex: Vertex) -> list[int]:
    """Give the hashes of a value's inputs."""
    return sorted(parent.digest.bits for parent in vertex.parents if parent.digest is not None)


def _is_same_call(one: Vertex, other: Vertex) -> bool:
    ours, theirs = ((each.value.operator, each.value.arguments, _count(each)) for each in (one, other))
    return ours == theirs


def _are_counterparts(one: Vertex, other: Vertex) -> bool:
    ours, theirs = ((each.value.operator, each.value.module, _count(each)) for each in (one, other))
    return ours == theirs


def _have_equal_parents(one: Vertex, other: Vertex) -> bool:
    parents = [parent for parent in one.parents if parent.digest is not None]
    return all(not other.parents.keys().isdisjoint(parent.equals) for parent in parents)


def _share_a_parent(one: Vertex, other: Vertex) -> bool:
    return any(not other.parents.keys().isdisjoint(parent.equals) for parent in one.parents)


def _count(vertex: Vertex) -> int:
    return 0 if vertex.digest is None else vertex.digest.count
