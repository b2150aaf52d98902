"""Follows non-finite values through a watched run, from where each was born to wherever it goes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.exact import NonFiniteKinds, is_non_finite_number
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import computable, dense_values, floating_values, unwrapped
from sapwood.guard.blame.attribution import BORN, Attribution, outputs_of
from sapwood.guard.blame.clues import Past
from sapwood.guard.blame.collectives import Collectives
from sapwood.guard.blame.taint import Link, Marks, Origin, OriginCall, Rows, Taint, precedence
from sapwood.guard.replay.lockstep import COLLECTIVES
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.gate import Stop

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}

_LARGE_BYTES = 4 << 20
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "foreach_add", "foreach_mul"}
_HIDING = {"where", "masked_fill", "masked_select", "index", "index_put", "nan_to_num", "nansum"}
_MIXING = re.compile(r"mm$|mv$|convolution$|_norm$|rnn_layer$")
"""Operators that no mask goes into, so that a -Inf in their input is bad data."""


class Blame(Observer):
    """Labels each non-finite element of a run with its origin.

    It `follows` elements by running calls again, which takes memory. The inputs of an origin are kept if they are
    small, if it is the call `until` which the run goes, or if it `keeps_all`.
    """

    def __init__(self, *, follows: bool = True, until: int | None = None, keeps_all: bool = False) -> None:
        self.hidden: dict[Site, Site] = {}
        """For each site whose non-finite values were masked out, where that was done."""
        self.last_origin: Origin | None = None
        self.in_python: list[Link] = []
        """The origins of non-finite numbers and arrays, the latest last."""
        self.follows, self._until, self._keeps_all = follows, until, keeps_all
        self._marks = Marks()
        self._unlisted: Iterable[tuple[str, Tensor]] = ()
        self._state: dict[Any, list[tuple[str, Tensor]]] = defaultdict(list)
        self._overwritten: dict[int, Tensor] = {}
        self._losses: list[tuple[int, list[Link]]] = []  # where each backward pass began, and its loss's origins
        self._past = Past()
        self._collectives = Collectives(self._marks)

    def know(self, inputs: Iterable[tuple[str, Any]], state: Iterable[tuple[str, Tensor]]) -> None:
        """`inputs` are the leaves of the run's arguments, and `state` all other tensors with a name.

        Those are listed only when the run begins, since a replay first puts older ones back.
        """
        self._unlisted = state
        for name, leaf in inputs:
            self._admit(name, leaf)

    def origin_of(self, damaged: DamagedTensors) -> Link | None:
        """The way to the damage from the origin that is to blame for it."""
        links: list[Link] = []
        for damage, tensor in damaged.items():
            values = None if tensor is None else floating_values(tensor.detach())
            if values is not None and (found := exact.find_in(values)):
                taint = self._taint(values, values, found, None)
                if taint.labels is not None and damage.kind != "gradient" and not found.could_be_mask:
                    taint = Taint.among(taint.links, taint.labels, exact.non_finite(values) & (values != -math.inf))
                links += taint.links.values()
            elif damage.kind == "result":
                links += self.in_python[-1:]
        first = min(links, key=precedence, default=None)
        if first is not None and first.origin.phase == "backward":
            # A stopped step returns no loss. If the one that it differentiated was bad, the trouble began there.
            losses = [loss for index, loss in self._losses if index < first.origin.order]
            return min([first, *(losses[-1] if losses else ())], key=precedence)
        return first

    def before(self, call: Call) -> None:
        for name, tensor in self._unlisted:
            if (values := floating_values(tensor)) is not None:
                self._state[values.untyped_storage()].append((name, values))
        self._unlisted = ()
        if call.schema.namespace in COLLECTIVES:
            self._collectives.sending(call, self.links_of)
        elif call.schema.written and not call.schema.is_view and self.follows:
            self._overwritten = {id(t): t.detach().clone() for t in call.written() if dense_values(t) is not None}

    def after(self, call: Call, result: Any) -> None:
        name = call.schema.name
        try:
            if call.schema.namespace in COLLECTIVES:
                self._collectives.received(call, result)
            elif name == "copy_" and self._collectives.delivers(call, self._state):
                pass
            elif name in _UNINITIALISED:  # whatever is read from it and was not written is garbage
                taint = Taint.of(Link.born(call, nan=True))
                for values in outputs_of(call, result):
                    self._marks.write(values, taint)
            elif call.seeds_backward():
                self._losses.append((call.index, self.links_of(call.args[0], call.site)))
            elif name == "_local_scalar_dense":
                self._escaped(call, result)
            elif not call.schema.is_view or name == "lift_fresh":
                self._follow(call, outputs_of(call, result))
        finally:
            self._overwritten = {}

    def _follow(self, call: Call, outputs: list[Tensor]) -> None:
        self._past.note(call, outputs)
        found = [exact.find_in(values) for values in outputs]
        taints: list[Taint | None] = [None] * len(outputs)
        if any(found):
            with torch.no_grad():
                taints = self._label(self._attribution(call, outputs), found)
        if call.site.op in _HIDING and call.site.phase == "forward":
            self._note_hidden(call, wholly=not any(found))
        for values, taint in zip(outputs, taints, strict=True):
            if taint is not None:
                self._marks.write(values, taint)
            elif call.schema.written:
                self._marks.clear(values)

    def _attribution(self, call: Call, outputs: list[Tensor]) -> Attribution:
        taints = {}
        named = call.named()
        padded = _torch.padded_with_inf(call.schema.name, named)
        read = [value for name, value in named.items() if name not in call.schema.out and value is not padded]
        for tensor in tensors_in(read if call.schema.name != "lift_fresh" else ()):
            earlier = self._earlier(tensor)
            if id(earlier) not in taints and (place := floating_values(tensor)) is not None:
                values = floating_values(earlier)
                if values is not None and (found := exact.find_in(values)):
                    taints[id(earlier)] = self._taint(place, values, found, call.site)
        return Attribution(call.with_tensors(self._earlier), taints, outputs, self.follows)

    def _earlier(self, tensor: Tensor) -> Tensor:
        """An input of the running call, as it was before the call."""
        return self._overwritten.get(id(tensor), tensor)

    def _label(self, attribution: Attribution, found: list[NonFiniteKinds]) -> list[Taint | None]:
        newborn: Link | None = None
        taints: list[Taint | None] = []
        for position, (values, kind) in enumerate(zip(attribution.outputs, found, strict=True)):
            if not kind:
                taints.append(None)
                continue
            links = {label: link.through(attribution.call, kind.nan) for label, link in attribution.links.items()}
            labels, born = attribution.causes(position, kind)
            if born is not None:
                newborn = newborn or self._birth(attribution, position, born)
                label = newborn.origin.label
                links[label] = newborn
                labels = label if isinstance(labels, int) else labels.masked_fill_(labels == BORN, label)
            if isinstance(labels, Tensor):
                taints.append(Taint.among(links, labels, exact.non_finite(values)))
            elif links[labels].origin.deliberate and born is None and self._leaks(attribution, values, kind):
                taints.append(Taint.of(self._birth(attribution, position, exact.non_finite(values), leaked=True)))
            else:
                taints.append(Taint.of(links[labels]))
        return taints

    def _leaks(self, attribution: Attribution, values: Tensor, found: NonFiniteKinds) -> bool:
        """Whether a mask is picked or summed into a number here, which makes this the origin of an Inf loss."""
        inputs = [t for t in tensors_in(attribution.call.args) if id(t) in attribution.taints]
        picked = "loss" in attribution.call.schema.name and found.posinf
        return picked or (values.numel() == 1 and all(t.numel() > 1 for t in inputs))

    def _birth(self, attribution: Attribution, position: int, born: Tensor, leaked: bool = False) -> Link:
        call, output = attribution.call, attribution.outputs[position]
        is_mixed = attribution.links and born.count_nonzero() < exact.non_finite(output).count_nonzero()
        made = exact.find_in(computable(output).where(born, 0)) if is_mixed else exact.find_in(output)
        numbers = [value for value in call.named().values() if is_non_finite_number(value)]
        if numbers or call.schema.name == "lift_fresh":  # the value came from Python
            nan = any(value != value for value in numbers) if numbers else made.nan
            carried = [link for link in self.in_python if link.nan == nan]
            if carried and (nan or made.posinf or not numbers) and not carried[-1].origin.deliberate:
                return carried[-1].through(call, made.nan)
            computed = call.site.op in _ARITHMETIC and not made.could_be_mask and -math.inf not in numbers
            computed |= not numbers and call.site.function is not None  # a custom Function that works in NumPy
            if not (made.nan or computed):
                return Link.born(call, nan=False, deliberate=True)

        mask = attribution.links[attribution.masks[0]] if attribution.masks else None
        if mask and mask.origin.phase == "input" and not leaked and _MIXING.search(call.schema.name):
            mask.origin.deliberate = False  # it is data, such as the log of a silent spectrum
            mask.origin.first_use = mask.origin.first_use or call.site
            return mask.through(call, made.nan)

        link = Link.born(call, made.nan, deliberate=leaked, rows=Rows.of(born), clues=self._past.clues(call))
        origin = self.last_origin = link.origin
        origin.mask = mask and (mask.origin.mask or mask.origin)  # which may have leaked before
        size = sum(values.nbytes for t in (*tensors_in(call.args), output) if (values := dense_values(t)) is not None)
        origin.is_large = size > _LARGE_BYTES and not self._keeps_all
        if call.index == self._until or not origin.is_large:
            origin.call = self._kept(call, output, born, position)
        if call.index == self._until:
            raise Stop(self)
        return link

    def _kept(self, call: Call, output: Tensor, born: Tensor, position: int) -> OriginCall:
        is_last = call.index == self._until  # a run that ends here will not write to what it has made

        def keep(tensor: Tensor) -> Tensor:
            if (values := dense_values(tensor)) is None:
                return torch.zeros_like(tensor)
            is_copy = any(tensor is earlier for earlier in self._overwritten.values())
            return tensor.detach() if is_copy or (is_last and self._past.has_made(values)) else tensor.detach().clone()

        copy, made = call.with_tensors(keep), keep(output)
        kept = OriginCall(
            call.index, call.operator, call.schema, copy.args, copy.kwargs, call.site, made, born, position
        )
        if (node := _torch.running_node()) is not None and (saved := _torch.saved_input(node)) is not None:
            kept.forward_input = keep(unwrapped(saved))
        return kept

    def _taint(self, place: Tensor, values: Tensor, found: NonFiniteKinds, user: Site | None) -> Taint:
        """The taint of a non-finite tensor. One that no call has marked was there before the step."""
        if (taint := self._marks.read(place, values)) is not None:
            for link in taint.links.values():
                link.origin.first_use = link.origin.first_use or user
            return taint
        named = self._state.get(place.untyped_storage(), [])
        name, whole = next(((n, t) for n, t in named if exact.find_in(t)), named[0] if named else (None, values))
        taint = _outside(Origin("state", leaf=name, values=whole, first_use=user), values, found)
        self._marks.write(place, taint)
        return taint

    def links_of(self, tensor: Tensor, user: Site) -> list[Link]:
        """The origins of what is non-finite in `tensor` now."""
        values = floating_values(tensor)
        if values is None or not (found := exact.find_in(values)):
            return []
        return list(self._taint(values, values, found, user).links.values())

    def _admit(self, name: str, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            if (values := floating_values(leaf.detach())) is None:
                return
            self._past.admit(values)
            if found := exact.find_in(values):
                origin = Origin("input", leaf=name, values=leaf.detach().clone())
                self._marks.write(values, _outside(origin, values, found))
        elif is_non_finite_number(leaf):
            values = torch.tensor(leaf)
            if not (found := exact.find_in(values)).could_be_mask:
                self.in_python.insert(0, Link(Origin("input", leaf=name, values=values), -1, None, found.nan))

    def _escaped(self, call: Call, number: Any) -> None:
        """Note a non-finite `.item()`, which may come back as an argument or end in the result."""
        for link in self.links_of(call.args[0], call.site) if is_non_finite_number(number) else ():
            others = [other for other in self.in_python if other.origin is not link.origin]
            self.in_python = [*others, link._replace(nan=number != number)]

    def _note_hidden(self, call: Call, *, wholly: bool) -> None:
        for tensor in tensors_in(call.args):
            if (values := floating_values(tensor)) is not None:
                for link in self._marks.links(values):
                    if link.origin.site is not None and not link.origin.deliberate:
                        link.origin.meets_a_mask = True
                        if wholly:
                            self.hidden.setdefault(link.origin.site, call.site)


def _outside(origin: Origin, values: Tensor, found: NonFiniteKinds) -> Taint:
    """The taint of a tensor from outside the step: NaN and +Inf are `origin`'s, and -Inf is a mask."""
    mask = Origin(origin.phase, deliberate=True, leaf=origin.leaf, values=origin.values)
    if values.is_complex():
        return Taint.of(Link(origin, -1, None, found.nan))
    links = {origin.label: Link(origin, -1, None, found.nan), mask.label: Link(mask, -1, None, False)}
    masked = computable(values).isneginf()
    if not exact.anywhere(masked):
        return Taint.of(links[origin.label])
    return Taint.among(links, torch.where(masked, mask.label, origin.label).int(), exact.non_finite(values))
