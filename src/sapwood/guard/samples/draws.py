"""What a loader drew for one batch, and which of those samples a row of the batch is.

Torch's own `default_collate` puts sample `i` into row `i`. Any other `collate_fn` may sort, drop, pair or pack them, so
it is tried: the samples are fetched again, and each is collated alone. After

    collate([a, b, c]) = [c, a, b]      collate([a]) = [a]

row 1 is known to be `a`, since it holds what `a` alone gives. What no such experiment shows stays unknown.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from sapwood import _random, _signals, tree
from sapwood._loop.listeners import paused
from sapwood._state.attributes import attributes_kept
from sapwood.guard.step.discovery import attributes, tensors_near

_DEEPEST = 4
"""How many objects deep a dataset's state is kept. A Subset's dataset's transform's generator takes four."""
_MOST_OBJECTS = 256
"""A dataset that refers to more objects holds its samples as objects, and those are not looked into."""


@dataclass(eq=False)
class Draw:
    """The `indices` that a sampler drew from `dataset`. Its `dataset` and `collate` are None once they are gone."""

    indices: list[int]
    dataset: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    is_stacked: bool = False
    """Whether torch's own `default_collate` has made the batch."""
    stored: list[Any] | None = None
    """The samples, if the dataset is a plain list."""
    fields: int = 0
    """How many of the step's inputs were seen to come from this batch. With none, only equal values can show it."""
    may_fetch: bool = False
    """Whether the dataset's own code may run again. It may not in a run that goes on as if nothing had happened."""
    _alone: dict[int, list[Tensor]] = field(default_factory=dict)

    @functools.cached_property
    def samples(self) -> list[Any] | None:
        """The samples, fetched once more, or None if they cannot be had."""
        if self.stored is not None:
            return self.stored
        if self.dataset is None or not (self.may_fetch or _only_stores(self.dataset)):
            return None
        with _leaving_no_trace(self.dataset):
            if fetch_all := getattr(self.dataset, "__getitems__", None):
                return list(fetch_all(self.indices))
            return [self.dataset[index] for index in self.indices]
        return None

    def collated(self, positions: Sequence[int]) -> list[Tensor]:
        """Give the tensors of a batch of the samples at these positions, or none if it cannot be made."""
        if self.collate is None or self.samples is None:
            return []
        with _leaving_no_trace(self.collate):
            return _tensors_of(self.collate([_apart(self.samples[position]) for position in positions]))
        return []

    @functools.cached_property
    def whole(self) -> list[Tensor]:
        """The tensors of the batch, made once more."""
        return self.collated(range(len(self.indices)))

    def places_among(self, inputs: Sequence[Any]) -> dict[int, int] | None:
        """Give for each of the step's `inputs` that is a tensor of the batch its position in `whole`.

        None if the batch has not come out as it did live, as under a random augmentation.
        """
        places = {}
        for number, value in enumerate(inputs):
            for place, tensor in enumerate(self.whole):
                if isinstance(value, Tensor) and _is_same(value, tensor):
                    places[number] = place
                    break
        return places if len(places) >= max(1, self.fields) else None

    def index_of(self, row: int, size: int, inputs: Sequence[Any]) -> int | None:
        """Give the dataset's index of a `row` of the `size` that the step's `inputs` have, if that is confirmed."""
        count = len(self.indices)
        if count == 1:
            return self.indices[0]
        if size != count:
            return None
        if self.is_stacked or self._keeps_order(row):
            return self.indices[row]
        if self.places_among(inputs) is None:
            return None
        owners = {self.indices[each] for each in range(count) if self._holds(self.whole, row, each)}
        return owners.pop() if len(owners) == 1 else None

    def row_of(self, position: int) -> int | None:
        """Give the row that holds the sample at `position`, if the batch has one row for each sample."""
        if self._keeps_order(position):
            return position
        rows = [row for row in range(len(self.indices)) if self._holds(self.whole, row, position)]
        return rows[0] if len(rows) == 1 else None

    def describe(self, index: int) -> str:
        """Name an index, and in a `Subset` the index in the whole dataset too."""
        whole, dataset = index, self.dataset
        while isinstance(dataset, Subset):
            whole, dataset = int(dataset.indices[whole]), dataset.dataset
        if dataset is self.dataset:
            return f"dataset index {index}"
        return f"dataset index {index} in the Subset, which is {whole} in the whole dataset"

    def _keeps_order(self, row: int) -> bool:
        """Tell whether `row` holds the sample that is given in its place, in several orders of the samples."""
        given = list(range(len(self.indices)))
        orders = given, given[::-1], given[1:] + given[:1]
        return all(self._holds(self.collated(order), row, order[row]) for order in orders)

    def _holds(self, batch: list[Tensor], row: int, position: int) -> bool:
        """Tell whether a `row` of `batch` has the values of the sample at `position`, but for padding."""
        if position not in self._alone:
            self._alone[position] = self.collated([position])
        alone = self._alone[position]
        if len(alone) != len(batch):  # as in a list with a tensor for each sample
            return False
        verdicts = []
        for place, (many, one) in enumerate(zip(batch, alone, strict=True)):
            axis = _axis_of_samples(many, one, len(self.indices))
            if axis is not None and place in self._steady:
                verdicts.append(_is_padded(many.select(axis, row), one.select(axis, 0)))
        return bool(verdicts) and all(verdicts)

    @functools.cached_property
    def _steady(self) -> set[int]:
        """The positions in `whole` that do not depend on the random state, as the masks of a language model do."""
        if self.collate is None or self.samples is None:
            return set()
        with _leaving_no_trace(self.collate):
            batches = [_tensors_of(self.collate(list(map(_apart, self.samples)))) for _ in range(2)]
            return {place for place, pair in enumerate(zip(*batches, strict=True)) if _is_same(*pair)}
        return set()


def _only_stores(dataset: Any) -> bool:
    """Tell whether reading `dataset` runs none of the script's code."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) in (list, tuple, range, Tensor, np.ndarray, TensorDataset)


@contextlib.contextmanager
def _leaving_no_trace(owner: Any) -> Iterator[None]:
    """Keep the random state and the attributes of `owner` through a block. An error only ends the block."""
    try:
        with paused(), _random.kept(), attributes_kept(_objects_in(getattr(owner, "__self__", owner))):
            yield
    except Exception as error:
        if _signals.came_from_a_handler(error):
            raise


def _objects_in(owner: Any) -> list[Any]:
    """List `owner` and the objects among its attributes, as far as they have attributes of their own."""
    found: dict[int, Any] = {}
    level = [owner]
    for _ in range(_DEEPEST):
        fresh = {id(each): each for each in level if id(each) not in found and attributes(each)}
        if len(found) + len(fresh) > _MOST_OBJECTS:
            break
        found |= fresh
        level = [value for each in fresh.values() for value in attributes(each).values()]
    return list(found.values())


def _apart(sample: Any) -> Any:
    """Copy a sample, since a `collate_fn` may change or empty the ones that it is given."""

    def copied(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf)

    return tree.map(copied, sample)


def _tensors_of(batch: Any) -> list[Tensor]:
    """List a batch's tensors and arrays of numbers, also those that an object holds, as a batch of graphs does."""
    tensors = []
    for leaf in tree.leaves(batch):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            tensors.append(torch.tensor(leaf))
        else:
            tensors += [tensor for _, tensor in tensors_near("", leaf)]
    return [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_nested]


def _is_same(value: Tensor, tensor: Tensor) -> bool:
    """Tell whether `value` is `tensor`, perhaps on another device or in another floating type."""
    if value.layout is not torch.strided or value.is_nested or value.shape != tensor.shape:
        return False
    if value.dtype != tensor.dtype and not value.is_floating_point():
        return False
    tensor = tensor.to(value.device, value.dtype)
    return bool(((value == tensor) | (value.isnan() & tensor.isnan())).all())


def _axis_of_samples(many: Tensor, one: Tensor, count: int) -> int | None:
    """Find the dimension, first or second after time, that has gone from 1 for `one` sample to `count`."""
    if many.dim() != one.dim():
        return None
    for axis in range(min(2, many.dim())):
        if many.shape[axis] == count and one.shape[axis] == 1:
            return axis
    return None


def _is_padded(row: Tensor, sample: Tensor) -> bool:
    """Tell whether `row` begins or ends with `sample`."""
    if any(have < need for have, need in zip(row.shape, sample.shape, strict=True)):
        return False
    start = tuple(slice(0, need) for need in sample.shape)
    end = tuple(slice(have - need, have) for have, need in zip(row.shape, sample.shape, strict=True))
    return _is_same(row[start], sample) or _is_same(row[end], sample)
