"""What a data loader's iterator has drawn."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"
_drawn: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()


def noting_indices(next_index: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A loader's `NEXT_INDEX` method, which now keeps what it draws for `yielded_indices`."""

    def noting(iterator: Any) -> Any:
        indices = next_index(iterator)
        drawn = _drawn.setdefault(iterator, {})
        drawn[getattr(iterator, "_send_idx", 0)] = copy.copy(indices)
        return indices

    return noting


def collate_of(iterator: Any) -> Callable[[Any], Any]:
    """The function that makes a batch of a loader's samples."""
    collate: Callable[[Any], Any] = iterator._collate_fn
    return collate


def yielded_indices(iterator: Any) -> Any:
    """The dataset's indices of the batch that a loader has just given, if it is known which those are."""
    indices = _drawn.get(iterator, {}).pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
    is_known = getattr(iterator, "_in_order", True) and iterator._auto_collation
    return indices if is_known and iterator._dataset_kind == torch.utils.data._DatasetKind.Map else None
