"""A call that refuses the dtype of an operand, as in "expected scalar type Long but found Float"."""

import re
from typing import NamedTuple

import torch

from sapwood._observe.sites import Site
from sapwood.guard.blame import raised
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.evidence import operands
from sapwood.guard.explain.evidence.lineage import Dataflow, Operation, TensorVersion, first_with, values_behind
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, as_subject, dtype_name

_ABOUT_A_DTYPE = re.compile(
    r"dtype|scalar ?type|\b(Float|Double|Half|BFloat16|Long|Int|Byte|Bool)(Tensor)?\b|\btype \("
)


class _Odd(NamedTuple):
    """The operand of `call` whose dtype is wrong."""

    call: Operation
    value: TensorVersion
    wanted: torch.dtype
    is_tried: bool
    """Whether the call was seen to work with it cast."""


class DtypesExplainer(EverydayExplainer):
    """Finds the odd operand by casting each in turn, and follows its dtype back to where that came in."""

    def recognises(self, error: BaseException) -> bool:
        return bool(_ABOUT_A_DTYPE.search(str(error))) and raised.came_out_of_torch(error)

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        odd = _odd_operand(inquiry.lineage(tries_casts=True))
        if odd is None:
            return None
        wanted = dtype_name(odd.wanted)
        source = first_with(odd.value, lambda value: value.dtype)
        origin, site = operands.source_of(source)
        operand = operands.label(odd.value, odd.call)
        because = f"{_birth(source)}, and {odd.call.name} needs {wanted} as {operand}"
        seen: list[tuple[str, Site | None]] = [
            (f"{as_subject(odd.call.site)} was given {_dtypes(odd.call)}", odd.call.site)
        ]
        seen[:0] = operands.first_use(source, site, odd.call.site)
        if odd.is_tried:
            seen.append((f"with {operand} cast to {wanted}, that call does not raise", None))
        fix = _advice(odd, source) if odd.is_tried or odd.wanted.is_floating_point else None
        return Diagnosis(origin, site, because, seen, fix, leaf=source.name and source.name.text)


def _odd_operand(lineage: Dataflow) -> _Odd | None:
    call = lineage.failed
    if call is None:
        return None
    if call.is_backward:
        return _odd_target(call)
    if lineage.cures:
        value, dtype = min(lineage.cures, key=lambda cure: _strangeness(call, *cure))
        return _Odd(call, value, dtype, is_tried=True)
    weights = [value for value in call.inputs if value.is_weight]
    for value in call.inputs:
        if weights and value.dtype.is_floating_point and value.dtype != weights[0].dtype:
            return _Odd(call, value, weights[0].dtype, is_tried=False)
    return None


def _strangeness(call: Operation, value: TensorVersion, dtype: torch.dtype) -> tuple[bool, ...]:
    """Sort key of the casts that work: one that keeps the graph, to a dtype of the same kind, and to a usual one."""
    cuts_graph = value.requires_grad and not dtype.is_floating_point
    changes_kind = dtype.is_floating_point != value.dtype.is_floating_point
    others = [each.dtype for each in call.inputs if each is not value]
    is_unusual = dtype not in (torch.get_default_dtype(), torch.int64)
    return cuts_graph, dtype is torch.bool, value.requires_grad, changes_kind, is_unusual, dtype not in others


def _odd_target(backward: Operation) -> _Odd | None:
    """Find a loss whose target has another dtype than its input. Some take that, and raise only in their backward."""
    for value in values_behind(backward.inputs):
        call = value.maker
        if call is None or not call.name.endswith("_loss") or len(call.inputs) != 2 or "nll" in call.name:
            continue
        trained, target = sorted(call.inputs, key=lambda each: not each.requires_grad)
        if trained.dtype != target.dtype:
            return _Odd(call, target, trained.dtype, is_tried=False)
    return None


def _birth(source: TensorVersion) -> str:
    """Say how the first tensor with the odd dtype came by it."""
    found = dtype_name(source.dtype)
    if source.maker is not None and source.maker.inputs:
        return f"it turns {dtype_name(source.maker.inputs[0].dtype)} into {found}"
    text = f"it makes {found}" if source.maker is not None else f"it is {found}"
    return f"{text} (NumPy's default)" if source.dtype is torch.float64 else text


def _dtypes(call: Operation) -> str:
    described = [f"{dtype_name(value.dtype)} as {operands.label(value, call)}" for value in call.inputs]
    return ", ".join(described[: operands.MOST_OPERANDS])


def _advice(odd: _Odd, source: TensorVersion) -> str:
    if source.maker is not None and source.maker.inputs and source.maker.inputs[0].dtype == odd.wanted:
        return f"leave this tensor as {dtype_name(odd.wanted)}"
    if odd.value.dtype.is_floating_point and not odd.wanted.is_floating_point:
        return f"if it holds whole numbers, cast it with .to({odd.wanted})"
    return f"cast it with .to({odd.wanted})"
