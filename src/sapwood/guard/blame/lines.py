"""Which source line made each tensor of a run, and which line came before that."""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import floating_values


class _Made(NamedTuple):
    order: int
    site: Site


class Lines:
    def __init__(self) -> None:
        self._made: weakref.WeakKeyDictionary[Any, tuple[_Made, _Made | None, bool]] = weakref.WeakKeyDictionary()

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        entry = _Made(call.index, call.site), self._before(call) if call.site.phase == "forward" else None
        for values in outputs:
            self._made[values.untyped_storage()] = (*entry, not call.schema.written or self.has_made(values))

    def has_made(self, values: Tensor) -> bool:
        """Whether the run has allocated this tensor's memory."""
        return self._made.get(values.untyped_storage(), (None, None, False))[2]

    def before(self, call: Call) -> Site | None:
        """The latest line, other than its own, that the call's inputs came through."""
        made = self._before(call)
        return made and made.site

    def _before(self, call: Call) -> _Made | None:
        found = []
        for tensor in tensors_in(call.args):
            if (values := floating_values(tensor)) is not None and (entry := self._made.get(values.untyped_storage())):
                last, earlier, _ = entry
                found.append(earlier if last.site[2:4] == call.site[2:4] else last)
        return max(filter(None, found), default=None, key=lambda made: made.order)
