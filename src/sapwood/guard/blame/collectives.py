"""Origins that cross ranks. Whatever is non-finite after a collective is this rank's if it sent any."""

import weakref
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import floating_values
from sapwood.guard.blame.taint import Link, Marks, Origin, Taint, precedence


class Collectives:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._sent: Link | None = None
        self._awaited: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages into which collectives receive

    def sending(self, call: Call, links_of: Callable[[Tensor, Site], list[Link]]) -> None:
        """Note this rank's own fault in the call's last argument with tensors, before the call works on them."""
        sent = [tensors for arg in call.args if (tensors := list(tensors_in(arg)))]
        self._sent = None
        if sent and call.schema.name not in ("wait_tensor", "recv_"):
            links = [link for tensor in sent[-1] for link in links_of(tensor, call.site)]
            own = [link for link in links if not link.origin.deliberate or "broadcast" in call.schema.name]
            self._sent = min(own, key=precedence, default=None)

    def received(self, call: Call, result: Any) -> None:
        if call.schema.name == "wait_tensor":
            return
        sent = self._sent or Link(Origin("remote", call.index), call.index, call.site, True)
        for tensor in tensors_in(call.args[:1] if call.schema.namespace == "c10d" else result):
            if (values := floating_values(tensor)) is not None:
                self._marks.write(values, Taint.of(sent.through(call, sent.nan)))
                self._awaited.add(values.untyped_storage())

    def delivers(self, call: Call, named: Container[Any]) -> bool:
        """Whether this copy is a backend handing over a collective's result, from a storage that is not `named`."""
        target, source = (floating_values(t) if isinstance(t, Tensor) else None for t in call.args[:2])
        if target is None or source is None or target.untyped_storage() not in self._awaited:
            return False
        return not self._marks.links(source) and source.untyped_storage() not in named
