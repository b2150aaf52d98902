"""Puts damage and the way to it into the words of a finding."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from sapwood._finite import exact
from sapwood._observe.sites import Site
from sapwood._tensors import computable, floating_values
from sapwood._text import listed, plural
from sapwood.guard.blame.taint import Link, Origin, OriginCall
from sapwood.guard.blame.trace import Trace
from sapwood.guard.finding import Finding, Weights, noted
from sapwood.guard.report import rewrites
from sapwood.guard.report.advice import Change
from sapwood.guard.report.causes import Explanation, Facts, explain
from sapwood.guard.report.places import first_indices, name_of_leaf, number, positions, quote
from sapwood.guard.step.damage import Damage
from sapwood.guard.step.record import AppliedUpdate
from sapwood.program.render.listing import file_and_line

_NOUNS = {
    "gradient": "{} gradients",
    "loss": "a loss that is {}",
    "result": "a result that is {}",
    "buffer": "{} in a buffer",
    "parameter": "{} weights",
    "optimizer state": "{} in the optimizer's state",
}


def made(damage: Sequence[Damage]) -> str:
    """The worst of the damage, to follow "step 3"."""
    kind = min(damage, key=lambda d: (not d.in_weights, list(_NOUNS).index(d.kind))).kind if damage else "result"
    return "made " + _NOUNS[kind].format("NaN" if any(d.nan for d in damage if d.kind == kind) else "Inf")


def headline(step: int, what: str, weights: Weights, stopped: bool = False, undone: bool = False) -> str:
    """The first line of a report. `undone` says that a snapshot took an update back."""
    if weights == "damaged":
        outcome = "The weights are damaged."
    elif weights == "updated":
        outcome = "A finite update had already run; the weights are updated, and finite."
    elif undone or stopped:
        outcome = f"The update was {'undone' if undone else 'stopped'}; the weights are intact."
    else:
        outcome = "The weights are intact."
    return f"step {step} {what}. {outcome}"


def reached(damage: Sequence[Damage]) -> str:
    """What was damaged, by name.

    >>> reached([Damage("gradient", "w", True), Damage("gradient", "b", True), Damage("result", "", True)])
    'gradients of w and 1 more; the result'
    """
    parts = []
    for kind in _NOUNS:
        if names := [d.name for d in damage if d.kind == kind]:
            noun = {"gradient": f"{plural(len(names), 'gradient')} of", "result": "the result's"}.get(kind, kind)
            parts.append(f"{noun} {listed(names, 1)}" if names[0] else f"the {kind}{'s' * (kind == 'gradient')}")
    return "; ".join(parts)


def with_origin(
    finding: Finding, trace: Trace, call: OriginCall | None, ending: str, updates: Sequence[AppliedUpdate] = ()
) -> tuple[Finding, Explanation | None]:
    """`finding`, naming the origin from which the trace leads to `ending`, and the advice that is yet to be tried."""
    assert trace.link is not None
    origin = trace.link.origin
    fields: dict[str, Any] = {"phase": origin.phase, "reproduced": True, "then": _way(trace.link, ending)}
    if trace.is_rough:
        finding = noted(finding, "memory was low, so this is only the first bad value on the path to the damage")
    if origin.site is None:
        return dataclasses.replace(finding, **fields | _outside(origin)), None
    if origin.phase == "optimizer" and (setting := bad_setting(updates)):
        explanation = Explanation(setting, "check what sets it, such as the scheduler")
    else:
        explanation = _explained(origin, call, trace)
    fields |= at_site(origin.site._replace(op=explanation.op or origin.site.op))
    fix = explanation.advice(next((change.text for change in explanation.changes), None))
    return dataclasses.replace(finding, because=explanation.because, fix=fix, **fields), explanation


def at_site(site: Site) -> dict[str, Any]:
    """The fields of a finding that say where."""
    if site.op == "lift_fresh" or (site.function and "empty" in site.op):  # computed where torch cannot see
        site = site._replace(op=site.function or "tensor")
    source = quote(site.file, site.line)
    if site.inner is not None:
        source += tuple(f"{text}   ({site.inner.op})" for text in quote(site.inner.file, site.inner.line))
    where = ""
    if site.module is not None:
        where = f", in module {site.path}" if site.path else ", in the model's own forward"
    fields = {"op": site.op, "file": site.file, "line": site.line, "module": site.module}
    return fields | {"origin": _name(site) + where, "source": source}


def bad_setting(updates: Sequence[AppliedUpdate]) -> str | None:
    bad = [item for update in updates for item in update.settings.items() if exact.is_non_finite_number(item[1])]
    if not bad:
        return None
    name, value = bad[0]
    return f"the {'learning rate' if name == 'lr' else f'setting {name}'} was {number(value)}"


def _explained(origin: Origin, call: OriginCall | None, trace: Trace) -> Explanation:
    if call is None and origin.is_large:
        return Explanation("not known, since its inputs could not be kept")
    if call is None and origin.deliberate:
        return Explanation(
            "it wrote an Inf on purpose, as a mask does, but that Inf reached a value that must be finite"
        )
    if call is None:
        because = "part of its new tensor was read but never written, or was filled by code that torch does not see"
        return Explanation(because, "fill every element", [Change("use torch.zeros", rewrites.zeroed)])
    return explain(Facts(origin, call, _hidden_at(call.site, trace)))


def _hidden_at(site: Site, trace: Trace) -> str | None:
    """The call that masked out the values from `site`, if they have reached nothing but gradients."""
    by = next((by for at, by in trace.hidden.items() if at[1:6] == site[1:6]), None)
    is_in_loss = any(d.kind == "loss" for d in trace.outcome.damaged)
    if by is None or is_in_loss or {d.kind for d in trace.damage} != {"gradient"}:
        return None
    return f"{by.op} ({file_and_line(*by.place)})"


def _outside(origin: Origin) -> dict[str, Any]:
    values = floating_values(origin.values)
    held = "a non-finite value"
    if values is not None:
        bad = exact.non_finite(values)
        if not (origin.deliberate or values.is_complex() or exact.find_in(values).could_be_mask):
            bad &= ~torch.isneginf(computable(values))
        if exact.anywhere(bad):
            held = number(values[first_indices(bad)[0]].item()) + positions(bad)
    use = origin.first_use
    first_read = tuple(f"first read at {text}" for text in quote(*use.place)) if use else ()
    fields = {"leaf": origin.leaf, "because": f"it held {held}", "source": first_read}
    if origin.phase == "input":
        return fields | {"origin": name_of_leaf(origin), "fix": "clean or drop these samples"}
    if origin.leaf is None:
        name = "a tensor that no traced operator made: it is from before the step, another thread or an extension"
        return fields | {"origin": name, "phase": None}
    fix = "check what wrote it earlier; to catch the step that makes it bad, return it from the step function"
    return fields | {"origin": f"{origin.leaf}, which was bad before the step began", "fix": fix}


def _name(site: Site) -> str:
    site = site._replace(op=site.op.removesuffix("_forward") if "loss" in site.op else site.op)
    if site.cause_phase == "backward":
        return f"{'second derivative' if site.second else 'backward'} of {site.op}"
    return f"{site.op} in the update" if site.phase == "optimizer" else site.op


def _way(link: Link, ending: str) -> str:
    first, *rest = link.trail()
    steps = ["NaN" if first.nan else "Inf"]
    turned = None if first.nan else next((h.site for h in rest if h.nan), None)
    if turned is not None:
        name = _name(turned)
        article = "the " * name.startswith(("backward", "second"))
        steps.append(f"NaN in {article}{name} ({file_and_line(turned.file, turned.line)})")
    return " -> ".join([*steps, ending])
