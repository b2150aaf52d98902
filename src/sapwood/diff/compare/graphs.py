"""Makes one graph of each side's traced step, and matches the values of the two graphs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from sapwood.diff.compare.distance import Sketches, distance
from sapwood.diff.compare.limits import MARGIN, median
from sapwood.diff.digest import Digest, total
from sapwood.diff.records import Trace, Value


@dataclass(eq=False)
class Vertex:
    """One value of a side, over all its micro-batches and ranks."""

    order: int
    parts: list[Value] = field(default_factory=list)
    parents: dict["Vertex", None] = field(default_factory=dict)
    users: list["Vertex"] = field(default_factory=list)
    digest: Digest | None = None
    noise: float = 0.0
    """Its distance from the same value of a twin."""
    equals: list["Vertex"] = field(default_factory=list)
    """The other side's values that agree with it."""
    nearest: "Vertex | None" = None
    """The closest of those of its size."""
    distance: float = 1.0
    limit: float = 0.0

    @property
    def value(self) -> Value:
        return self.parts[0]

    @property
    def is_computed(self) -> bool:
        return self.value.origin == "computed"

    @property
    def is_exact(self) -> bool:
        """Tell whether it has no rounding, so that only equal bits agree: token ids, masks and random draws."""
        if self.is_computed:
            return False
        return self.value.origin == "draw" or self.value.is_discrete

    @property
    def differs(self) -> bool:
        return self.digest is not None and not self.equals

    def numbers(self) -> list[float]:
        """If each part is one number, such as a loss, give what they may stand for: their sum, mean, or a mix."""
        numbers = [part.number for part in self.parts if part.number is not None]
        if len(numbers) < len(self.parts):
            return []
        return [sum(numbers) / divisor for divisor in range(1, len(numbers) + 1) if len(numbers) % divisor == 0]


class Graph:
    def __init__(self, traces: list[Trace]) -> None:
        self.traces = traces
        self.by_key: dict[Hashable, Vertex] = {}
        self.losses: list[Vertex] = []
        self.gradients: dict[str, Vertex] = {}
        for trace in traces:
            self._add(trace)
        self.vertices = sorted(self.by_key.values(), key=lambda vertex: vertex.order)
        for vertex in self.vertices:
            vertex.digest = _whole([part.digest for part in vertex.parts if part.digest is not None])
            for parent in vertex.parents:
                parent.users.append(vertex)

    def _add(self, trace: Trace) -> None:
        vertices = []
        for position, (value, key) in enumerate(zip(trace.values, _keys(trace.values), strict=True)):
            vertex = self.by_key.setdefault(key, Vertex(position))
            vertex.parts.append(value)
            vertices.append(vertex)
        for vertex, value in zip(vertices, trace.values, strict=True):
            vertex.parents |= dict.fromkeys(vertices[parent] for parent in value.parents)
        self.losses += [vertices[position] for position in trace.losses]
        self.gradients |= {name: vertices[position] for name, position in trace.gradients.items()}

    def measure_noise(self, twin: "Graph", most: float) -> None:
        """Note how far each value is from the twin's. A computed one counts as at least as noisy as a typical one."""
        for key, vertex in self.by_key.items():
            other = twin.by_key.get(key)
            if vertex.digest and other and other.digest:
                vertex.noise = min(distance(vertex.digest, other.digest), most)
        computed = [vertex for vertex in self.vertices if vertex.is_computed]
        for is_backward in (False, True):
            alike = [vertex for vertex in computed if vertex.value.follows_backward == is_backward]
            typical = median([vertex.noise for vertex in alike])
            for vertex in alike:
                vertex.noise = max(vertex.noise, typical)


def _keys(values: list[Value]) -> list[Hashable]:
    """Give each value a key that it shares with the same value of the other micro-batches, ranks and twins.

    A computed value is known by where it was made. Any other may have been made anywhere, so it is known by its use.
    """
    keys: list[Hashable] = [None] * len(values)
    seen: Counter[Hashable] = Counter()
    for position, value in enumerate(values):
        if value.origin == "computed":
            site = (value.place, value.module, value.op, value.operator, value.follows_backward)
            seen[site, value.part] += 1
            keys[position] = hash((site, seen[site, value.part]))
    for position in reversed(range(len(values))):
        if keys[position] is None:
            keys[position] = position
        for slot, parent in enumerate(values[position].parents):
            if values[parent].origin != "computed":
                keys[parent] = hash((keys[position], slot))  # its first use is the last to come here
    return keys


def _whole(parts: list[Digest]) -> Digest | None:
    """Add up the parts of a value. One that each part only repeats, such as a mask or a weight, counts once."""
    if not parts:
        return None
    if all(part.bits == parts[0].bits for part in parts):
        return parts[0]
    return total(parts)


def match(a: Graph, b: Graph, rounding: float) -> None:
    """Tell each value which of the other side's agree with it. One of the graphs has had its noise measured."""
    ours, theirs = _by_count(a.vertices), _by_count(b.vertices)
    for count in ours.keys() & theirs.keys():
        _match_sketches(ours[count], theirs[count], rounding)
    _match_numbers(a, b, rounding)


def _by_count(vertices: list[Vertex]) -> dict[int, list[Vertex]]:
    groups = defaultdict(list)
    for vertex in vertices:
        if vertex.digest is not None:
            groups[vertex.digest.count].append(vertex)
    return groups


def _match_sketches(ours: list[Vertex], theirs: list[Vertex], rounding: float) -> None:
    sketches = Sketches([vertex.digest for vertex in theirs if vertex.digest is not None])
    noises = np.array([vertex.noise for vertex in theirs])
    for one in ours:
        assert one.digest is not None
        distances = sketches.distances(one.digest)
        limits = MARGIN * np.maximum(noises, one.noise) + 2 * rounding
        for at in np.flatnonzero(distances <= limits):
            if _are_alike(one, theirs[at]):
                _link(one, theirs[at])
        at = distances.argmin()
        for vertex, other in ((one, theirs[at]), (theirs[at], one)):
            if distances[at] < vertex.distance:
                vertex.nearest, vertex.distance, vertex.limit = other, float(distances[at]), float(limits[at])


def _are_alike(one: Vertex, other: Vertex) -> bool:
    """Check what a sketch does not show, for two values whose sketches agree."""
    assert one.digest is not None and other.digest is not None
    if one.is_exact or other.is_exact:
        return one.digest.bits == other.digest.bits
    return (one.is_computed and other.is_computed) or one.digest.left_out == other.digest.left_out


def _match_numbers(a: Graph, b: Graph, rounding: float) -> None:
    """Match the loss of a whole batch with those of its parts."""
    ours, theirs = _single_numbers(a), _single_numbers(b)
    for one, numbers in ours.items():
        for other, others in theirs.items():
            if len(one.parts) == len(other.parts) == 1 or other in one.equals:
                continue
            limit = MARGIN * max(one.noise, other.noise) + 2 * rounding
            if any(abs(x - y) <= limit * abs(x) for x in numbers for y in others):
                _link(one, other)


def _single_numbers(graph: Graph) -> dict[Vertex, list[float]]:
    return {vertex: numbers for vertex in graph.vertices if (numbers := vertex.numbers())}


def _link(one: Vertex, other: Vertex) -> None:
    one.equals.append(other)
    other.equals.append(one)


def walk_back(roots: Iterable[Vertex], goes_through: Callable[[Vertex], bool]) -> list[Vertex]:
    """List the roots and their ancestors, as far as `goes_through` holds for them, oldest first."""
    found = dict.fromkeys(filter(goes_through, roots))
    pending = list(found)
    while pending:
        for parent in pending.pop().parents:
            if parent not in found and goes_through(parent):
                found[parent] = None
                pending.append(parent)
    return sorted(found, key=lambda vertex: vertex.order)


def inputs_of(vertex: Vertex) -> Iterator[Vertex]:
    """Give the weights, data, constants and draws that go straight into a value."""
    return (parent for parent in vertex.parents if not parent.is_computed)
