"""A loss with no graph, as in "element 0 of tensors does not require grad and does not have a grad_fn"."""

import torch

from sapwood._observe.sites import Site
from sapwood._text import listed
from sapwood.guard.explain.everyday import EverydayExplainer, is_torchs_with
from sapwood.guard.explain.evidence import operands, source
from sapwood.guard.explain.evidence.lineage import Operation, TensorVersion, values_behind
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, call_at, dtype_name

_CONSTRUCTORS = ("tensor", "as_tensor", "new_tensor", "asarray")
_MOST_OTHERS = 2
"""How many more cuts are named. With the first and the backward pass, that makes four lines."""


class CutGraphExplainer(EverydayExplainer):
    """Walks back from the loss to the calls that were given a graph and gave none.

    Most such calls of a step are harmless, as for a metric. Only those on the way to the loss count.
    """

    def recognises(self, error: BaseException) -> bool:
        return is_torchs_with(error, "does not require grad")

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        backward = inquiry.lineage().failed
        if backward is None or not backward.inputs:
            return None
        if backward.inputs[0].requires_grad:
            return _not_tracked(backward)
        behind = list(values_behind(backward.inputs[:1], lambda value: not value.requires_grad))
        cuts = [value for value in behind if _is_cut(value)]
        if cuts:
            return _cut(cuts)
        return _frozen(behind, backward) or _made_anew(behind, inquiry)


def _not_tracked(backward: Operation) -> Diagnosis | None:
    """Explain a gradient that is asked for with respect to a tensor which wants none."""
    for value, role in backward.roles.items():
        if role == "inputs" and not value.requires_grad:
            origin, site = operands.source_of(value)
            because = "a gradient with respect to it is requested, but it has requires_grad=False"
            return Diagnosis(origin, site, because, fix="call requires_grad_() on it before the forward pass")
    return None


def _is_cut(value: TensorVersion) -> bool:
    if value.requires_grad or value.maker is None or value.maker.name.endswith("_like"):
        return False
    return any(each.requires_grad for each in value.maker.inputs)


def _cut(cuts: list[TensorVersion]) -> Diagnosis:
    """Lead with a cut that nobody would make on purpose, as they do for a target, and then with the nearest."""
    found: dict[object, tuple[str, Site, str, str | None]] = {}
    for value in sorted(cuts, key=_is_deliberate):
        assert value.maker is not None
        reading = _reading(value, value.maker)
        found.setdefault(reading[1].place if value.maker.grad_enabled else "gradients are off", reading)
    (origin, site, because, fix), *others = found.values()
    seen = [(f"another path to the loss is cut by {what}", where) for what, where, *_ in others[:_MOST_OTHERS]]
    return Diagnosis(origin, site, because, seen, fix)


def _is_deliberate(value: TensorVersion) -> bool:
    return value.maker is not None and (not value.maker.grad_enabled or value.maker.name in ("detach", "data"))


def _reading(value: TensorVersion, call: Operation) -> tuple[str, Site, str, str | None]:
    """Give a cut's name, line, reason and advice."""
    origin = call_at(call.site)
    if not call.grad_enabled:
        because = "the loss is computed from weights while gradients are turned off"
        fix = "run the forward pass outside no_grad, inference_mode and set_grad_enabled(False)"
        for caller in call.callers:
            if caller.op == "checkpoint":
                because = "a reentrant checkpoint makes no graph unless one of its inputs requires grad"
                return "checkpoint", caller, because, "give it use_reentrant=False"
            if (block := source.block_without_gradients(caller)) is not None:
                return (
                    "the block that turns gradients off",
                    block,
                    because,
                    "run the forward pass of training outside it",
                )
        for caller in reversed(call.callers):
            if not torch.is_grad_enabled() and (switch := source.call_that_turns_gradients_off(caller.file)):
                because += "; this line turned them off, and nothing turned them back on"
                return "set_grad_enabled", switch, because, "use `with torch.no_grad():` in its place"
        return origin, call.site, because, fix
    if not (value.dtype.is_floating_point or value.dtype.is_complex):
        because = f"the loss is computed from its result, which is {dtype_name(value.dtype)} and so has no gradient"
        return origin, call.site, because, f"compute the loss from {call.name}'s input, or a smooth approximation"
    because = "it detaches its result from the autograd graph, and the loss is computed from that result"
    if call.name in _CONSTRUCTORS:
        return origin, call.site, because, "use the tensor as it is, and torch.stack for a list of them"
    return origin, call.site, because, f"leave out .{call.name} here" if _is_deliberate(value) else None


def _frozen(behind: list[TensorVersion], backward: Operation) -> Diagnosis | None:
    weights = [value for value in behind if value.is_weight]
    if not weights:
        return None
    names = [value.name.text for value in weights if value.name is not None]
    because = "every weight that the loss is computed from has requires_grad=False"
    seen = [(f"they are {listed(names, 3)}", None)] if names else []
    fix = "set requires_grad=True on the weights that are to be trained"
    return Diagnosis("weights that are frozen", weights[0].first_use or backward.site, because, seen, fix)


def _made_anew(behind: list[TensorVersion], inquiry: Inquiry) -> Diagnosis | None:
    """Explain a loss that no weight leads to: it has gone through Python or NumPy, or was never computed from one."""
    starts = [value for value in behind if value.maker is None or not value.maker.inputs]
    starts = [value for value in starts if not value.start.is_loaded]
    if not starts:
        return None
    starts.sort(key=lambda value: value.maker is None or value.maker.name not in _CONSTRUCTORS)
    origin, site = operands.source_of(starts[0])
    because = (
        "the loss depends on this tensor and on no weight; values that pass through Python or NumPy lose their graph"
    )
    escapes = inquiry.lineage().escapes or inquiry.failure.witness.escapes()
    seen: list[tuple[str, Site | None]] = []
    for escape in list(dict.fromkeys(reversed(escapes)))[:_MOST_OTHERS]:
        seen.append(("a value that is computed from weights leaves torch here", escape))
    for other in starts[1 : 1 + _MOST_OTHERS - len(seen)]:
        words, where = operands.comes_from(other)
        seen.append((f"the loss also comes {words}", where))
    return Diagnosis(origin, site, because, seen)
