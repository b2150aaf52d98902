"""Says at which value two traced steps part: a weight, the batch, a random draw or an operator's result."""

import itertools
from collections.abc import Iterable

from sapwood._text import counted, listed
from sapwood.diff.compare.causes import Branch, Cause, Input, Traced
from sapwood.diff.compare.distance import UNRELATED
from sapwood.diff.compare.graphs import Vertex, walk_back
from sapwood.diff.compare.limits import SIDES, Side
from sapwood.diff.records import Place
from sapwood.diff.report.verdict import Kind, Verdict, quoted, source_of

_MOST_NEARBY = 2


def explain_cause(verdict: Verdict, traced: Traced, cause: Cause) -> None:
    inputs = {side: branch.inputs for side, branch in cause.branches.items()}
    kinds = {side: {each.kind: each for each in reversed(own)} for side, own in inputs.items()}
    on_both = set.intersection(*(set(kinds.get(side, ())) for side in SIDES))
    if "weight" in on_both and _have_one_size(kinds["a"]["weight"].vertex, kinds["b"]["weight"].vertex):
        _at_a_weight(verdict, traced, {side: kinds[side]["weight"] for side in SIDES})
    elif any("batch" in own for own in kinds.values()):
        _at_the_batch(verdict, traced, {side: own["batch"] for side, own in kinds.items() if "batch" in own})
    elif draws := _alike_draws(cause):
        _at_a_draw(verdict, draws)
    elif _draws_within(cause):
        _at_a_draw(verdict, {side: branch.first for side, branch in cause.branches.items()})
    else:
        _at_an_operator(verdict, traced, cause)


def _have_one_size(one: Vertex, other: Vertex) -> bool:
    return one.digest is not None and other.digest is not None and one.digest.count == other.digest.count


def _alike_draws(cause: Cause) -> dict[Side, Vertex] | None:
    """Find a draw that both sides make with the same arguments, and that gives them other numbers."""
    draws: dict[Side, list[Vertex]] = {"a": [], "b": []}
    for side, branch in cause.branches.items():
        draws[side] = [vertex for each in branch.inputs for vertex in each.trail if vertex.value.origin == "draw"]
    for ours, theirs in itertools.product(draws["a"], draws["b"]):
        if (ours.value.operator, ours.value.arguments) == (theirs.value.operator, theirs.value.arguments):
            return {"a": ours, "b": theirs}
    return None


def _draws_within(cause: Cause) -> bool:
    """Tell whether both first operators draw by themselves, as attention's dropout does, from inputs that agree."""
    return cause.only_layout_differs and all(branch.first.value.is_drawn for branch in cause.branches.values())


def _at_a_weight(verdict: Verdict, traced: Traced, weights: dict[Side, Input]) -> None:
    verdict.kind, verdict.name = "weights", weights["b"].vertex.value.name or None
    lines = []
    for side, weight in weights.items():
        name = weight.vertex.value.name
        lines.append(f"{side}  {name or 'a parameter outside the model'}")
        for place in traced.trace(side).writes.get(name, [])[:1]:
            lines.append(f"   {quoted(place)}")
            verdict.places.append(place)
    verdict.add("first", *lines)


def _at_the_batch(verdict: Verdict, traced: Traced, batches: dict[Side, Input]) -> None:
    verdict.kind = "batch"
    verdict.add("same", "the weights")
    lines = []
    for side, batch in batches.items():
        made = [each.value.place for each in reversed(batch.trail) if each.value.place and each.value.module is None]
        place = batch.vertex.value.place or next(iter(made), None)
        if place is None:  # it was made before this step, or by NumPy
            place = traced.first_use(side)
            lines.append(f"{side}  the data that this line uses: {quoted(place)}" if place else f"{side}  the data")
        else:
            lines.append(f"{side}  {quoted(place)}")
        verdict.places += filter(None, [place])
    verdict.add("first", *lines)
    for batch in batches.values():
        verdict.places += _places(reversed(batch.trail))[:_MOST_NEARBY]
    ours, theirs = ([at for each in traced.trace(side).batches for at in each.indices or ()] for side in SIDES)
    is_split_alike = len(ours) == len(theirs) and len(traced.graphs["a"].traces) == len(traced.graphs["b"].traces)
    if ours and ours == theirs:
        verdict.add("also", "both loaders chose the same samples, so the dataset or the collate_fn gave other values")
    elif ours and is_split_alike:
        verdict.add("also", f"a's loader chose the samples {listed(ours, 4)}; b's chose {listed(theirs, 4)}")


def _at_a_draw(verdict: Verdict, draws: dict[Side, Vertex]) -> None:
    verdict.kind, verdict.name = "random", draws["b"].value.module
    verdict.add("same", "the weights")
    heading = f"the numbers that {draws['b'].value.op} draws"
    if verdict.name:
        heading += f" in module {verdict.name}"
    verdict.add("first", heading, *(f"{side}  {_line(vertex)}" for side, vertex in draws.items()))
    verdict.places += _places(draws.values())
    parts = [len(vertex.parts) for vertex in draws.values()]
    if parts[0] != parts[1]:
        verdict.add("also", f"a draws them in {counted(parts[0], 'part')} and b in {parts[1]}; compare without them")


def _at_an_operator(verdict: Verdict, traced: Traced, cause: Cause) -> None:
    first = cause.leading.first
    value = first.value
    if value.phase == "optimizer" or (value.follows_backward and value.phase == "forward"):
        verdict.kind = "update"  # the script works on the gradients after the backward pass
    else:
        verdict.kind = "backward" if value.phase == "backward" else "forward"
    modules = [branch.first.value.module for branch in (cause.leading, *cause.branches.values())]
    verdict.name = next(filter(None, modules), None)
    verdict.add("same", _what_agrees(traced, verdict.kind))

    lines = [f"module {verdict.name}"] if verdict.name else []
    for side in SIDES:
        branch = cause.branches.get(side)
        lines.append(f"{side}  {_line(branch.first) if branch else 'computes nothing that the other does not'}")
    verdict.add("first", *lines)
    firsts = [branch.first for branch in (cause.leading, *cause.branches.values())]
    verdict.places += [each.value.inner for each in firsts if each.value.inner] + _places(firsts)
    verdict.add("calls", *(f"{side}  {_call(branch.first)}" for side, branch in cause.branches.items()))
    _add_inputs(verdict, cause)
    if cause.only_layout_differs:
        verdict.add("also", "both inputs hold the same numbers, so these stand in another order or layout")
    if _is_mean_of_means(cause):
        verdict.add("also", "the parts' means average to the whole batch's only if each part counts as many elements")
    _add_nearby(verdict, traced, cause)
    _add_eval_mode(verdict, traced, [module for module in modules if module is not None])
    if first.nearest is not None and first.nearest.differs and first.distance < UNRELATED:
        verdict.add_size(first.distance, first.limit, "its result")


def _is_mean_of_means(cause: Cause) -> bool:
    """Tell whether both sides begin to differ at a mean, which one takes over more micro-batches or ranks."""
    firsts = [branch.first for branch in cause.branches.values()]
    are_means = all(each.value.operator == "mean" or "reduction=1" in each.value.arguments for each in firsts)
    return are_means and all(each.numbers() for each in firsts) and len({len(each.parts) for each in firsts}) == 2


def _what_agrees(traced: Traced, kind: Kind) -> str:
    if kind != "forward":
        return "the weights and the forward pass" + (", and the backward pass" if kind == "update" else "")
    vertices = [vertex for graph in traced.graphs.values() for vertex in graph.vertices]
    given = [vertex for vertex in vertices if vertex.value.given_by]
    draws = [vertex for vertex in vertices if vertex.value.origin == "draw" and vertex.value.module is not None]
    agreed = ["the weights"]
    if given and not any(vertex.differs for vertex in given):
        agreed.append("the batch")
    if draws and not any(vertex.differs for vertex in draws):
        agreed.append("the random draws")
    return " and ".join(filter(None, [", ".join(agreed[:-1]), agreed[-1]]))


def _add_inputs(verdict: Verdict, cause: Cause) -> None:
    """Show the masks, constants and old gradients that go into the first operators, and differ."""
    lines = []
    for side, branch in cause.branches.items():
        for each in branch.inputs[:1]:
            value = each.vertex.value
            places = _places(reversed(each.trail))
            if each.kind == "old gradient":
                lines.append(f"{side}  the gradient of the step before, which nothing has cleared")
            elif each.kind != "weight" and (value.name or places):
                lines.append(f"{side}  {'the buffer ' + value.name if value.name else quoted(places[0])}")
                verdict.places += places[:1]
    verdict.add("input", *lines)


def _add_nearby(verdict: Verdict, traced: Traced, cause: Cause) -> None:
    """Show the lines around the first operators that only one side runs. A mistake may show a line after it is made."""
    sources = {side: _sources(graph.vertices) for side, graph in traced.graphs.items()}
    lines, others = [], []
    for side, branch in cause.branches.items():
        theirs = sources["b" if side == "a" else "a"]
        nearby = [place for place in _around(branch, cause.only_layout_differs) if place not in verdict.places]
        own = [place for place in nearby if source_of(place) not in theirs][:_MOST_NEARBY]
        lines += [f"{side}  {quoted(place)}" for place in own]
        verdict.places += own
        others += nearby[:_MOST_NEARBY]
    verdict.add("nearby", *lines)
    verdict.places += others


def _around(branch: Branch, is_layout: bool) -> list[Place]:
    """List the lines that lead into a first operator and follow it within its module."""
    first = branch.first
    before: list[Place] = []
    if is_layout:
        for parent in first.parents:
            before += _rearranged_at(parent)
    for each in branch.inputs:
        before += _places(reversed(each.trail))
    after = _places(vertex for vertex in branch.way if vertex.value.module == first.value.module)
    return list(dict.fromkeys([*before, *after]))


def _rearranged_at(vertex: Vertex) -> list[Place]:
    """List the lines that have made a value, or have moved its numbers about since, the latest first."""

    def has_same_numbers(other: Vertex) -> bool:
        return other.digest is None or vertex.digest is None or other.digest.bits == vertex.digest.bits

    places: list[Place | None] = []
    for copy in reversed(walk_back([vertex], has_same_numbers)):
        places += [*reversed(copy.value.views), copy.value.place]
    return list(filter(None, places))


def _sources(vertices: list[Vertex]) -> set[str]:
    places = {place for vertex in vertices for place in (vertex.value.place, *vertex.value.views) if place}
    return set(map(source_of, places))


def _add_eval_mode(verdict: Verdict, traced: Traced, modules: list[str]) -> None:
    ours, theirs = (set(traced.trace(side).in_eval_mode) for side in SIDES)
    for side, own, other in (("a", ours, theirs), ("b", theirs, ours)):
        if module := next((module for module in modules if module in own - other and module), None):
            verdict.add("also", f"{module} is in eval mode in {side} only")


def _places(vertices: Iterable[Vertex]) -> list[Place]:
    return list(dict.fromkeys(vertex.value.place for vertex in vertices if vertex.value.place))


def _line(vertex: Vertex) -> str:
    place = vertex.value.inner or vertex.value.place
    return quoted(place) if place else "a line that was not seen"


def _call(vertex: Vertex) -> str:
    value = vertex.value
    text = f"{value.operator.strip('_')}({value.arguments})" if value.arguments else value.operator.strip("_")
    if value.phase == "backward" and value.op != value.operator.strip("_"):
        text += f", in the backward of {value.op}"
    if value.dtype != "float32":
        text += f", giving {value.dtype}"
    return text
