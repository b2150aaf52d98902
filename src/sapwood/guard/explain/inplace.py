"""A tensor that backward needs, and that has been "modified by an inplace operation" since it was saved."""

import math
import re

from torch import Tensor

from sapwood import _torch
from sapwood._loop.index import parameters_of
from sapwood._observe.sites import Site
from sapwood.guard.blame import tracebacks
from sapwood.guard.explain.everyday import EverydayExplainer, is_torchs_with
from sapwood.guard.explain.evidence import carried, graphs
from sapwood.guard.explain.evidence.lineage import Dataflow, Operation, TensorVersion, first_with, values_behind
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, as_subject, call_at

_SHAPE = re.compile(r"\[\S+ \[([\d, ]*)\]\]")
_VERSION = re.compile(r"is at version (\d+)")


class InPlaceExplainer(EverydayExplainer):
    """Names the tensor, the line that saved it and the line that wrote to it.

    A write within the step is seen in a replay. An optimizer's is not, since a replay leaves updates out and has only
    the new weights. So the live graph is asked which weight is stale.
    """

    def recognises(self, error: BaseException) -> bool:
        return is_torchs_with(error, "modified by an inplace operation")

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        weight = _stale_weight(error)  # before the replay, whose undoing changes versions
        lineage = inquiry.lineage()
        diagnosis = _written_in_step(lineage, error)
        if diagnosis is None and weight is not None:
            return _updated(weight, inquiry, error)
        return diagnosis or _only_write(lineage, error)


def _size_in(error: BaseException) -> int | None:
    """Give the number of elements of the tensor that torch's message is about."""
    found = _SHAPE.search(str(error))
    return None if found is None else math.prod(map(int, re.findall(r"\d+", found[1])))


def _stale_weight(error: BaseException) -> Tensor | None:
    node = graphs.stale_node(graphs.roots_of(error))
    version = _VERSION.search(str(error))
    if node is None or version is None:
        return None
    weights = [weight for weight in graphs.weights_of(node) if _torch.version(weight) == int(version[1])]
    return next((weight for weight in weights if weight.numel() == _size_in(error)), None)


def _written_in_step(lineage: Dataflow, error: BaseException) -> Diagnosis | None:
    if lineage.failed is None or lineage.stale_node is None:
        return None
    saver = next((each for each in lineage.operations if lineage.stale_node in each.nodes), None)
    if saver is None:
        return None
    writes = []
    for value in (*saver.outputs, *saver.inputs):
        writer = _first_write(value, lineage.operations[saver.order + 1 :])
        if writer is not None:
            writes.append((value, writer))
    if not writes:
        return None
    value, writer = max(writes, key=lambda write: math.prod(write[0].shape) == _size_in(error))
    role = "its result" if value in saver.outputs else "an input"
    owner = first_with(value, lambda each: each.memory)
    leaf = None if owner.name is None else owner.name.text
    name = f"{leaf}, " if leaf else ""
    because = f"it writes in place to a tensor that {saver.name} has saved for the backward pass"
    seen = [(f"{as_subject(saver.site)} saved {role}: {name}{list(value.shape)}", saver.site)]
    return Diagnosis(call_at(writer.site), writer.site, because, seen, _advice(writer, saver, owner), leaf=leaf)


def _only_write(lineage: Dataflow, error: BaseException) -> Diagnosis | None:
    """Find the write where the graph does not show who saved the tensor: in a custom Function, or a write to a slice.

    It must be the only line that writes over a tensor of the size in torch's message, after a call has taken that.
    """
    if lineage.failed is None:
        return None
    taken: dict[object, TensorVersion] = {}
    writers: dict[object, tuple[Operation, TensorVersion]] = {}
    for call in lineage.operations:
        for value in call.inputs:
            if math.prod(value.shape) == _size_in(error) and value not in call.written and not value.is_weight:
                taken[value.memory] = value
        for value in call.written:
            if value.memory in taken and value.requires_grad:
                writers.setdefault(call.site.place, (call, taken[value.memory]))
    if len(writers) != 1:
        return None
    ((writer, value),) = writers.values()
    because = f"it is the only line that writes in place to a {list(value.shape)} tensor that an earlier call used"
    return Diagnosis(call_at(writer.site), writer.site, because, fix="make a new tensor here, or write to a clone()")


def _first_write(value: TensorVersion, later: list[Operation]) -> Operation | None:
    return next((each for each in later if any(written.memory is value.memory for written in each.written)), None)


def _advice(writer: Operation, saver: Operation, value: TensorVersion) -> str:
    if value.is_weight:
        return "write to the weight only after the backward pass"
    if value.maker is None:  # it is state, which has to be written
        return f"give {saver.name} a clone() of it, or write to it after the backward pass"
    if writer.name.endswith("_"):
        return "make a new tensor here, as `a = a + b` does in place of `a += b`"
    if "index" in writer.name:
        return "write to a clone(), or collect the parts in a list and stack them"
    return "make a new tensor here: leave out inplace=True or out=, or write to a clone()"


def _updated(weight: Tensor, inquiry: Inquiry, error: BaseException) -> Diagnosis:
    """Explain a weight that has changed between a forward pass and its backward pass."""
    training, lineage = inquiry.training, inquiry.lineage()
    name = next((name for name, each in training.named_parameters() if each is weight), "a weight")
    seen: list[tuple[str, Site | None]] = []
    backward = lineage.backward_at(tracebacks.users_place(error))
    saver = None if backward is None else _first_use(name, backward)
    if saver is not None:
        seen.append((f"{as_subject(saver.site)} saved it", saver.site))
    if backward is not None:
        seen.append(("this backward pass needs its original value", backward.site))

    behind = [] if backward is None else list(values_behind(backward.inputs))
    old = next((value for value in behind if value.has_old_graph), None)
    is_older = lineage.spans_steps or old is not None
    steps: list[Site] = []
    for optimizer in training.optimizers:
        if any(parameter is weight for parameter in parameters_of(optimizer)):
            replayed = [(site, order) for each, site, order in lineage.updates if each is optimizer]
            if saver is not None and backward is not None:
                replayed = [(site, order) for site, order in replayed if saver.order < order <= backward.order]
            steps += [site for site, _ in replayed]
            if not replayed and is_older:
                steps += inquiry.failure.witness.steps_of(optimizer)
    because = f"{name} has been written to since the forward pass saved it"
    use, state = None, None
    if old is not None and old.first_use is not None:
        use, state = old.first_use, carried.variable_at(old.first_use, old.name, error)
    elif is_older and saver is not None:
        use, state = saver.site, carried.variable_at(saver.site, None, error)
    if use and carried.is_handed_on(state, use):
        seen = [*(("its optimizer steps here", site) for site in steps[:1]), *seen[-1:]]
        because = f"it still has the graph of an earlier step, and {because}"
        fix = f"detach {state} between steps; retain_graph=True is then not needed"
        return Diagnosis(f"{state}, as it is used here", use, because, seen, fix, leaf=name)
    if not steps:
        return Diagnosis("a write to a weight, whose line was not seen", None, because, seen, leaf=name)
    seen += [("that optimizer also steps here", site) for site in list(dict.fromkeys(steps))[1:2]]
    fix = "run this backward pass before that step, recompute its loss after it, or detach what it should not train"
    return Diagnosis(f"the step of the optimizer that has {name}", steps[0], because, seen, fix, leaf=name)


def _first_use(name: str, backward: Operation) -> Operation | None:
    """Find the earliest call behind a backward pass that takes the weight of this name."""
    makers = {value.maker for value in values_behind(backward.inputs, lambda value: value.requires_grad)}
    uses = []
    for maker in makers:
        if maker is not None and any(value.name is not None and value.name.text == name for value in maker.inputs):
            uses.append(maker)
    return min(uses, key=lambda use: use.order, default=None)
