"""Follows origins through collectives, which cannot be run again.

Whatever is non-finite after one is this rank's if it sent any. If not, it has a "remote" origin, and the rank on which
it was born names it.
"""

import weakref
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import floating_values
from sapwood.guard.blame.taint import Link, Origin, Taint, Taints, precedence


class Collectives:
    """Marks what each collective of a run receives."""

    def __init__(self, marks: Taints) -> None:
        self._marks = marks
        self._sent: Link | None = None
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages into which collectives receive

    def sending(self, call: Call, links_of: Callable[[Tensor, Site], list[Link]]) -> None:
        """Note this rank's own fault in the call's last argument with tensors, before the call works on them."""
        self._sent = None
        with_tensors = [argument for argument in call.args if list(tensors_in(argument))]
        if not with_tensors or call.schema.name in ("wait_tensor", "recv_"):
            return
        links = [link for tensor in tensors_in(with_tensors[-1]) for link in links_of(tensor, call.site)]
        if "broadcast" not in call.schema.name:  # which hands a mask on as it is
            links = [link for link in links if not link.origin.deliberate]
        self._sent = min(links, key=precedence, default=None)

    def received(self, call: Call, result: Any) -> None:
        """Mark the tensors into which the call receives. Their values may not have arrived yet."""
        if call.schema.name == "wait_tensor":
            return
        sent = self._sent or Link(Origin("remote", call.index), call=call.index, site=call.site, nan=True)
        is_in_place = call.schema.namespace == "c10d"
        for tensor in tensors_in(call.args[:1] if is_in_place else result):
            if (values := floating_values(tensor)) is not None:
                self._marks.write(values, Taint.of(sent.through(call, sent.nan)))
                self._awaited.add(values.untyped_storage())

    def delivers(self, call: Call, named: Container[Any]) -> bool:
        """Whether this copy is a backend handing over a collective's result, from a storage that is not `named`."""
        target, source = call.args[:2]
        if not isinstance(source, Tensor):
            return False
        target, source = floating_values(target), floating_values(source)
        if target is None or source is None or target.untyped_storage() not in self._awaited:
            return False
        return not self._marks.links(source) and source.untyped_storage() not in named
