"""Accounts for non-finite values that no operator wrote. A Triton or C++ kernel writes through pointers, unseen.

Such code cannot be run again on harmless inputs, as an operator is, so it is judged by what it was given:

    h = x / x.sum()         # NaN is born here
    y = FusedNorm.apply(h)  # given a NaN, it gives NaN: it has passed that on
    z = FusedNorm.apply(x)  # given finite values, it gives NaN: it is the origin

A custom Function shows what it is given. A kernel that is launched outside any does not, and so may have read any
fault that was in memory. Either link `is_guess`, and `trace.py` puts a guess to the test in one more replay.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood._observe.sites import Site
from sapwood.guard.blame.taint import Link, Origin, OriginCall, Rows, Unseen, precedence

_KERNEL = "kernel"
"""What a finding calls unseen code outside any Function."""

_MOST_FAULTS = 32
"""How many of the latest origins are remembered for such code. A run may have one for each call."""


@dataclass
class OpenFunction:
    """A custom Function's forward or backward that is running."""

    site: Site
    given: list[Link]
    """The origins of what is non-finite in its arguments, and in the results of the operators that it has run."""
    saved: list[Link]
    """In a backward: those of what its forward took, gave or kept."""
    without_nan: set[int] = field(default_factory=set)
    """The ids of the arguments that came with no NaN."""


@dataclass
class _Fault:
    """An origin's latest link, the storages that it has reached, and the latest call at which one of them lived."""

    link: Link
    last_alive: int
    storages: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)


class UnseenCode:
    """Keeps track of what unseen code can have read, and names the cause of what it wrote."""

    def __init__(self) -> None:
        self.functions: list[OpenFunction] = []
        """Those that are running, the innermost last."""
        self._faults: dict[Origin, _Fault] = {}
        self._index = 0

    def advance(self, index: int) -> None:
        """Note that the run has got to the call `index`."""
        self._index = index
        for fault in self._faults.values():
            if fault.storages:
                fault.last_alive = index

    def note(self, values: Tensor, links: Iterable[Link]) -> None:
        """Note that `values` now hold non-finite values from `links`."""
        for link in links:
            if self.functions:
                self.functions[-1].given.append(link)
            if link.origin.deliberate:
                continue
            fault = self._faults.pop(link.origin, None) or _Fault(link, self._index)
            fault.link = link
            fault.last_alive = self._index
            fault.storages.add(values.untyped_storage())
            self._faults[link.origin] = fault
            if len(self._faults) > _MOST_FAULTS:
                del self._faults[next(iter(self._faults))]

    def passed_on(self, found: exact.NonFiniteKinds) -> Link | None:
        """The link by which the running Function has passed on what it was given, if that explains `found`."""
        if not self.functions:
            return None
        function = self.functions[-1]
        # The arguments come first: flash-attn saves a logsumexp that is Inf by design.
        for links in (function.given, function.saved):
            faults = [link for link in links if not link.origin.deliberate]
            if faults:
                return _through(min(faults, key=_suspicion), function.site, found)
        if function.given and found.could_be_mask:
            return _through(function.given[0], function.site, found)
        return None

    def in_function(self, values: Tensor, bad: Tensor, found: exact.NonFiniteKinds) -> Link:
        """The cause of the elements `bad`, which the running Function has written."""
        if (link := self.passed_on(found)) is not None:
            return link
        function = self.functions[-1]
        link = self._birth(function.site, values, bad, found, Unseen(is_function=True))
        masks = [*function.given, *function.saved]
        if masks:
            link.origin.mask = masks[0].origin
        return link

    def outside_functions(
        self, values: Tensor, bad: Tensor, found: exact.NonFiniteKinds, since: int, site: Site, reader: Site | None
    ) -> Link:
        """The cause of the elements `bad`, which were written after the call `since` at `site`."""
        site = site._replace(op=_KERNEL, function=None)
        alive = [fault.link for fault in self._faults.values() if fault.last_alive >= since]
        if alive:
            latest_first = reversed(alive)  # a kernel's input has usually just been computed
            return _through(min(latest_first, key=lambda link: link.origin.meets_a_mask), site, found)
        return self._birth(site, values, bad, found, Unseen(is_function=False, reader=reader))

    def _birth(self, site: Site, values: Tensor, bad: Tensor, found: exact.NonFiniteKinds, unseen: Unseen) -> Link:
        """The first link of a new origin. Its call has no arguments, since the code may have overwritten them."""
        bad = bad.contiguous()
        first = int(bad.view(-1).byte().argmax())
        value = values.detach().reshape(-1)[first].clone()
        call = OriginCall(
            index=self._index,
            operator=site.op,
            schema=_torch.Schema("unseen", site.op),
            args=(),
            kwargs={},
            site=site,
            output=value.expand(bad.shape),
            born=bad,
            position=0,
        )
        origin = Origin(site.cause_phase, self._index, site, call=call, rows=Rows.of(bad), unseen=unseen)
        return Link(origin, call=-1, site=site, nan=found.nan)


def _through(link: Link, site: Site, found: exact.NonFiniteKinds) -> Link:
    return Link(link.origin, call=-1, site=site, nan=found.nan, before=link, is_guess=True)


def _suspicion(link: Link) -> tuple[bool, tuple[bool, bool, int]]:
    """Sort key. Garbage comes last, since a Function may be handed a new tensor to fill."""
    return link.origin.is_garbage, precedence(link)
