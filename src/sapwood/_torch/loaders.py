"""What a data loader's iterator has drawn, and what it was loading when it raised."""

import copy
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils import fetch as _fetch

LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
NEXT_INDEX = "_next_index"
_FETCH_CODES = (_fetch._MapDatasetFetcher.fetch.__code__, _fetch._IterableDatasetFetcher.fetch.__code__)
_RERAISE_CODE = torch._utils.ExceptionWrapper.reraise.__code__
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


def has_own_generator(iterator: Any) -> bool:
    """Whether a loader's order is independent of torch's global generator."""
    sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
    is_shuffled = isinstance(sampler, torch.utils.data.RandomSampler)
    return not is_shuffled or sampler.generator is not None


def yielded_indices(iterator: Any) -> Any:
    """The dataset's indices of the batch that a loader has just given, if it is known which those are."""
    indices = _drawn.get(iterator, {}).pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
    is_known = getattr(iterator, "_in_order", True) and iterator._auto_collation
    return indices if is_known and iterator._dataset_kind == torch.utils.data._DatasetKind.Map else None


class FailedFetch(NamedTuple):
    """What the frames of an exception show of the batch that a loader was making."""

    dataset: Any
    collate: Callable[[Any], Any]
    indices: list[Any] | None
    """None if the dataset has no indices, or if a worker was given them unseen."""
    samples: list[Any] | None
    """What was being collated, if that was in this process."""
    raising: list[Any]
    """The index that was being loaded in this process, if the frames show it."""
    is_in_worker: bool
    is_batched: bool


def failed_fetch(error: BaseException) -> FailedFetch | None:
    """Read the traceback of an exception that came out of a dataset or a `collate_fn`. Any other gives None."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for position, frame in enumerate(frames):
        if frame.f_code in _FETCH_CODES:
            return _fetch_in_this_process(frames[position:])
        if frame.f_code is _RERAISE_CODE and frames[position - 1].f_code.co_name == "_process_data":
            iterator = frames[position - 1].f_locals["self"]
            indices = _drawn.get(iterator, {}).get(iterator._rcvd_idx - 1)
            is_map = iterator._dataset_kind == torch.utils.data._DatasetKind.Map
            if indices is None or not is_map or not getattr(iterator, "_in_order", True):
                return None
            indices = list(indices) if iterator._auto_collation else [indices]
            return FailedFetch(
                iterator._dataset,
                iterator._collate_fn,
                indices,
                None,
                [],
                is_in_worker=True,
                is_batched=iterator._auto_collation,
            )
    return None


def _fetch_in_this_process(frames: list[FrameType]) -> FailedFetch:
    variables = frames[0].f_locals
    fetcher = variables["self"]
    indices = None
    if frames[0].f_code is _FETCH_CODES[0]:
        given = variables["possibly_batched_index"]
        indices = list(given) if fetcher.auto_collation else [given]
    samples = variables.get("data") if fetcher.auto_collation else None
    if not isinstance(samples, list) or len(samples) < len(variables["possibly_batched_index"]):
        samples = None
    # Both the fetcher and `Subset` load the samples in a comprehension over `idx`.
    loops = [frame for frame in frames[:3] if frame.f_code.co_name == "<listcomp>"]
    own = [frame for frame in loops if frame.f_globals.get("__name__", "").startswith("torch.")]
    raising = [frame.f_locals["idx"] for frame in own[:1] if "idx" in frame.f_locals]
    return FailedFetch(
        fetcher.dataset,
        fetcher.collate_fn,
        indices,
        samples,
        raising,
        is_in_worker=False,
        is_batched=fetcher.auto_collation,
    )
