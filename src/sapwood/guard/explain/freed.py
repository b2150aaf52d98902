"""A graph that an earlier backward pass has freed, as in "Trying to backward through the graph a second time"."""

from sapwood import _torch
from sapwood._observe.sites import Site
from sapwood.guard.blame import tracebacks
from sapwood.guard.explain.everyday import EverydayExplainer, is_torchs_with
from sapwood.guard.explain.evidence import graphs, names, source
from sapwood.guard.explain.evidence.lineage import Lineage, Operation, Value, values_behind
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, call_at


class FreedGraphExplainer(EverydayExplainer):
    """Finds the value by which this backward pass gets into the graph of an earlier one."""

    def recognises(self, error: BaseException) -> bool:
        return is_torchs_with(error, "a second time")

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        nodes = graphs.nodes_behind(root.grad_fn for root in graphs.roots_of(error))
        live = {_torch.node_number(node): node for node in nodes}
        lineage = inquiry.lineage()
        place = tracebacks.users_place(error)
        backward = lineage.failed or lineage.backward_at(place)
        if backward is None:
            return None
        # A replay is given what came from an earlier step with no graph, so the walk goes through all of its own calls.
        for value in values_behind(backward.inputs, lambda value: not _is_cut(value)):
            node = None if value.start.node is None else live.get(value.start.node)
            if value.has_freed_graph or (node is not None and graphs.is_freed(node)):
                return _carried(value, backward, inquiry, error)
        return _shared(lineage, backward)


def _is_cut(value: Value) -> bool:
    return value.maker is not None and (value.maker.name in ("detach", "data") or not value.maker.grad_enabled)


def _carried(value: Value, backward: Operation, inquiry: Inquiry, error: BaseException) -> Diagnosis:
    """Explain a value that has come into the step with a graph which is used up."""
    use = value.first_use or backward.site
    name = _variable_at(use, value, error)
    what = name or f"a tensor of shape {list(value.shape)}"
    because = "it comes from before this step with its graph, and an earlier backward pass has freed that"
    others = [site for site in inquiry.failure.witness.backward_passes() if site.place != backward.site.place]
    seen: list[tuple[str, Site | None]] = [("this backward pass goes back through it", backward.site)]
    seen += [("another backward pass runs here", site) for site in others[:1]]
    store = source.line_that_grows(name, use.file) if name and name.endswith("]") else None
    if name is not None and store is not None:
        seen.insert(0, ("it is stored here", store))
        fix = f"empty {name.partition('[')[0]} after each backward pass, or store detached values in it"
    elif name is not None and _last_part(name) in map(_last_part, source.names_assigned(use)):
        fix = f"detach {name} between steps, or begin it anew in each step"
    else:
        fix = (
            f"detach {name or 'it'} if this loss is not to train what made it; otherwise compute it anew for each pass"
        )
    return Diagnosis(f"{what}, as it is used here", use, because, seen, fix, leaf=name)


def _last_part(name: str) -> str:
    """Give an attribute's own name, since `decoder.state` is `self.state` inside the module."""
    return name.rpartition(".")[2]


def _variable_at(use: Site, value: Value, error: BaseException) -> str | None:
    """Name a carried value as the line of its first use does. That variable may hold the next value by now."""
    if value.name is not None and value.name.owner is not None:
        return value.name.text
    known = None if value.name is None else value.name.text
    for frame in names.users_frames(error):
        lines = {line for *_, line in frame.f_code.co_lines()}
        if frame.f_code.co_filename != use.file or use.line not in lines:
            continue
        read = source.values_read(frame, use.line or 0)
        if known in read:
            return known
        with_graph = []
        for name, held in read.items():
            if any(tensor.grad_fn is not None for _, tensor in names.tensors_within(name, held)):
                with_graph.append(name)
        assigned = [name for name in with_graph if name in source.names_assigned(use)]
        if len(assigned or with_graph) == 1:
            return (assigned or with_graph)[0]
    return known


def _shared(lineage: Lineage, backward: Operation) -> Diagnosis | None:
    """Explain two backward passes of one step that have a part of their graphs in common."""
    for earlier in reversed(lineage.operations[: backward.order]):
        if not earlier.is_backward:
            continue
        theirs = set(_graph_of(earlier))
        shared = next((value for value in _graph_of(backward) if value in theirs), None)
        if shared is None or shared.maker is None:
            continue
        because = "it frees the part of the graph that a later backward pass of this step needs too"
        seen = [
            (f"both go through the result of {call_at(shared.maker.site)}", shared.maker.site),
            ("this is the later pass", backward.site),
        ]
        fix = "add the losses and call backward once, or detach that result for the loss that is not to train it"
        return Diagnosis("the earlier backward pass", earlier.site, because, seen, fix)
    return None


def _graph_of(backward: Operation) -> list[Value]:
    behind = values_behind(backward.inputs[:1], lambda value: value.requires_grad)
    return [value for value in behind if value.requires_grad and value.maker is not None]
