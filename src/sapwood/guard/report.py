"""Puts damage and the way to it into the words of a finding."""

import dataclasses
import linecache
import os
from collections.abc import Sequence
from typing import Any

import torch

from sapwood._finite import exact
from sapwood._observe.sites import Site
from sapwood._tensors import computable, floating_values
from sapwood.guard.damage import Damage
from sapwood.guard.explanations import Facts, explain, first_indices, number, positions
from sapwood.guard.finding import Finding, Weights
from sapwood.guard.taint import Hop, Origin

_NOUNS = {
    "gradient": "{} gradients",
    "result": "a result that is {}",
    "buffer": "{} in a buffer",
    "parameter": "{} weights",
    "optimizer state": "{} in the optimizer's state",
}


def headline(
    step: int, damage: Sequence[Damage], weights: Weights, stopped: bool, undone: bool, rank: int | None
) -> str:
    """The first line of a report. `undone` says that a snapshot took an update back."""
    kind = min(damage, key=lambda d: (not d.in_weights, list(_NOUNS).index(d.kind))).kind if damage else "result"
    made = _NOUNS[kind].format("NaN" if any(d.nan for d in damage if d.kind == kind) else "Inf")
    if weights == "damaged":
        outcome = "The weights were hit: they are damaged."
    elif weights == "updated":
        outcome = "A finite update had already run; the weights are updated, and finite."
    elif undone or stopped:
        outcome = f"The update was {'undone' if undone else 'stopped'}; the weights are intact."
    else:
        outcome = "The weights are intact."
    return f"step {step} made {made}{'' if rank is None else f', born on rank {rank}'}. {outcome}"


def reached(damage: Sequence[Damage]) -> str:
    """What was damaged, by name.

    >>> reached([Damage("gradient", "w", True), Damage("gradient", "b", True), Damage("result", "", True)])
    'gradients of w and 1 more; the result'
    """
    parts = []
    for kind in _NOUNS:
        if names := [d.name for d in damage if d.kind == kind]:
            listed = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            noun = {"gradient": f"gradient{'s' * (len(names) > 1)} of", "result": "the result's"}.get(kind, kind)
            parts.append(f"{noun} {listed}" if names[0] else f"the {kind}{'s' * (kind == 'gradient')}")
    return "; ".join(parts)


def with_origin(finding: Finding, hop: Hop, hidden: dict[Site, Site], damage: Sequence[Damage]) -> Finding:
    """`finding`, naming the origin from which `hop` leads to `damage`."""
    origin = hop.origin
    fields = _outside(origin) if origin.site is None else _at_call(origin, origin.site, hidden, damage)
    return dataclasses.replace(finding, phase=origin.phase, reproduced=True, then=_way(hop, damage), **fields)  # type: ignore[arg-type]


def place(file: str | None, line: int | None) -> str:
    return f"{os.path.basename(file or '?')}:{line}"


def quote(file: str | None, line: int | None) -> tuple[str, ...]:
    """A source line as the report shows it, if there is one."""
    return (f"{place(file, line)}   {linecache.getline(file, line).strip()}".rstrip(),) if file and line else ()


def _at_call(origin: Origin, site: Site, hidden: dict[Site, Site], damage: Sequence[Damage]) -> dict[str, Any]:
    if site.op == "lift_fresh" or (site.function and "empty" in site.op):  # computed where torch cannot see
        site = site._replace(op=site.function or "tensor")
    source = quote(site.file, site.line)
    where = ""
    if site.module is not None:
        where = f", in module {site.path}" if site.path else ", in the model's own forward"
    fields = {"op": site.op, "file": site.file, "line": site.line, "module": site.module, "origin": _name(site) + where}
    if site.inner is not None:
        source += tuple(f"{text}   ({site.inner.op})" for text in quote(site.inner.file, site.inner.line))
    if origin.birth is None and origin.deliberate:
        because = "it wrote an Inf on purpose, as a mask does, and that reached a place where no mask belongs"
        return fields | {"source": source, "because": because}
    if origin.birth is None:
        because = "part of its new tensor was read but never written, or was filled by code that torch does not see"
        return fields | {"source": source, "because": because, "fix": "torch.zeros, or fill every element"}
    forward = next((by for at, by in hidden.items() if at[1:6] == site[1:6]), None)
    hidden_at = forward and f"{forward.op} ({place(forward.file, forward.line)})"
    if any(d.kind != "gradient" for d in damage):
        hidden_at = None
    mask_at = None
    if (mask := origin.birth.mask) is not None:
        mask_at = place(mask.site.file, mask.site.line) if mask.site else mask.leaf or "outside the step"
    because, fix = explain(Facts(site, origin.birth, source[0] if source else "", hidden_at, mask_at))
    return fields | {"source": source, "because": because, "fix": fix}


def _outside(origin: Origin) -> dict[str, Any]:
    values = floating_values(origin.values)
    held = "a non-finite value"
    if values is not None:
        bad = exact.non_finite(values)
        if not origin.deliberate and not values.is_complex():
            bad &= ~torch.isneginf(computable(values))
        if exact.anywhere(bad):
            held = number(values[first_indices(bad)[0]].item()) + positions(bad)
    if origin.phase == "input":
        name = f"the input {origin.leaf}"
        return {"leaf": origin.leaf, "origin": name, "because": f"it held {held}", "fix": "clean or drop these samples"}
    use = origin.first_use
    return {
        "leaf": origin.leaf,
        "origin": f"{origin.leaf or 'a tensor from outside the step'}, which was bad before the step began",
        "source": tuple(f"first read at {text}" for text in quote(use.file, use.line)) if use else (),
        "because": f"it held {held}",
        "fix": "look at what wrote it earlier; to catch a carried value at its birth, return it from the step",
    }


def _name(site: Site) -> str:
    if site.phase == "backward" and not site.recomputed:
        return f"backward of {site.op}"
    return f"{site.op} in the update" if site.phase == "optimizer" else site.op


def _way(hop: Hop, damage: Sequence[Damage]) -> str:
    first, *rest = hop.trail()
    steps = ["NaN" if first.nan else "Inf"]
    turned = None if first.nan else next((h.site for h in rest if h.nan), None)
    if turned is not None:
        name = _name(turned)
        steps.append(f"NaN in {'the ' * name.startswith('backward')}{name} ({place(turned.file, turned.line)})")
    return " -> ".join([*steps, reached(damage)])
