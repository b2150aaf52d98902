"""Which tensors hold the rows of a loader's batch, and which samples of its dataset those are."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from sapwood import _torch
from sapwood.tree.walk import Spec, flatten

_REORDERS = re.compile(r"sort|shuffle|reverse|randperm|permutation|flip")
_LATEST_FIELDS = 8


class Loaded(NamedTuple):
    """A loader's batch: what its sampler drew, if that is known, and its leaves, with None for each tensor."""

    loader: int
    drawn: Any
    leaves: list[Any]
    spec: Spec

    def indices(self) -> list[int]:
        """The dataset's index of each row, or none."""
        values = self.drawn.tolist() if isinstance(self.drawn, Tensor | np.ndarray) else self.drawn
        is_flat = isinstance(values, list | tuple | range) and all(isinstance(v, int | np.integer) for v in values)
        return [int(value) for value in values] if is_flat else []


class Field(NamedTuple):
    """The batch that a tensor's rows come from, and its position among the leaves."""

    batch: Loaded
    position: int


class Fields:
    """The field of each tensor that has one, for as long as the tensor lives."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], Field]] = {}

    def add_batch(self, iterator: Any, batch: Any) -> None:
        """Take in the `batch` that a loader's `iterator` has just given."""
        drawn = _torch.yielded_indices(iterator)
        with contextlib.suppress(ValueError, TypeError):  # a container that cannot be taken apart
            leaves, spec = flatten(batch, sort=False)
            others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            loaded = Loaded(id(iterator), None if _may_reorder(_torch.collate_of(iterator)) else drawn, others, spec)
            for position, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    self.set(leaf, Field(loaded, position))

    def set(self, tensor: Tensor, field: Field) -> None:
        key, known = id(tensor), self._known
        known[key] = weakref.ref(tensor, lambda _: known.pop(key, None)), field

    def get(self, tensor: Any) -> Field | None:
        found = self._known.get(id(tensor))
        return found and found[1]

    def of_alias(self, tensor: Tensor) -> Field | None:
        """`Variable(x)` makes another tensor of the same memory, and no mode sees that."""
        if self._known and _is_plain(tensor):
            for ref, field in list(islice(reversed(self._known.values()), _LATEST_FIELDS)):
                if _is_plain(other := ref()) and other.device == tensor.device and other.is_set_to(tensor):
                    return field
        return None


def _may_reorder(collate: Callable[..., Any]) -> bool:
    """Sequences are often collated by length. The rows are then not in the order of the indices."""
    function = collate.func if isinstance(collate, functools.partial) else collate
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and bool(_REORDERS.search(" ".join(code.co_names)))


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)
