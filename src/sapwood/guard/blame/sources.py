"""Says where the non-finite values in a tensor are from, also where no operator of the run has put them there.

Most have a mark, which `tracker.py` left when an operator wrote them. The others came with the step's arguments, lay
in the state before the step, are garbage from `torch.empty`, or were written by code that no mode sees.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._finite import exact
from sapwood._finite.exact import NonFiniteKinds
from sapwood._observe.calls import Call, FunctionCall
from sapwood._observe.sites import Site
from sapwood._tensors import computable, floating_values
from sapwood.guard.blame.clues import Past
from sapwood.guard.blame.taint import Link, Origin, Taint, Taints, covers
from sapwood.guard.blame.unseen import OpenFunction, UnseenCode
from sapwood.guard.blame.unwritten import Stamp


class Sources:
    """Gives the taint of any non-finite tensor of one run."""

    def __init__(self, marks: Taints, past: Past) -> None:
        self.named: dict[Any, list[tuple[str, Tensor]]] = defaultdict(list)
        """By storage: the tensors from before the step that have a name."""
        self.unseen = UnseenCode()
        self._marks = marks
        self._past = past
        self._stamps: dict[Origin, Stamp] = {}
        self._was_finite: weakref.WeakSet[Any] = weakref.WeakSet()  # storages that were read whole
        self._saved: weakref.WeakKeyDictionary[Any, list[Link]] = weakref.WeakKeyDictionary()  # by a Function's ctx
        self._has_read_parameters = False

    def add_state(self, state: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in state:
            if (values := floating_values(tensor)) is not None:
                self.named[values.untyped_storage()].append((name, values))

    def add_argument(self, name: str, argument: Tensor, values: Tensor) -> None:
        """Take in one of the step's own tensors, whose floating values are `values`."""
        if found := exact.find_in(values):
            origin = Origin("input", leaf=name, values=argument.detach().clone())
            self.mark(values, _from_outside(origin, values, found))
        elif covers(values):
            self._was_finite.add(values.untyped_storage())

    def add_uninitialised(self, call: Call, values: Tensor) -> None:
        """Take in the result of `torch.empty`. Whatever is read from it and was not written is garbage."""
        link = Link.born(call, nan=True, is_garbage=True)
        if (stamp := Stamp.put_on(values, serial=len(self._stamps))) is not None:
            self._stamps[link.origin] = stamp
        self._marks.write(values, Taint.of(link))

    def mark(self, values: Tensor, taint: Taint) -> None:
        """Note where the non-finite elements that `values` now holds are from."""
        self._marks.write(values, taint)
        self.unseen.note(values, taint.links.values())

    def taint(self, place: Tensor, values: Tensor, found: NonFiniteKinds, reader: Site | None) -> Taint:
        """The taint of the tensor `place`, while it held the non-finite `values`. A call at `reader` is reading it."""
        taint = self._marks.read(place, values)
        if taint is None:
            taint = self._of_unmarked(place, values, found, reader)
            self.mark(place, taint)
            return taint
        for link in list(taint.links.values()):
            if link.origin.is_garbage and link.before is None:
                taint = self._without_false_garbage(taint, link.origin, place, values, reader)
        for link in taint.links.values():
            link.origin.first_use = link.origin.first_use or reader
        return taint

    def links_of(self, tensor: Tensor, reader: Site) -> list[Link]:
        """The origins of what is non-finite in `tensor` now."""
        values = floating_values(tensor)
        if values is None or not (found := exact.find_in(values)):
            return []
        return list(self.taint(values, values, found, reader).links.values())

    def enter_function(self, call: FunctionCall) -> None:
        """Read what a custom Function is given, before its kernels can overwrite that."""
        self.unseen.advance(call.next_index)
        function = OpenFunction(call.site, given=[], saved=self._saved.get(call.ctx, []))
        for tensor in call.inputs():
            if (values := floating_values(tensor)) is None:
                continue
            found = exact.find_in(values)
            if not found.nan:
                function.without_nan.add(id(tensor))
            if found:
                function.given += self.taint(values, values, found, call.site).links.values()
            elif covers(values) and not self._may_be_on_its_way(values):
                self._marks.clear(values)
                self._was_finite.add(values.untyped_storage())
        self.unseen.functions.append(function)

    def leave_function(self, call: FunctionCall, result: Any) -> None:
        """Mark all that a custom Function has written: its results, what it keeps, and its arguments."""
        self.unseen.advance(call.next_index)
        function = self.unseen.functions[-1]
        links: list[Link] = []
        try:
            for tensor in (*call.outputs(result), *call.inputs()):
                values = floating_values(tensor)
                if values is None or not (found := exact.find_in(values)):
                    continue
                # Liger's cross entropy writes its gradient over the logits, which may bear the mark of a mask.
                is_nan_new = found.nan and id(tensor) in function.without_nan
                if is_nan_new and not any(link.nan for link in self._marks.links(values)):
                    self.mark(values, Taint.of(self.unseen.in_function(values, computable(values).isnan(), found)))
                links += self.taint(values, values, found, None).links.values()
        finally:
            self.unseen.functions.pop()
        if self.unseen.functions:
            self.unseen.functions[-1].given += links
        if not call.is_backward:
            self._saved[call.ctx] = [*function.given, *links]

    def _may_be_on_its_way(self, values: Tensor) -> bool:
        """Whether a collective receives into `values`. One that is asynchronous may not have written them yet."""
        return any(link.origin.phase == "remote" for link in self._marks.links(values))

    def _of_unmarked(self, place: Tensor, values: Tensor, found: NonFiniteKinds, reader: Site | None) -> Taint:
        """The taint of a tensor in which no operator has put non-finite values."""
        storage = place.untyped_storage()
        was_finite = storage in self._was_finite or self._past.has_made(place)
        is_functions_result = reader is None and bool(self.unseen.functions) and storage not in self.named
        if was_finite or is_functions_result:
            return Taint.of(self._written_unseen(place, values, exact.non_finite(values), reader))

        name, whole = None, values
        if named := self.named.get(storage):  # several share one, as the weights of an LSTM do
            name, whole = next((pair for pair in named if exact.find_in(pair[1])), named[0])
        return _from_outside(Origin("state", leaf=name, values=whole, first_use=reader), values, found)

    def _without_false_garbage(
        self, taint: Taint, allocation: Origin, place: Tensor, values: Tensor, reader: Site | None
    ) -> Taint:
        """`taint`, with the true cause for those elements of a tensor from `torch.empty` that a kernel has written."""
        bad = exact.non_finite(values)
        written = bad
        if taint.labels is not None:
            written = written & (taint.labels == allocation.label)
        if allocation in self._stamps:
            written = written & ~self._stamps[allocation].found_in(values)
        if not exact.anywhere(written):
            return taint

        link = self._written_unseen(place, values, written, reader, allocation)
        labels = taint.labels
        if labels is None:
            labels = torch.full_like(bad, allocation.label, dtype=torch.int32)
        labels = labels.masked_fill(written, link.origin.label)
        taint = Taint.among(taint.links | {link.origin.label: link}, labels, bad)
        self._marks.write(place, taint)
        self.unseen.note(place, [link])
        return taint

    def _written_unseen(
        self, place: Tensor, values: Tensor, bad: Tensor, reader: Site | None, allocation: Origin | None = None
    ) -> Link:
        """The cause of the elements `bad`, which no operator wrote."""
        found = exact.find_in(values)
        if self.unseen.functions:
            return self.unseen.in_function(values, bad, found)

        self._read_parameters(place)
        since, site = -1, reader or Site("forward", "")
        if allocation is not None and allocation.site is not None:
            since, site = allocation.order, allocation.site
        elif (line := self._past.last_write(place)) is not None:
            since, site = line
        return self.unseen.outside_functions(values, bad, found, since=since, site=site, reader=reader)

    def _read_parameters(self, written: Tensor) -> None:
        """Look once for bad weights, of which a kernel may be the only reader."""
        if self._has_read_parameters:
            return
        self._has_read_parameters = True
        for storage, named in self.named.items():
            for _, values in named:
                is_weight = isinstance(values, nn.Parameter) and storage is not written.untyped_storage()
                if is_weight and (found := exact.find_in(values)):
                    self.taint(values, values, found, None)


def _from_outside(origin: Origin, values: Tensor, found: NonFiniteKinds) -> Taint:
    """The taint of a tensor from outside the step: NaN and +Inf are `origin`'s, and -Inf is a mask."""
    fault = Link(origin, call=-1, site=None, nan=found.nan)
    if values.is_complex():
        return Taint.of(fault)
    masked = computable(values).isneginf()
    if not exact.anywhere(masked):
        return Taint.of(fault)
    mask = Origin(origin.phase, deliberate=True, leaf=origin.leaf, values=origin.values)
    links = {origin.label: fault, mask.label: Link(mask, call=-1, site=None, nan=False)}
    labels = torch.where(masked, mask.label, origin.label).int()
    return Taint.among(links, labels, exact.non_finite(values))
