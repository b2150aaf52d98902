"""Follows non-finite values through a watched run, from where each was born to wherever it goes."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.exact import NonFiniteKinds, is_non_finite_number
from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import computable, dense_values, floating_values
from sapwood.guard.attribution import BORN, Attribution, Causes, outputs_of, substituted
from sapwood.guard.damage import Wounds
from sapwood.guard.taint import Birth, Hop, Marks, Origin, Taint, precedence

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}

_COLLECTIVES = ("c10d", "_c10d_functional")
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "foreach_add", "foreach_mul"}
_HIDING = {"where", "masked_fill", "masked_select", "index", "index_put", "nan_to_num", "nansum"}
_TAKES_EPS = {"add", "clamp", "clamp_min", "foreach_add"}
_SMALLEST_HALF = 2.0**-25
"""Half of the smallest float16. Anything below rounds to 0."""
_EPS_REACH = 8
"""For how many calls a lost eps is held responsible for a division by zero."""


class Blame:
    """An observer of a watched run. `inputs` are its arguments' leaves and `state` all other tensors with a name."""

    def __init__(self, inputs: Iterable[tuple[str, Any]], state: Iterable[tuple[str, Tensor]]) -> None:
        self.hidden: dict[Site, Site] = {}
        """For each site whose non-finite values were masked out, where that was done."""
        self._marks = Marks()
        self._state: dict[Any, list[tuple[str, Tensor]]] = defaultdict(list)
        self._overwritten: dict[int, Tensor] = {}
        self._in_python: list[Hop] = []  # non-finite numbers and arrays, the latest last
        self._losses: list[tuple[int, list[Hop]]] = []  # where each backward pass began, and its loss's origins
        self._sent: Hop | None = None
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages into which collectives receive
        self._lost_eps = -math.inf, 0.0
        for name, tensor in state:
            if (values := floating_values(tensor)) is not None:
                self._state[values.untyped_storage()].append((name, values))
        for name, leaf in inputs:
            self._admit(name, leaf)

    def origin_of(self, wounds: Wounds) -> Hop | None:
        """The way to the damage from the origin that is to blame for it."""
        hops: list[Hop] = []
        for damage, tensor in wounds.items():
            values = None if tensor is None else floating_values(tensor.detach())
            if values is not None and (found := exact.find_in(values)):
                taint = self._taint(values, values, found, None)
                if taint.labels is not None and damage.kind != "gradient" and not found.could_be_mask:
                    taint = Taint.among(taint.hops, taint.labels, exact.non_finite(values) & (values != -math.inf))
                hops += taint.hops.values()
            elif damage.kind == "result":
                hops += self._in_python[-1:]
        first = min(hops, key=precedence, default=None)
        if first is not None and first.origin.phase == "backward":
            # A stopped step returns no loss. If the one that it differentiated was bad, the trouble began there.
            losses = [loss for index, loss in self._losses if index < first.origin.order]
            return min([first, *(losses[-1] if losses else ())], key=precedence)
        return first

    def before(self, call: Call) -> None:
        if call.schema.namespace in _COLLECTIVES:
            self._sent = self._outgoing(call)  # read now: the call works on them in the background
        elif call.schema.written and not call.schema.is_view:
            self._overwritten = {id(t): t.detach().clone() for t in call.written() if dense_values(t) is not None}

    def after(self, call: Call, result: Any) -> None:
        name = call.schema.name
        try:
            if call.schema.namespace in _COLLECTIVES:
                self._received(call, result)
            elif name == "copy_" and self._delivers(call):
                pass
            elif name in _UNINITIALISED:  # whatever is read from it and was not written is garbage
                origin = Origin(_phase(call.site), call.index, call.site)
                for values in outputs_of(call, result):
                    self._marks.write(values, Taint.of(Hop(origin, call.index, call.site, True)))
            elif name == "ones_like" and call.site.phase == "backward" and _torch.running_node() is None:
                self._losses.append((call.index, self._hops(call.args[0], call.site)))
            elif name == "_local_scalar_dense":
                self._escaped(call, result)
            elif not call.schema.is_view or name == "lift_fresh":
                self._follow(call, outputs_of(call, result))
        finally:
            self._overwritten = {}

    def _follow(self, call: Call, outputs: list[Tensor]) -> None:
        if outputs and outputs[0].dtype is torch.float16:
            self._note_lost_eps(call)
        found = [exact.find_in(values) for values in outputs]
        if any(found):
            with torch.no_grad():
                attribution = Attribution(call, self._overwritten, self._tainted_inputs(call), outputs)
                causes = [attribution.causes(i, kind) if kind else None for i, kind in enumerate(found)]
                taints = self._label(attribution, causes, found)
        else:
            taints = [None] * len(outputs)
            if call.site.op in _HIDING and call.site.phase == "forward":
                self._note_hidden(call)
        for values, taint in zip(outputs, taints, strict=True):
            if taint is not None:
                self._marks.write(values, taint)
            elif call.schema.written:
                self._marks.clear(values)

    def _tainted_inputs(self, call: Call) -> dict[int, Taint]:
        taints = {}
        read = [value for name, value in call.named().items() if name not in call.schema.out]
        for tensor in tensors_in(read if call.schema.name != "lift_fresh" else ()):
            if id(tensor) not in taints and (place := floating_values(tensor)) is not None:
                values = floating_values(self._overwritten.get(id(tensor), tensor))
                if values is not None and (found := exact.find_in(values)):
                    taints[id(tensor)] = self._taint(place, values, found, call.site)
        return taints

    def _label(
        self, attribution: Attribution, causes: list[Causes | None], found: list[NonFiniteKinds]
    ) -> list[Taint | None]:
        call = attribution.call
        newborn: Hop | None = None
        taints: list[Taint | None] = []
        for position, (values, cause, kind) in enumerate(zip(attribution.outputs, causes, found, strict=True)):
            if cause is None:
                taints.append(None)
                continue
            hops = {k: Hop(h.origin, call.index, call.site, kind.nan, h) for k, h in attribution.hops.items()}
            labels = cause.labels
            if cause.born is not None:
                newborn = newborn or self._birth(attribution, position, cause.born)
                label = newborn.origin.label
                hops[label] = newborn
                labels = label if isinstance(labels, int) else labels.masked_fill_(labels == BORN, label)
            if isinstance(labels, Tensor):
                taints.append(Taint.among(hops, labels, exact.non_finite(values)))
            elif hops[labels].origin.deliberate and cause.born is None and self._leaks(attribution, values, kind):
                taints.append(Taint.of(self._birth(attribution, position, exact.non_finite(values), leaked=True)))
            else:
                taints.append(Taint.of(hops[labels]))
        return taints

    def _leaks(self, attribution: Attribution, values: Tensor, found: NonFiniteKinds) -> bool:
        """Whether a mask is picked or summed into a number here, which makes this the origin of an Inf loss."""
        inputs = [t for t in tensors_in(attribution.call.args) if id(t) in attribution.taints]
        picked = "loss" in attribution.call.schema.name and found.posinf
        return picked or (values.numel() == 1 and all(t.numel() > 1 for t in inputs))

    def _birth(self, attribution: Attribution, position: int, born: Tensor, leaked: bool = False) -> Hop:
        call, output = attribution.call, attribution.outputs[position]
        made = exact.find_in(computable(output)[born])
        numbers = [value for value in call.named().values() if is_non_finite_number(value)]
        if numbers or call.schema.name == "lift_fresh":  # the value came from Python
            nan = any(value != value for value in numbers) if numbers else made.nan
            carried = [hop for hop in self._in_python if hop.nan == nan]
            if carried and (nan or made.posinf or not numbers) and not carried[-1].origin.deliberate:
                return Hop(carried[-1].origin, call.index, call.site, made.nan, carried[-1])
            computed = call.site.op in _ARITHMETIC and not made.could_be_mask and -math.inf not in numbers
            computed |= not numbers and call.site.function is not None  # a custom Function that works in NumPy
            if not (made.nan or computed):
                return Hop(Origin(_phase(call.site), call.index, call.site, True), call.index, call.site, False)

        copies: dict[int, Tensor] = dict(self._overwritten)

        def keep(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = (
                    tensor.detach().clone() if dense_values(tensor) is not None else torch.zeros_like(tensor)
                )
            return copies[id(tensor)]

        args, kwargs, named = substituted((call.args, call.kwargs, call.named()), keep)
        birth = Birth(call.operator, args, kwargs, named, output.detach().clone(), born, position)
        if attribution.masks:
            birth.mask = attribution.hops[attribution.masks[0]].origin
            birth.mask = birth.mask.birth.mask if birth.mask.birth else birth.mask  # a mask that has leaked before
        if (node := _torch.running_node()) is not None and (saved := _torch.saved_input(node)) is not None:
            birth.forward_input = _torch.local(saved.detach()).clone()
        if call.index - self._lost_eps[0] <= _EPS_REACH:
            birth.lost_eps = self._lost_eps[1]
        origin = Origin(_phase(call.site), call.index, call.site, leaked, birth)
        return Hop(origin, call.index, call.site, made.nan)

    def _taint(self, place: Tensor, values: Tensor, found: NonFiniteKinds, user: Site | None) -> Taint:
        """The taint of a non-finite tensor. One that no call has marked was there before the step."""
        if (taint := self._marks.read(place, values)) is not None:
            return taint
        named = self._state.get(place.untyped_storage(), [])
        name, whole = next(((n, t) for n, t in named if exact.find_in(t)), named[0] if named else (None, values))
        taint = _outside(Origin("state", leaf=name, values=whole, first_use=user), values, found)
        self._marks.write(place, taint)
        return taint

    def _hops(self, tensor: Tensor, user: Site) -> list[Hop]:
        """The origins of what is non-finite in `tensor` now."""
        values = floating_values(tensor)
        if values is None or not (found := exact.find_in(values)):
            return []
        return list(self._taint(values, values, found, user).hops.values())

    def _admit(self, name: str, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            values = floating_values(leaf.detach())
            if values is not None and (found := exact.find_in(values)):
                origin = Origin("input", leaf=name, values=leaf.detach().clone())
                self._marks.write(values, _outside(origin, values, found))
        elif is_non_finite_number(leaf):
            values = torch.tensor(leaf)
            if not (found := exact.find_in(values)).could_be_mask:
                self._in_python.insert(0, Hop(Origin("input", leaf=name, values=values), -1, None, found.nan))

    def _escaped(self, call: Call, number: Any) -> None:
        """Note a non-finite `.item()`, which may come back as an argument or end in the result."""
        for hop in self._hops(call.args[0], call.site) if is_non_finite_number(number) else ():
            others = [other for other in self._in_python if other.origin is not hop.origin]
            self._in_python = [*others, hop._replace(nan=number != number)]

    def _outgoing(self, call: Call) -> Hop | None:
        """This rank's own fault among what a collective sends, which is its last argument with tensors."""
        sent = [tensors for arg in call.args if (tensors := list(tensors_in(arg)))]
        if not sent or call.schema.name in ("wait_tensor", "recv_"):
            return None
        hops = [hop for tensor in sent[-1] for hop in self._hops(tensor, call.site)]
        own = [hop for hop in hops if not hop.origin.deliberate or "broadcast" in call.schema.name]
        return min(own, key=precedence, default=None)

    def _received(self, call: Call, result: Any) -> None:
        """Whatever is non-finite after a collective is this rank's if it sent any, and else another's."""
        if call.schema.name == "wait_tensor":
            return
        sent = self._sent or Hop(Origin("remote", call.index), call.index, call.site, True)
        for tensor in tensors_in(call.args[:1] if call.schema.namespace == "c10d" else result):
            if (values := floating_values(tensor)) is not None:
                self._marks.write(values, Taint.of(Hop(sent.origin, call.index, call.site, sent.nan, sent)))
                self._awaited.add(values.untyped_storage())

    def _delivers(self, call: Call) -> bool:
        """Whether this copy is a backend handing over a collective's result, from memory of its own."""
        target, source = (floating_values(t) if isinstance(t, Tensor) else None for t in call.args[:2])
        if target is None or source is None or target.untyped_storage() not in self._awaited:
            return False
        return not self._marks.hops(source) and source.untyped_storage() not in self._state

    def _note_hidden(self, call: Call) -> None:
        for tensor in tensors_in(call.args):
            if (values := floating_values(tensor)) is not None:
                for hop in self._marks.hops(values):
                    if hop.origin.site is not None and not hop.origin.deliberate:
                        self.hidden.setdefault(hop.origin.site, call.site)

    def _note_lost_eps(self, call: Call) -> None:
        for name, value in call.named().items():
            added = (call.site.op in _TAKES_EPS and name != "alpha") or name == "eps"
            if added and isinstance(value, float) and 0 < value < _SMALLEST_HALF:
                self._lost_eps = call.index, value


def _phase(site: Site) -> str:
    return "forward" if site.recomputed else site.phase


def _outside(origin: Origin, values: Tensor, found: NonFiniteKinds) -> Taint:
    """The taint of a tensor from outside the step: NaN and +Inf are `origin`'s, and -Inf is a mask."""
    mask = Origin(origin.phase, deliberate=True, leaf=origin.leaf, values=origin.values)
    if values.is_complex():
        return Taint.of(Hop(origin, -1, None, found.nan))
    hops = {origin.label: Hop(origin, -1, None, found.nan), mask.label: Hop(mask, -1, None, False)}
    masked = computable(values).isneginf()
    if not exact.anywhere(masked):
        return Taint.of(hops[origin.label])
    return Taint.among(hops, torch.where(masked, mask.label, origin.label).int(), exact.non_finite(values))
