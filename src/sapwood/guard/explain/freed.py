"""A graph that an earlier backward pass has freed, as in "Trying to backward through the graph a second time"."""

from sapwood import _torch
from sapwood._observe.sites import Site
from sapwood.guard.blame import tracebacks
from sapwood.guard.explain.everyday import EverydayExplainer, is_torchs_with
from sapwood.guard.explain.evidence import carried, graphs, source
from sapwood.guard.explain.evidence.lineage import Dataflow, Operation, TensorVersion, values_behind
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


def _is_cut(value: TensorVersion) -> bool:
    return value.maker is not None and (value.maker.name in ("detach", "data") or not value.maker.grad_enabled)


def _carried(value: TensorVersion, backward: Operation, inquiry: Inquiry, error: BaseException) -> Diagnosis:
    """Explain a value that has come into the step with a graph which is used up."""
    use = value.first_use or backward.site
    name = carried.variable_at(use, value.name, error)
    what = name or f"a tensor of shape {list(value.shape)}"
    because = "it still has its graph from before this step, which an earlier backward pass has freed"
    through: tuple[str, Site | None] = ("this backward pass goes back through it", backward.site)
    if carried.is_handed_on(name, use):
        fix = f"detach {name} between steps, or reset it in each step"
        return Diagnosis(f"{what}, as it is used here", use, because, [through], fix, leaf=name)

    used = ("this step uses it here", use)
    store = source.line_that_grows(name, use.file) if name and name.endswith("]") else None
    if name is not None and store is not None:
        fix = f"empty {name.partition('[')[0]} after each backward pass, or store detached values in it"
        return Diagnosis(f"{what}, as it is stored here", store, because, [used, through], fix, leaf=name)

    made = None if value.name is None else source.definition_of(value.name)
    made = made or carried.definition_of(name, use, error)
    others = [site for site in inquiry.failure.witness.backward_passes() if site.place != backward.site.place]
    if others:
        seen = [("another backward pass runs here", others[0]), used, through]
        fix = f"use {what}.detach() in the loss that should not train its source, or recompute it for each loss"
        earlier_use = source.line_that_reads(name, made, others[0]) if name and made else None
        if earlier_use is not None:
            return Diagnosis(f"{what}, as it is used before another pass", earlier_use, because, seen, fix, leaf=name)
        return Diagnosis(f"{what}, as it is used here", use, because, [seen[0], through], fix, leaf=name)

    fix = f"recompute {name or 'it'} in each step, or detach it if its source should not be trained"
    if made is None:
        return Diagnosis(f"{what}, as it is used here", use, because, [through], fix, leaf=name)
    return Diagnosis(f"{what}, as it is set here", made, because, [used, through], fix, leaf=name)


def _shared(lineage: Dataflow, backward: Operation) -> Diagnosis | None:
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
        fix = "add the losses and call backward once, or detach that result for the loss that should not train it"
        return Diagnosis("the earlier backward pass", earlier.site, because, seen, fix)
    return None


def _graph_of(backward: Operation) -> list[TensorVersion]:
    behind = values_behind(backward.inputs[:1], lambda value: value.requires_grad)
    return [value for value in behind if value.requires_grad and value.maker is not None]
