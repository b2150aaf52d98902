"""Knows which value each tensor of a traced step holds.

Values belong to storages, so a view that only rearranges a tensor is no new value. A slice is one, or else q, k and v
would match nothing in a fused matrix.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from sapwood._observe.sites import Site
from sapwood._tensors import dense_values
from sapwood.diff.probe.digests import digest_of
from sapwood.diff.records import Origin, Value

_ORDER = itertools.count()


@dataclass(slots=True, eq=False)
class Node:
    """A value. It lives for as long as a tensor holds it, or a value that was made from it lives."""

    value: Value
    parents: tuple["Node", ...] = ()
    site: Site | None = None
    """None if it was not seen being made."""
    owner: int | None = None
    """The id of the parameter or buffer that it is."""
    views: tuple[Site, ...] = ()
    order: int = field(default_factory=_ORDER.__next__)

    def change(self, **fields: Any) -> None:
        self.value = replace(self.value, **fields)

    def take_digest(self, values: Tensor, scale: float = 1.0) -> None:
        digest = digest_of(values, sketched=True, scale=scale, masks=True)
        number = float(values.item()) * scale if digest.count == 1 else None
        self.change(digest=digest, number=number, dtype=str(values.dtype).removeprefix("torch."))


@dataclass(slots=True)
class _Contents:
    """What one storage holds."""

    latest: Node
    made_at: Site | None = None
    slices: dict[tuple[int, int], Node] = field(default_factory=dict)
    """By their first byte and their size."""


class Memory:
    def __init__(self) -> None:
        self._storages: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()

    def knows(self, values: Tensor) -> bool:
        return values.untyped_storage() in self._storages

    def read(self, tensor: Tensor) -> Node | None:
        """Give the value that a tensor holds, or None if it has no memory."""
        if (values := dense_values(tensor)) is None:
            return None
        contents = self._contents(values)
        if isinstance(tensor, nn.Parameter) and contents.latest.owner != id(tensor):
            self.declare(tensor, "weight")
        return contents.slices.get(_extent(values), contents.latest)

    def read_with_digest(self, tensor: Tensor) -> Node | None:
        """Read a value that a computed one is about to use. Data gets its digest only now, as most is never used."""
        node, values = self.read(tensor), dense_values(tensor)
        if node is None or values is None or node.value.origin == "computed":
            return node
        if node.value.digest is not None and node.value.digest.count == count_of(values):
            return node
        used = Node(Value([], node.value.origin, None, node.value.part), (node,), node.site, node.owner)
        used.take_digest(values)
        self.write_slice(values, used)
        return used

    def declare(self, tensor: Tensor, origin: Origin) -> None:
        """Make the graph begin at a parameter, a buffer or an old gradient, however that was made."""
        if (values := dense_values(tensor)) is not None:
            contents = self._contents(values)
            contents.latest = Node(Value([], origin, None), site=contents.latest.site, owner=id(tensor))
            contents.slices.clear()

    def write(self, values: Tensor, node: Node) -> None:
        if not self.knows(values):
            self._storages[values.untyped_storage()] = _Contents(node, node.site)
            return
        contents = self._contents(values)
        is_partial = values.nbytes < values.untyped_storage().nbytes()
        if is_partial and node.value.origin != "weight" and contents.latest not in node.parents:
            node.parents = (*node.parents, contents.latest)
        contents.latest = node
        contents.slices.clear()

    def write_slice(self, values: Tensor, node: Node) -> None:
        self._contents(values).slices[_extent(values)] = node

    def move(self, source: Tensor, values: Tensor) -> None:
        """Note that `values` is `source` on another device, or in another dtype."""
        contents = self._contents(source)
        self._storages[values.untyped_storage()] = _Contents(contents.latest, contents.made_at)

    def writers(self, tensor: Tensor) -> list[Site]:
        """Give the sites that last wrote a tensor and that made it, as far as they were seen."""
        if (values := dense_values(tensor)) is None:
            return []
        contents = self._contents(values)
        return [site for site in (contents.latest.site, contents.made_at) if site is not None]

    def _contents(self, values: Tensor) -> _Contents:
        storage = values.untyped_storage()
        if storage not in self._storages:  # it is older than the trace, or NumPy's
            self._storages[storage] = _Contents(Node(Value([], "data", None)))
        return self._storages[storage]


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """List the roots and all that they were made from, oldest first."""
    found = set(roots)
    pending = list(found)
    while pending:
        for parent in pending.pop().parents:
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return sorted(found, key=lambda node: node.order)


def count_of(values: Tensor) -> int:
    """Count the real numbers in a tensor, as its digest does."""
    return values.numel() * (2 if values.is_complex() else 1)


def _extent(values: Tensor) -> tuple[int, int]:
    return int(values.storage_offset()) * values.element_size(), values.nbytes
