"""Run a sampler so that its order depends on a seed and on nothing else."""

import copy
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Sampler

from sapwood import _random

T = TypeVar("T")

_MOST_READ_AHEAD = 4096


def seeded_order(sampler: Iterable[T], seed: int, epoch: int | None) -> Iterator[T]:
    """One pass over `sampler`, the same in every process. The sampler and the global generators stay as they were.

    A sampler may draw from the global generators of Python, NumPy or torch at any point of its pass, so they
    hold a private state whenever it runs. To make that cheap, it runs for a block of indices at a time.
    """
    seeds = random.Random(f"{seed} {epoch or 0}")
    with _random.kept(devices=()):
        random.seed(seeds.getrandbits(64))
        np.random.seed(seeds.getrandbits(32))
        torch.default_generator.manual_seed(seeds.getrandbits(63))
        indices = iter(_fresh(sampler, seeds, epoch))
        private = _random.capture(devices=())
    size = 16
    while True:
        with _random.kept(devices=()):
            _random.restore(private)
            block = list(itertools.islice(indices, size))
            private = _random.capture(devices=())
        yield from block
        if len(block) < size:
            return
        size = min(4 * size, _MOST_READ_AHEAD)


def picklable(sampler: Any) -> Any:
    """A copy of `sampler` that can be sent to a spawned worker.

    A torch generator cannot (as of torch 2.13): it pickles as a temporary tensor, whose shared memory is closed
    before the worker starts. A pass never uses the generator's state, so a new one does as well.
    """
    if not isinstance(sampler, Sampler):
        return _NewGenerator(sampler.device) if isinstance(sampler, torch.Generator) else sampler
    sampler = copy.copy(sampler)
    vars(sampler).update({name: picklable(value) for name, value in vars(sampler).items()})
    return sampler


@dataclass(frozen=True)
class _NewGenerator:
    device: torch.device

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Generator, (self.device,)


def _fresh(sampler: Any, seeds: random.Random, epoch: int | None) -> Any:
    """A copy of `sampler` that is set to `epoch`, has generators of its own, and remembers no earlier pass."""
    if not hasattr(sampler, "__dict__"):
        return sampler
    sampler = copy.copy(sampler)
    custom = not type(sampler).__module__.startswith("torch.")
    attributes = vars(sampler)
    for name, value in attributes.items():
        if isinstance(value, Sampler):
            attributes[name] = _fresh(value, seeds, epoch)
        elif isinstance(value, torch.Generator):
            attributes[name] = torch.Generator(value.device).manual_seed(seeds.getrandbits(63))
        elif isinstance(value, random.Random):
            attributes[name] = random.Random(seeds.getrandbits(64))
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            attributes[name] = type(value)(np.random.PCG64(seeds.getrandbits(64)))
        elif custom and (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1)):
            attributes[name] = value.copy()  # it may shuffle these in place
    if epoch is not None and hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    return sampler
