"""Remembers which tensors hold the rows of a loader's batch, and which samples of its dataset those are.

When a loader gives a batch, each of its tensors is noted as a field of that batch. The recorder hands the field on
through the calls that keep the rows in order. So in

    for x, names in loader:      # the sampler drew [12, 37, 5]
        model(x.cuda() / 255)

the model's argument is still field 0 of that batch, and a NaN in its row 1 is named as dataset index 37, with
`names[1]`. A field lasts as long as its tensor, and keeps none of the batch's tensors alive.
"""

import functools
import os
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
"""The names by which a `collate_fn` changes the order (`test_no_index_is_named_when_the_collate_function_sorts`)."""
_LATEST_FIELDS = 8
"""So many are searched for the tensor behind an alias (`test_a_batch_in_a_variable_keeps_its_indices`)."""
_LARGEST_IDS = 64 << 10
"""A larger array in a batch is data, and no column of ids (`test_a_loaders_other_data_is_freed`)."""


class Loaded(NamedTuple):
    """A loader's batch: what its sampler drew, if that is known, and its ids and text, with None for other leaves."""

    loader: int
    drawn: Any
    leaves: list[Any]
    spec: Spec

    def indices(self) -> list[int]:
        """Give the dataset's index of each row, or none if these are not known."""
        values = self.drawn
        if isinstance(values, Tensor | np.ndarray):
            values = values.tolist()
        if not isinstance(values, list | tuple | range):
            return []
        if not all(isinstance(value, int | np.integer) for value in values):
            return []
        return [int(value) for value in values]


class BatchField(NamedTuple):
    """The batch that a tensor's rows come from, and its position among the leaves."""

    batch: Loaded
    position: int


class Fields:
    """The field of each tensor that has one, for as long as the tensor lives."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], BatchField]] = {}

    def add_batch(self, iterator: Any, batch: Any) -> None:
        """Take in the `batch` that a loader's `iterator` has just given."""
        try:
            leaves, spec = flatten(batch, sort=False)
        except (ValueError, TypeError):
            if _can_be_flattened(batch):  # so the exception was a signal handler's, and is the script's to see
                raise
            return
        drawn = None
        if not _may_reorder(_torch.collate_of(iterator)):
            drawn = _torch.yielded_indices(iterator)
        labels = [leaf if _is_label(leaf) else None for leaf in leaves]
        loaded = Loaded(id(iterator), drawn, labels, spec)
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                self.set(leaf, BatchField(loaded, position))

    def set(self, tensor: Tensor, field: BatchField) -> None:
        # A callback in Python could be where a signal's handler raises, and the interpreter would swallow that.
        forget = functools.partial(self._known.pop, id(tensor))
        self._known[id(tensor)] = weakref.ref(tensor, forget), field

    def get(self, tensor: Any) -> BatchField | None:
        found = self._known.get(id(tensor))
        return None if found is None else found[1]

    def of_alias(self, tensor: Tensor) -> BatchField | None:
        """Give the field of a recent tensor on the same memory. `Variable(x)` makes one, and no mode sees that."""
        if not (self._known and _is_plain(tensor)):
            return None
        for ref, field in list(islice(reversed(self._known.values()), _LATEST_FIELDS)):
            other = ref()
            if _is_plain(other) and other.device == tensor.device and other.is_set_to(tensor):
                return field
        return None

    def clear(self) -> None:
        self._known.clear()


def _can_be_flattened(batch: Any) -> bool:
    try:
        flatten(batch, sort=False)
    except (ValueError, TypeError):  # a container that holds itself, say
        return False
    return True


def _is_label(leaf: Any) -> bool:
    """Whether a leaf of a batch may be an id or a text."""
    if isinstance(leaf, np.ndarray):
        return leaf.ndim <= 1 and leaf.nbytes <= _LARGEST_IDS
    return isinstance(leaf, str | int | float | np.generic | os.PathLike)


def _may_reorder(collate: Callable[..., Any]) -> bool:
    """Whether `collate` may give the rows in another order than the indices', as when it sorts by length."""
    if isinstance(collate, functools.partial):
        collate = collate.func
    code = getattr(collate, "__code__", None) or getattr(type(collate).__call__, "__code__", None)
    return code is not None and bool(_REORDERS.search(" ".join(code.co_names)))


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)
