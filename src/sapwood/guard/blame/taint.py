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
from sapwood._observe.calls import Call
from sapwood._observe.sites import Site
from sapwood.guard.blame.clues import Clues

_labels = itertools.count(1)


@dataclass
class OriginCall(Call):
    """The call that made non-finite values, on copies of its inputs, and what it made."""

    output: Tensor
    born: Tensor
    """Which elements of `output` were born here."""
    position: int
    """Which of the call's floating outputs that is."""
    forward_input: Tensor | None = None
    """In a backward pass: the first input of the forward call, if autograd has kept it."""


class Rows(NamedTuple):
    """The entries along the first dimension of a tensor, of `size` in all, that hold bad values."""

    bad: list[int]
    size: int

    @classmethod
    def of(cls, mask: Tensor) -> "Rows | None":
        """The rows in which `mask` is true somewhere. None if it has no rows."""
        if not mask.dim() or not mask.numel():
            return None
        is_bad = mask.reshape(len(mask), -1).view(torch.uint8).amax(1)
        return cls(is_bad.nonzero().flatten().tolist(), len(mask))

    def samples(self, count: int) -> list[int]:
        """Those of `count` samples that the entries point to, if there is one entry, or several, for each."""
        rows_each, left_over = divmod(self.size, count)
        if left_over:
            return []
        return sorted({row // rows_each for row in self.bad})


class Unseen(NamedTuple):
    """What is known of code that wrote a bad value and ran no operator for it."""

    is_function: bool
    """Whether it is a custom Function, whose inputs were seen."""
    reader: Site | None = None
    """If not: the first operator to read the value."""


@dataclass(eq=False)
class Origin:
    """Where non-finite values began: at a call, or outside the step ("input", "state", "remote": another rank).

    `order` is the index of the call. A `deliberate` origin wrote an Inf on purpose, as a mask.
    """

    phase: str
    order: int = -1
    site: Site | None = None
    deliberate: bool = False
    call: OriginCall | None = None
    clues: Clues = field(default_factory=Clues)
    is_large: bool = False
    """Whether it has a call that was not kept."""
    rows: Rows | None = None
    mask: "Origin | None" = None
    """The mask among that call's inputs."""
    meets_a_mask: bool = False
    """Whether some of its elements may have been masked out on the way."""
    leaf: str | None = None
    values: Any = None
    """For an origin outside the step, the value of `leaf`."""
    first_use: Site | None = None
    is_garbage: bool = False
    """Whether it is a call of `torch.empty`."""
    unseen: Unseen | None = None
    """Set if it is a kernel. Its `order` is then the index of the next call, and its `call` has only a name."""
    label: int = field(default_factory=lambda: next(_labels))


class Link(NamedTuple):
    """The latest call that passed on an origin's values, linked to the calls before it."""

    origin: Origin
    call: int
    """Its index, or -1 where there is no operator."""
    site: Site | None
    nan: bool
    before: "Link | None" = None
    is_guess: bool = False
    """Whether this is unseen code, which is only taken to have passed the values on."""

    @classmethod
    def born(cls, call: Call, nan: bool, **facts: Any) -> "Link":
        """The first link of a new origin at `call`."""
        origin = Origin(call.site.cause_phase, call.index, call.site, **facts)
        return cls(origin, call=call.index, site=call.site, nan=nan)

    def through(self, call: Call, nan: bool) -> "Link":
        """The next link, for a `call` that passes the values on."""
        return Link(self.origin, call=call.index, site=call.site, nan=nan, before=self)

    def trail(self) -> list["Link"]:
        """All links, from the origin to this one."""
        links = [self]
        while links[-1].before is not None:
            links.append(links[-1].before)
        return links[::-1]


def precedence(link: Link) -> tuple[bool, bool, int]:
    """The order in which origins take the blame: computed before deliberate, this rank's first, then the earliest."""
    return link.origin.deliberate, link.origin.phase == "remote", link.origin.order


class Taint(NamedTuple):
    """The origins of a tensor's non-finite elements. With several, `labels` gives each element's."""

    links: dict[int, Link]
    labels: Tensor | None = None

    @classmethod
    def of(cls, link: Link) -> "Taint":
        return cls({link.origin.label: link})

    @classmethod
    def among(cls, links: dict[int, Link], labels: Tensor, where: Tensor) -> "Taint":
        """The taint of the elements `where`, with only those of `links` that occur there."""
        present = {label: link for label, link in links.items() if exact.anywhere((labels == label) & where)}
        if len(present) > 1:
            return cls(present, labels)
        return cls.of(min((present or links).values(), key=precedence))


class Taints:
    """The taint of each storage, for as long as the storage lives. Its labels span the whole storage."""

    def __init__(self) -> None:
        self._marks: weakref.WeakKeyDictionary[Any, Taint] = weakref.WeakKeyDictionary()

    def read(self, tensor: Tensor, values: Tensor) -> Taint | None:
        """The taint of `tensor`, while it held `values`; None if no call of the run left one."""
        mark = self._marks.get(tensor.untyped_storage())
        if mark is None:
            return None
        if mark.labels is None or not _fits(mark.labels, tensor):
            return Taint.of(min(mark.links.values(), key=precedence))
        return Taint.among(mark.links, _view(mark.labels, tensor), exact.non_finite(values))

    def links(self, tensor: Tensor) -> list[Link]:
        """The origins that `tensor` may hold, without a look at its values."""
        mark = self._marks.get(tensor.untyped_storage())
        return [] if mark is None else list(mark.links.values())

    def write(self, tensor: Tensor, taint: Taint) -> None:
        """Give the elements of `tensor` this taint. The rest of its storage keeps its own."""
        storage = tensor.untyped_storage()
        old = None if covers(tensor) else self._marks.get(storage)
        links = taint.links if old is None else old.links | taint.links
        is_expanded = not tensor.is_contiguous() and 0 in tensor.stride()
        if len(links) == 1 or is_expanded:
            self._marks[storage] = Taint(links)
            return

        if old is not None and old.labels is not None and _fits(old.labels, tensor):
            labels = old.labels
        else:
            elsewhere = next(iter((old or taint).links))
            labels = torch.full((_capacity(tensor),), elsewhere, dtype=torch.int32, device=tensor.device)
        _view(labels, tensor)[...] = next(iter(taint.links)) if taint.labels is None else taint.labels
        self._marks[storage] = Taint(links, labels)

    def clear(self, tensor: Tensor) -> None:
        """Note that `tensor` has been filled with finite values."""
        if covers(tensor):
            self._marks.pop(tensor.untyped_storage(), None)


def _capacity(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def covers(tensor: Tensor) -> bool:
    """Whether `tensor` is as large as its whole storage."""
    return tensor.numel() >= _capacity(tensor)


def _fits(labels: Tensor, tensor: Tensor) -> bool:
    """Whether the map is in the units of `tensor`. It is not when complex values are viewed as real."""
    return len(labels) == _capacity(tensor)


def _view(labels: Tensor, tensor: Tensor) -> Tensor:
    return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
