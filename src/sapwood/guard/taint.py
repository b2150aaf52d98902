"""Which origin each non-finite element of a run comes from.

Marks belong to storages, so views and in-place writes need no care. They are consulted only at elements that are
non-finite, so a mark that outlives its value does no harm. Most storages have one origin, and then no map of elements.
"""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._finite import exact
from sapwood._observe.sites import Site

_labels = itertools.count(1)


@dataclass
class Birth:
    """The call that made non-finite values, with copies of its inputs, and what it made."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    named: dict[str, Any]
    output: Tensor
    born: Tensor
    """Which elements of `output` were born here."""
    position: int
    """Which of the call's floating outputs that is."""
    mask: "Origin | None" = None
    forward_input: Tensor | None = None
    lost_eps: float | None = None


@dataclass(eq=False)
class Origin:
    """Where non-finite values began: at a call, or outside the step ("input", "state", "remote": another rank).

    `order` is the index of the call. A `deliberate` origin wrote an Inf on purpose, as a mask.
    """

    phase: str
    order: int = -1
    site: Site | None = None
    deliberate: bool = False
    birth: Birth | None = None
    leaf: str | None = None
    values: Any = None
    """For an origin outside the step, the value of `leaf`."""
    first_use: Site | None = None
    label: int = field(default_factory=lambda: next(_labels))


class Hop(NamedTuple):
    """The latest call that passed on an origin's values, linked to the calls before it."""

    origin: Origin
    call: int
    site: Site | None
    nan: bool
    before: "Hop | None" = None

    def trail(self) -> list["Hop"]:
        """All hops, from the origin to this one."""
        hops = [self]
        while hops[-1].before is not None:
            hops.append(hops[-1].before)
        return hops[::-1]


def precedence(hop: Hop) -> tuple[bool, bool, int]:
    """The order in which origins take the blame: computed before deliberate, this rank's first, then the earliest."""
    return hop.origin.deliberate, hop.origin.phase == "remote", hop.origin.order


class Taint(NamedTuple):
    """The origins of a tensor's non-finite elements. With several, `labels` gives each element's."""

    hops: dict[int, Hop]
    labels: Tensor | None = None

    @classmethod
    def of(cls, hop: Hop) -> "Taint":
        return cls({hop.origin.label: hop})

    @classmethod
    def among(cls, hops: dict[int, Hop], labels: Tensor, where: Tensor) -> "Taint":
        """The taint of the elements `where`, with only those of `hops` that occur there."""
        present = {label: hop for label, hop in hops.items() if exact.anywhere((labels == label) & where)}
        return cls(present, labels) if len(present) > 1 else cls.of(min((present or hops).values(), key=precedence))


class _Mark(NamedTuple):
    hops: dict[int, Hop]
    labels: Tensor | None
    itemsize: int


class Marks:
    """The taint of each storage, for as long as the storage lives."""

    def __init__(self) -> None:
        self._marks: weakref.WeakKeyDictionary[Any, _Mark] = weakref.WeakKeyDictionary()

    def read(self, tensor: Tensor, values: Tensor) -> Taint | None:
        """The taint of `tensor`, while it held `values`; None if no call of the run left one."""
        mark = self._marks.get(tensor.untyped_storage())
        if mark is None:
            return None
        if mark.labels is None or not _fits(mark, tensor):
            return Taint.of(min(mark.hops.values(), key=precedence))
        return Taint.among(mark.hops, _view(mark.labels, tensor).clone(), exact.non_finite(values))

    def hops(self, tensor: Tensor) -> list[Hop]:
        """The origins that `tensor` may hold, without a look at its values."""
        mark = self._marks.get(tensor.untyped_storage())
        return [] if mark is None else list(mark.hops.values())

    def write(self, tensor: Tensor, taint: Taint) -> None:
        storage = tensor.untyped_storage()
        old = None if _covers(tensor) else self._marks.get(storage)
        hops = taint.hops if old is None else old.hops | taint.hops
        labels = None
        if len(hops) > 1 and (tensor.is_contiguous() or 0 not in tensor.stride()):
            if old is not None and old.labels is not None and _fits(old, tensor):
                labels = old.labels
            else:
                elsewhere = next(iter((old or taint).hops))
                labels = torch.full((_capacity(tensor),), elsewhere, dtype=torch.int32, device=tensor.device)
            _view(labels, tensor)[...] = next(iter(taint.hops)) if taint.labels is None else taint.labels
        self._marks[storage] = _Mark(hops, labels, tensor.element_size())

    def clear(self, tensor: Tensor) -> None:
        """Note that `tensor` has been filled with finite values."""
        if _covers(tensor):
            self._marks.pop(tensor.untyped_storage(), None)


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _covers(tensor: Tensor) -> bool:
    return tensor.numel() >= _capacity(tensor)


def _fits(mark: _Mark, tensor: Tensor) -> bool:
    """Whether the map is in the units of `tensor`. It is not when complex values are viewed as real."""
    return mark.labels is not None and mark.itemsize == tensor.element_size() and len(mark.labels) == _capacity(tensor)


def _view(labels: Tensor, tensor: Tensor) -> Tensor:
    return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
