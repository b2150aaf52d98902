"""Remembers which tensors hold the rows of a loader's batch, and which samples of its dataset those are.

When a loader gives a batch, each of its tensors is noted as a field of that batch. The recorder hands the field on
through the calls that keep the rows in order. So in

    for x, names in loader:      # the sampler drew [12, 37, 5]
        model(x.cuda() / 255)

the model's argument is still field 0 of that batch, and a NaN in its row 1 is named as dataset index 37, with
`names[1]`. (Whether a `collate_fn` has kept the sampler's order is found out only after a fault, by `Draw`.)
A field lasts as long as its tensor, and keeps none of the batch's tensors alive.
"""

import functools
import os
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from sapwood import _torch
from sapwood._torch.datasets import dataset_of
from sapwood.guard.samples.draws import Draw
from sapwood.tree.walk import Spec, flatten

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
    dataset: Callable[[], Any] | None
    collate: Callable[[], Any] | None
    """Weak references, since a batch may outlive its loader."""
    stored: list[Any] | None
    """The samples of a dataset that is a list, to which there can be no weak reference."""

    def draw(self, fields: int) -> Draw | None:
        """Give what the loader drew, if that is known. So many `fields` of the batch are among a step's inputs."""
        indices = self.indices()
        if not indices:
            return None
        collate = self.collate() if self.collate else None
        return Draw(
            indices=indices,
            dataset=self.dataset() if self.dataset else None,
            collate=collate,
            is_stacked=collate is default_collate,
            stored=self.stored,
            fields=fields,
        )

    def indices(self) -> list[int]:
        """Give the dataset's indices that the sampler drew, or none if these are not known."""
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


class BatchFields:
    """The field of each tensor that has one, for as long as the tensor lives."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Tensor], BatchField]] = {}
        self.latest: Loaded | None = None
        """The latest batch with no tensor among its leaves. An object, such as a batch of graphs, may hold some."""

    def add_batch(self, iterator: Any, batch: Any) -> None:
        """Take in the `batch` that a loader's `iterator` has just given."""
        try:
            leaves, spec = flatten(batch, sort=False)
        except (ValueError, TypeError):
            if _can_be_flattened(batch):  # so the exception was a signal handler's, and is the script's to see
                raise
            return
        drawn = _torch.yielded_indices(iterator)
        dataset, collate = dataset_of(iterator), _torch.collate_of(iterator)
        stored = None
        if type(dataset) is list and type(drawn) is list and collate is not default_collate:
            stored = list(map(dataset.__getitem__, drawn))
        loaded = Loaded(
            loader=id(iterator),
            drawn=drawn,
            leaves=[leaf if _is_label(leaf) else None for leaf in leaves],
            spec=spec,
            dataset=weakref.ref(dataset) if type(dataset).__weakrefoffset__ else None,
            collate=weakref.ref(collate) if type(collate).__weakrefoffset__ else None,
            stored=stored,
        )
        self.latest = loaded
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                self.set(leaf, BatchField(loaded, position))
                self.latest = None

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
        self.latest = None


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


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.layout is torch.strided and not (value.is_nested or value.is_meta)
