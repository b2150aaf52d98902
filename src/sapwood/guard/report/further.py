"""Takes an explanation one step further back, and lets what is found there choose the advice.

"Its input was 0" calls for a stable form if a sigmoid made the 0, for a mask if it is a hole in a depth map, and for
an eps inside the root if it is a distance.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sapwood._observe.sites import Site
from sapwood._text import counted
from sapwood.guard.blame.lineage import Lineage, Operand, lineage_of
from sapwood.guard.blame.taint import Origin
from sapwood.guard.finding import Finding
from sapwood.guard.history.steps import Step
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.report import advice, rewrites
from sapwood.guard.report.advice import Change
from sapwood.guard.report.causes import USE_BFLOAT16, Explanation
from sapwood.guard.report.places import first_indices, number, positions
from sapwood.guard.report.sizes import Sizes
from sapwood.guard.step.damage import Damage
from sapwood.program.inputs import named_inputs
from sapwood.program.render.listing import file_and_line

_MARKS = (65535, 32767, -32768, -9999, 9999, 2**31 - 1)
"""What 16-bit images, rasters and tables hold where they have no value."""
_STANDS_OUT = 10
"""A value of the data stands out if it is so many times the largest of the other samples."""
_FAR_FROM_MEDIAN = 1000
"""With no other sample to compare it with, it must be so many times the median. Counts and prices span hundreds."""
_HAS_STABLE_FORM = ("sigmoid", "softmax", "exp")


def advised(
    finding: Finding,
    cause: Explanation,
    origin: Origin,
    replayer: Replayer,
    damage: Sequence[Damage],
    history: Sequence[Step],
) -> Finding:
    """Give `finding` the reason behind its reason, and only such changes as were tried and did well."""
    assert origin.site is not None
    lineage = Lineage()
    if cause.operand is not None:
        lineage = lineage_of(replayer, origin, cause.operand)
        cause = _with_lineage(cause, origin.site.op, cause.operand, lineage)
    if cause.is_overflow and lineage.kind != "data" and finding.rows:
        cause = _with_outlier(cause, replayer, finding.rows)

    usual = Sizes.usual_in(history)
    change = None
    if origin.site.op == "exp" or (lineage.site is not None and lineage.site.op in _HAS_STABLE_FORM):
        change = advice.stable_form(replayer, origin.site, damage, usual)
    if change is not None and lineage.kind != "data" and not cause.blames_data:
        return replace(finding, because=cause.because, fix=change)
    if change is None and cause.changes:
        change = advice.tried(replayer, origin.site, cause.changes, damage, usual)
    return replace(finding, because=cause.because, fix=cause.advice(change))


def _with_lineage(cause: Explanation, op: str, operand: Operand, lineage: Lineage) -> Explanation:
    if operand.is_vast:
        return _with_vast_data(cause, lineage)
    reason = _reason(lineage)
    if reason is not None:
        cause = cause._replace(because=f"{cause.because}; {reason}")
    if lineage.kind == "data" and lineage.sum is None:
        value = number(lineage.value)
        fix = f"if {value} marks a missing value in {_name(lineage.leaf)}, mask those elements out before this line"
        return cause._replace(fix=f"{fix}; if not, fix or drop these samples", blames_data=True)
    if lineage.kind == "equal" and lineage.leaf is not None and lineage.sum is None:
        return cause._replace(fix="fix or drop the samples in which these two are equal", blames_data=True)
    is_stable_in_logs = lineage.site is not None and lineage.site.op in _HAS_STABLE_FORM
    if is_stable_in_logs and op.startswith("log"):
        fix = "stay in log space (logsigmoid, log_softmax, logsumexp); a clamp would leave these values no gradient"
        return cause._replace(fix=fix, changes=())
    if not cause.divides:
        return cause
    if lineage.sum is not None and lineage.sum.is_count:
        text = "if a count of 0 is expected, divide by count.clamp_min(1)"
        return cause._replace(changes=[Change(text, rewrites.clamping("div", 1, None), call="div"), *cause.changes])
    if lineage.root is not None:
        return cause._replace(changes=_with_eps_in_root(cause.changes, lineage.root))
    return cause


def _with_eps_in_root(changes: Sequence[Change], root: Site) -> list[Change]:
    """Add an eps inside the root that made a divisor. A clamp outside it leaves the root's slope infinite."""
    where = file_and_line(*root.place)
    if "norm" in root.op:
        text = f"at {where}, take (x.square().sum(dim) + eps).sqrt() with eps = 1e-06 for the norm"
        return [*changes, Change(text, rewrites.with_eps_in_norm, site=root)]
    text = f"add an eps inside the root at {where}: (x + eps).sqrt() with eps = "
    inside = [Change(f"{text}{eps:g}", rewrites.shifting(root.op, eps), site=root) for eps in (1e-6, 1e-3)]
    return [*changes[:1], *inside, *changes[1:]]


def _reason(lineage: Lineage) -> str | None:
    """Say why the operand was what it was. Of a sum, only one term has been followed."""
    source = _source(lineage)
    if lineage.sum is None:
        return source
    total = lineage.sum
    if total.is_count:
        reason = f"{_at(total.site)} gave a count of 0 over {counted(total.terms, 'element')}"
    else:
        reason = f"{_at(total.site)} took {counted(total.terms, 'term')}, all 0"
    if lineage.kind == "data":
        return f"{reason}, the first from {_name(lineage.leaf)}{_index(lineage.index)}"
    return reason if source is None else f"{reason}; for the first, {source}"


def _source(lineage: Lineage) -> str | None:
    value = number(lineage.value)
    if lineage.kind == "data":
        return f"that comes from the data: {_name(lineage.leaf)} holds {value}{_index(lineage.index)}"
    if lineage.kind == "equal" and lineage.leaf is not None:
        places = f"{_index(lineage.index)} and{_index(lineage.other_index)}"
        return f"that is the difference of two values of the data: {_name(lineage.leaf)} holds {value}{places}"
    if lineage.site is None:
        return None
    sentences = {
        "saturated": f"had saturated, on an input of {value}",
        "underflow": f"had underflowed to 0, on an input of {value}",
        "rounded": f"had rounded {number(lineage.value, 8)}",
        "cut": f"had turned {value} into 0",
        "equal": f"had taken the difference of two equal values, {value}",
        "constant": f"had been given values that were all {value}",
        "empty": "had been given no elements",
    }
    return f"{_at(lineage.site)} {sentences[str(lineage.kind)]}"


def _with_vast_data(cause: Explanation, lineage: Lineage) -> Explanation:
    """Name a value of the data that has led to an overflow, if it is a known mark or far from its tensor's others."""
    if lineage.argument is None:
        return cause
    sizes = lineage.argument.float().abs()
    median = sizes[sizes > 0].median().item()
    if lineage.value not in _MARKS and not abs(lineage.value) >= _FAR_FROM_MEDIAN * median:
        lineage.kind = None
        return cause
    held = f"{_name(lineage.leaf)} holds {number(lineage.value, 7)}{_index(lineage.index)}"
    return _blaming_data(cause, f"that comes from the data: {held}, and its median is {number(median)}", lineage.value)


def _with_outlier(cause: Explanation, replayer: Replayer, rows: list[int]) -> Explanation:
    """Name a value in the guilty rows that is far larger than any in the other rows."""
    for name, leaf, _ in named_inputs(replayer.rerun.inputs.kept()):
        if type(leaf) is not Tensor or leaf.layout is not torch.strided or leaf.is_nested or leaf.is_complex():
            continue
        if not leaf.dim() or not leaf.numel() or len(leaf) <= max(*rows, len(rows)):
            continue
        sizes = leaf.detach().float().abs().nan_to_num(0, 0, 0)
        others = sizes.index_fill(0, torch.tensor(rows, device=leaf.device), 0).max().item()
        is_largest = sizes == sizes.max()
        value = float(leaf[first_indices(is_largest)[0]].item())
        # Integers are mostly labels and ids, whose size means nothing.
        if (leaf.is_floating_point() or value in _MARKS) and 0 < _STANDS_OUT * others <= abs(value):
            held = f"{_name(name)} holds {number(value, 7)}{positions(is_largest)}"
            return _blaming_data(cause, f"in the data, {held}, and no other row exceeds {number(others)}", value)
    return cause


def _blaming_data(cause: Explanation, reason: str, value: float) -> Explanation:
    fix = f"check the data: if {number(value, 7)} marks missing data, mask it out; if it is real, rescale it"
    if cause.fix == USE_BFLOAT16:
        fix += f", or {USE_BFLOAT16}"
    return cause._replace(because=f"{cause.because}; {reason}", fix=fix, blames_data=True)


def _at(site: Site) -> str:
    name = {"to_copy": "the cast", "linalg_vector_norm": "norm"}.get(site.op, site.op)
    return f"{name} ({file_and_line(*site.place)})" if site.file else name


def _name(leaf: str | None) -> str:
    return f"the {'argument' if str(leaf).isdigit() else 'input'} {leaf}"


def _index(index: tuple[int, ...]) -> str:
    return f" at {list(index)}" if index else ""
