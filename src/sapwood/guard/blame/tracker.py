"""Follows non-finite values through a watched run, from where each was born to wherever it goes."""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.exact import NonFiniteKinds, is_non_finite_number
from sapwood._observe.calls import Call, FunctionCall, FunctionObserver, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import computable, dense_values, floating_values, is_packed, note_packed, unwrapped
from sapwood.guard.blame.attribution import BORN, Attribution, outputs_of
from sapwood.guard.blame.clues import Past
from sapwood.guard.blame.collectives import Collectives
from sapwood.guard.blame.sources import Sources
from sapwood.guard.blame.taint import Link, Origin, OriginCall, Rows, Taint, Taints, precedence
from sapwood.guard.blame.unwritten import UNINITIALISED
from sapwood.guard.replay.lockstep import COLLECTIVES
from sapwood.guard.replay.updates import Stop
from sapwood.guard.step.damage import Damage, DamagedTensors

_LARGE_BYTES = 4 << 20
"""An origin's tensors are copied at its birth up to this size. `tests/guard/replay/test_memory.py` holds a replay to
little more than the step's own memory."""

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "foreach_add", "foreach_mul"}
"""Operators that compute with a Python Inf. Any other, such as `masked_fill`, writes it on purpose."""

_HIDING = {"where", "masked_fill", "masked_select", "index", "index_put", "nan_to_num", "nansum"}
"""Operators that drop elements in the forward pass, and not from the backward pass (`where_unselected_nan`)."""

_MIXING = re.compile(r"mm$|mv$|convolution$|_norm$|rnn_layer$")
"""Operators that no mask goes into, so that a -Inf in their input is bad data."""


class Blame(FunctionObserver):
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
        self.follows = follows
        self._until = until
        self._keeps_all = keeps_all
        self._marks = Taints()
        self._past = Past()
        self._sources = Sources(self._marks, self._past)
        self._collectives = Collectives(self._marks)
        self._unlisted: Iterable[tuple[str, Tensor]] = ()
        self._overwritten: dict[int, Tensor] = {}  # copies of what the running call writes, by the tensor's id
        self._first_derivatives: list[Link] = []  # the origins in backward passes that may be differentiated again
        self._losses: list[tuple[int, list[Link]]] = []  # where each backward pass began, and its loss's origins

    def know(self, inputs: Iterable[tuple[str, Any]], state: Iterable[tuple[str, Tensor]]) -> None:
        """Take in the leaves of the run's arguments, and as `state` all other tensors with a name.

        Those are listed only when the run begins, since a replay first puts older ones back.
        """
        self._unlisted = state
        for name, leaf in inputs:
            self._admit(name, leaf)

    def origin_of(self, damaged: DamagedTensors) -> Link | None:
        """The way to the damage from the origin that is to blame for it."""
        links = [link for damage, tensor in damaged.items() for link in self._links_to(damage, tensor)]
        first = min(links, key=precedence, default=None)
        if first is None or first.origin.phase != "backward":
            return first
        # A stopped step returns no loss. If the one that it differentiated was bad, the trouble began there.
        for index, in_loss in reversed(self._losses):
            if index < first.origin.order:
                return min([first, *in_loss], key=precedence)
        return first

    def links_of(self, tensor: Tensor, user: Site) -> list[Link]:
        """The origins of what is non-finite in `tensor` now, as a call at `user` reads it."""
        return self._sources.links_of(tensor, user)

    def before(self, call: Call) -> None:
        self._list_state()
        self._sources.unseen.advance(call.index)
        if call.schema.namespace in COLLECTIVES:
            self._collectives.sending(call, self.links_of)
        elif call.schema.written and not call.schema.is_view and self.follows:
            written = [tensor for tensor in call.written() if dense_values(tensor) is not None]
            self._overwritten = {id(tensor): tensor.detach().clone() for tensor in written}

    def after(self, call: Call, result: Any) -> None:
        name = call.schema.name
        try:
            if call.schema.namespace in COLLECTIVES:
                self._collectives.received(call, result)
            elif name == "copy_" and self._collectives.delivers(call, self._sources.named):
                pass  # the target has been marked by the collective
            elif name in UNINITIALISED:
                for values in outputs_of(call, result):
                    self._sources.add_uninitialised(call, values)
            elif call.seeds_backward():
                self._losses.append((call.index, self.links_of(call.args[0], call.site)))
            elif name == "_local_scalar_dense":
                self._note_escape(call, result)
            elif _copies_packed_weights(call, result):
                note_packed(result)
            elif call.gives_new_values(result):
                self._follow(call, outputs_of(call, result))
        finally:
            self._overwritten = {}

    def entered(self, call: FunctionCall) -> None:
        self._list_state()
        self._sources.enter_function(call)

    def left(self, call: FunctionCall, result: Any) -> None:
        self._sources.leave_function(call, result)

    def _list_state(self) -> None:
        self._sources.add_state(self._unlisted)
        self._unlisted = ()

    def _admit(self, name: str, leaf: Any) -> None:
        """Take in one leaf of the run's arguments."""
        if isinstance(leaf, Tensor):
            if (values := floating_values(leaf)) is not None:
                self._past.admit(values)
                self._sources.add_argument(name, leaf, values.detach())
        elif is_non_finite_number(leaf):
            values = torch.tensor(leaf)
            found = exact.find_in(values)
            if not found.could_be_mask:
                origin = Origin("input", leaf=name, values=values)
                self.in_python.insert(0, Link(origin, call=-1, site=None, nan=found.nan))

    def _links_to(self, damage: Damage, tensor: Tensor | None) -> list[Link]:
        """The origins of one damaged value."""
        values = None if tensor is None else floating_values(tensor.detach())
        if values is None or not (found := exact.find_in(values)):
            return self.in_python[-1:] if damage.kind == "result" else []
        taint = self._sources.taint(values, values, found, None)
        if taint.labels is not None and damage.kind != "gradient" and not found.could_be_mask:
            # Among logits, the masked ones are no part of the damage.
            taint = Taint.among(taint.links, taint.labels, exact.non_finite(values) & (values != -math.inf))
        return list(taint.links.values())

    def _follow(self, call: Call, outputs: list[Tensor]) -> None:
        """Mark the outputs of a call that has computed something."""
        found = [exact.find_in(values) for values in outputs]
        taints: list[Taint | None] = [None] * len(outputs)
        with torch.no_grad():
            # The inputs are read first, while the past still says who wrote them last.
            attribution = self._attribution(call, outputs) if any(found) else None
            self._past.note(call, outputs)
            if attribution is not None:
                taints = self._label(attribution, found)
        if call.site.op in _HIDING and call.site.phase == "forward":
            self._note_hidden(call, wholly=not any(found))
        for values, taint in zip(outputs, taints, strict=True):
            if taint is not None:
                self._sources.mark(values, taint)
            elif call.schema.written:
                self._marks.clear(values)

    def _attribution(self, call: Call, outputs: list[Tensor]) -> Attribution:
        """Set up the experiment on a call, with the taints of the inputs that it has read."""
        taints = {}
        for tensor in _read_by(call):
            earlier = self._earlier(tensor)
            place, values = floating_values(tensor), floating_values(earlier)
            if id(earlier) in taints or place is None or values is None:
                continue
            if found := exact.find_in(values):
                taints[id(earlier)] = self._sources.taint(place, values, found, call.site)
        return Attribution(call.with_tensors(self._earlier), taints, outputs, follows=self.follows)

    def _earlier(self, tensor: Tensor) -> Tensor:
        """An input of the running call, as it was before the call."""
        return self._overwritten.get(id(tensor), tensor)

    def _label(self, attribution: Attribution, found: list[NonFiniteKinds]) -> list[Taint | None]:
        """The taint of each output of a call. What is born in several of them has one origin."""
        newborn: Link | None = None
        taints: list[Taint | None] = []
        for position, (values, kinds) in enumerate(zip(attribution.outputs, found, strict=True)):
            if not kinds:
                taints.append(None)
                continue
            links = {label: link.through(attribution.call, kinds.nan) for label, link in attribution.links.items()}
            labels, born = attribution.causes(position, kinds)
            if born is not None:
                newborn = newborn or self._birth(attribution, position, born)
                links[newborn.origin.label] = newborn
                if isinstance(labels, Tensor):
                    labels.masked_fill_(labels == BORN, newborn.origin.label)
                else:
                    labels = newborn.origin.label

            if isinstance(labels, Tensor):
                taints.append(Taint.among(links, labels, exact.non_finite(values)))
            elif links[labels].origin.deliberate and born is None and _leaks_mask(attribution, values, kinds):
                taints.append(Taint.of(self._birth(attribution, position, exact.non_finite(values), leaked=True)))
            else:
                taints.append(Taint.of(links[labels]))
        return taints

    def _birth(self, attribution: Attribution, position: int, born: Tensor, leaked: bool = False) -> Link:
        """The link for the elements `born`, which no tensor among the inputs explains. Mostly it is a new origin's."""
        call, output = attribution.call, attribution.outputs[position]
        if attribution.links and born.count_nonzero() < exact.non_finite(output).count_nonzero():
            made = exact.find_in(computable(output).where(born, 0))
        else:
            made = exact.find_in(output)
        if (link := self._from_python(call, made)) is not None:
            return link

        mask = attribution.links[attribution.masks[0]] if attribution.masks else None
        if mask and mask.origin.phase == "input" and not leaked and _MIXING.search(call.schema.name):
            mask.origin.deliberate = False  # it is data, as in `the_log_of_a_silent_spectrum`
            mask.origin.first_use = mask.origin.first_use or call.site
            return mask.through(call, made.nan)

        rows = Rows.of(born)
        if call.site.second and (first := self._first_derivative(call.site, rows)) is not None:
            return first.through(call, made.nan)
        link = Link.born(call, made.nan, deliberate=leaked, rows=rows, clues=self._past.clues(call))
        if call.site.cause_phase == "backward" and not call.site.second:
            self._first_derivatives.append(link)
        origin = self.last_origin = link.origin
        if mask is not None:
            origin.mask = mask.origin.mask or mask.origin  # which may have leaked before
        origin.is_large = not self._keeps_all and _bytes_of([*tensors_in(call.args), output]) > _LARGE_BYTES
        if call.index == self._until or not origin.is_large:
            origin.call = self._kept(call, output, born, position)
        if call.index == self._until:
            raise Stop(self)
        return link

    def _first_derivative(self, site: Site, rows: Rows | None) -> Link | None:
        """Find the first derivative of the call at `site`, if it was bad in these rows already. It has the blame."""
        for link in self._first_derivatives:
            origin = link.origin
            if origin.site == site._replace(second=False) and origin.rows == rows:
                return link
        return None

    def _from_python(self, call: Call, made: NonFiniteKinds) -> Link | None:
        """The link for a non-finite number or array that a call was given. None if the call itself is the origin."""
        numbers = [value for value in call.named().values() if is_non_finite_number(value)]
        if numbers:
            is_nan = any(value != value for value in numbers)
            may_be_carried = is_nan or made.posinf
            is_computed = call.site.op in _ARITHMETIC and not made.could_be_mask and -math.inf not in numbers
        elif call.schema.name == "lift_fresh":
            if (passed := self._sources.unseen.passed_on(made)) is not None:
                return passed
            is_nan = made.nan
            may_be_carried = True
            is_computed = call.site.function is not None  # `custom_function_in_numpy`
        else:
            return None

        carried = [link for link in self.in_python if link.nan == is_nan]
        if carried and may_be_carried and not carried[-1].origin.deliberate:
            return carried[-1].through(call, made.nan)
        if made.nan or is_computed:
            return None
        return Link.born(call, nan=False, deliberate=True)

    def _kept(self, call: Call, output: Tensor, born: Tensor, position: int) -> OriginCall:
        """An origin's call, on tensors that the rest of the run cannot change."""
        is_last = call.index == self._until  # a run that ends here will not write to what it has made

        def keep(tensor: Tensor) -> Tensor:
            if (values := dense_values(tensor)) is None:
                return torch.zeros_like(tensor)
            is_copy = any(tensor is earlier for earlier in self._overwritten.values())
            if is_copy or (is_last and self._past.has_made(values)):
                return tensor.detach()
            return tensor.detach().clone()

        copy = call.with_tensors(keep)
        kept = OriginCall(
            index=call.index,
            operator=call.operator,
            schema=call.schema,
            args=copy.args,
            kwargs=copy.kwargs,
            site=call.site,
            output=keep(output),
            born=born,
            position=position,
        )
        node = _torch.running_node()
        if node is not None and (saved := _torch.saved_input(node)) is not None:
            kept.forward_input = keep(unwrapped(saved))
        return kept

    def _note_escape(self, call: Call, number: Any) -> None:
        """Note a non-finite `.item()`, which may come back as an argument or end in the result."""
        if not is_non_finite_number(number):
            return
        for link in self.links_of(call.args[0], call.site):
            others = [other for other in self.in_python if other.origin is not link.origin]
            self.in_python = [*others, link._replace(nan=number != number)]

    def _note_hidden(self, call: Call, *, wholly: bool) -> None:
        """Note that a call such as `where` has dropped some of its inputs' non-finite elements, or all."""
        for tensor in tensors_in(call.args):
            if (values := floating_values(tensor)) is None:
                continue
            for link in self._marks.links(values):
                origin = link.origin
                if origin.site is None or origin.deliberate or origin.unseen is not None:
                    continue
                origin.meets_a_mask = True
                if wholly:
                    self.hidden.setdefault(origin.site, call.site)


def _read_by(call: Call) -> list[Tensor]:
    """The inputs whose values can reach a call's outputs."""
    if call.schema.name == "lift_fresh":  # its input is its output, fresh from Python
        return []
    named = call.named()
    padded = _torch.padded_with_inf(call.schema.name, named)
    read = [value for name, value in named.items() if name not in call.schema.out and value is not padded]
    return list(tensors_in(read))


def _leaks_mask(attribution: Attribution, values: Tensor, found: NonFiniteKinds) -> bool:
    """Whether a mask is picked or summed into a number here, which makes this the origin of an Inf loss."""
    if "loss" in attribution.call.schema.name and found.posinf:  # `the_target_is_a_masked_class`
        return True
    masked = [tensor for tensor in tensors_in(attribution.call.args) if id(tensor) in attribution.taints]
    return values.numel() == 1 and all(tensor.numel() > 1 for tensor in masked)


def _copies_packed_weights(call: Call, result: Any) -> bool:
    """Whether a call only copies packed bits, as one does that brings an offloaded layer to its device."""
    if call.schema.name not in ("clone", "_to_copy") or result.dtype != call.args[0].dtype:
        return False
    source = dense_values(call.args[0])
    return source is not None and is_packed(source) and dense_values(result) is not None


def _bytes_of(tensors: list[Tensor]) -> int:
    return sum(values.nbytes for values in map(dense_values, tensors) if values is not None)
