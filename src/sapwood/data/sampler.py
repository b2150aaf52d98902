"""One sampler's order, shared out among DataLoader workers and ranks."""

import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, Literal, TypeVar

import torch
from torch.utils.data import DistributedSampler, Sampler

from sapwood import _ranks
from sapwood.data.shuffling import picklable, seeded_order

T = TypeVar("T")

_NO_EPOCH = -1


class MultiProcessSampler(Sampler[T]):
    """Wraps a sampler for use inside an IterableDataset, so that each index comes once across the workers.

    Workers take whole batches in turn: given the DataLoader's `batch_size`, the batches are those of
    `num_workers=0`. The order depends only on `seed` and the epoch. The default seed is that of the sampler's
    generator, or else the one last given to `torch.manual_seed`; with `ranks` it is 0, as all ranks must agree.

    `ranks` also splits the indices across torch.distributed ranks: `"exact"` repeats and drops nothing, while
    `"pad"` repeats the first indices and `"drop"` leaves out the last, to give every rank as many.

    >>> sampler = MultiProcessSampler(range(7), batch_size=2)
    >>> sampler.set_epoch(0, skip_batches=2)
    >>> list(sampler)
    [4, 5, 6]
    """

    def __init__(
        self,
        sampler: Iterable[T],
        *,
        batch_size: int = 1,
        seed: int | None = None,
        ranks: Literal["exact", "pad", "drop"] | None = None,
    ) -> None:
        if isinstance(sampler, Iterator) or not isinstance(sampler, Iterable):
            raise TypeError(f"expected a sampler that can be iterated once an epoch, found {type(sampler).__name__}")
        if ranks not in (None, "exact", "pad", "drop"):
            raise ValueError(f"ranks must be 'exact', 'pad', 'drop' or None, found {ranks!r}")
        if ranks and isinstance(sampler, DistributedSampler):
            raise ValueError("a DistributedSampler already splits across ranks; leave out ranks=, or wrap another")
        if ranks in ("pad", "drop") and not isinstance(sampler, Sized):
            raise TypeError(f"ranks={ranks!r} needs a sampler with a length, and {type(sampler).__name__} has none")
        if seed is None:
            generator = getattr(sampler, "generator", None)
            seed = 0 if ranks else (generator if isinstance(generator, torch.Generator) else torch).initial_seed()
        self.sampler = sampler
        self.batch_size = _at_least(1, batch_size, "batch_size")
        self.seed = seed
        self.ranks = ranks
        self._parents_place = 0, 1
        # The epoch and the batches to skip, in shared memory, where persistent workers see them change.
        self._position = torch.tensor([_NO_EPOCH, 0], device="cpu").share_memory_()

    def set_epoch(self, epoch: int, skip_batches: int = 0) -> None:
        """Choose the order, and leave out this rank's first `skip_batches`. Call it before iterating the loader."""
        self._position.numpy()[:] = _at_least(0, epoch, "epoch"), _at_least(0, skip_batches, "skip_batches")
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    @property
    def epoch(self) -> int | None:
        """What `set_epoch` was last given. A checkpoint of a StatefulDataLoader reads it."""
        epoch = int(self._position[0])
        return None if epoch == _NO_EPOCH else epoch

    def __len__(self) -> int:
        """The number of indices that this rank's workers yield together, without the skipped batches."""
        return max(0, self._epoch_length() - int(self._position[1]) * self.batch_size)

    def __iter__(self) -> Iterator[T]:
        epoch, skip_batches = self._position.tolist()
        indices = self._rank_order(None if epoch == _NO_EPOCH else epoch)
        indices = itertools.islice(indices, skip_batches * self.batch_size, None)
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return indices
        if isinstance(self.sampler, Sized) and worker.id == math.ceil(self._epoch_length() / self.batch_size):
            warnings.warn(  # only from the first of the idle workers
                f"More workers ({worker.num_workers}) than batches ({worker.id}): some stay idle. Lower num_workers.",
                stacklevel=2,
            )
        turns = (turn == worker.id for turn in range(worker.num_workers) for _ in range(self.batch_size))
        return itertools.compress(indices, itertools.cycle(turns))

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for its place.
        return vars(self) | {"sampler": picklable(self.sampler), "_parents_place": self._place()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._position.share_memory_()  # a copy needs shared memory of its own; a worker has its parent's

    def _place(self) -> tuple[int, int]:
        """Rank and world size, asked for late, since the process group may start after the dataset is made."""
        if self.ranks and _ranks.is_distributed():
            return _ranks.rank(), _ranks.world_size()
        return self._parents_place

    def _epoch_length(self) -> int:
        rank, world_size = self._place()
        if not isinstance(self.sampler, Sized):
            raise TypeError(f"the wrapped {type(self.sampler).__name__} has no length")
        each, left_over = divmod(len(self.sampler), world_size)
        if self.ranks == "drop":
            return each
        return each + (left_over > (0 if self.ranks == "pad" else rank))

    def _rank_order(self, epoch: int | None) -> Iterator[T]:
        rank, world_size = self._place()
        # One pass for each rank is enough padding even for a sampler of one index.
        passes = (seeded_order(self.sampler, self.seed, epoch) for _ in range(world_size if self.ranks == "pad" else 1))
        stop = self._epoch_length() * world_size if self.ranks in ("pad", "drop") else None
        return itertools.islice(itertools.chain.from_iterable(passes), rank, stop, world_size)


def _at_least(least: int, value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, found {value!r}")
    return int(value)
