"""The passes that a run makes over its data loaders, and what each was used for."""

import contextlib
import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from sapwood import _signals
from sapwood._torch import passes as loaders
from sapwood.checks.evidence.marks import sampled_rows, tensors_of
from sapwood.checks.evidence.stack import Place

_KNOWN_SAMPLERS = ("torch.", "accelerate.", "transformers.", "lightning.", "pytorch_lightning.", "builtins.")
"""Only these are asked for their length. Another may draw to answer (test_a_sampler_that_draws_for_its_length)."""


@dataclass(eq=False)
class LoaderPass:
    """One pass over a loader, as far as it has come."""

    dataset: Any
    samplers: list[Any]
    length: int | None
    """The number of its batches, if that is known."""
    place: Place
    updates_before: int
    batches: list[list[int]] = field(default_factory=list)
    """For each batch, a digest of each sample."""
    indices: list[int] = field(default_factory=list)
    fed: int = 0
    """The number of updates that have followed a new batch of it."""
    updates: int = 0
    optimizers: set[object] = field(default_factory=set)
    has_ended: bool = False

    @property
    def trains(self) -> bool:
        """Tell whether it was trained on. One update also follows the end of a validation."""
        return self.fed > 1 or (self.fed == 1 and not self.has_ended)

    @property
    def samples(self) -> list[int]:
        return [sample for batch in self.batches for sample in batch]

    def expected_updates(self) -> int | None:
        """Work out how many updates the whole pass takes, from those that it has taken so far."""
        if self.length is None or not self.updates:
            return None
        if self.updates >= len(self.batches):
            return self.length * round(self.updates / len(self.batches))
        return math.ceil(self.length / (len(self.batches) // self.updates))


class Passes:
    """Puts each update down to the pass that gave the latest batch."""

    def __init__(self) -> None:
        self.all: list[LoaderPass] = []
        self.latest: LoaderPass | None = None
        self._is_batch_new = False
        self._by_iterator = weakref.WeakKeyDictionary[Any, LoaderPass]()  # which must not keep the workers alive

    def note_batch(self, iterator: Any, batch: Any, place: Place, updates: int) -> None:
        if iterator not in self._by_iterator or loaders.is_first_batch(iterator):
            samplers = loaders.samplers_of(iterator)
            self.all.append(LoaderPass(loaders.dataset_of(iterator), samplers, _length(samplers), place, updates))
            self._by_iterator[iterator] = self.all[-1]
        self.latest = self._by_iterator[iterator]
        self._is_batch_new = True
        self.latest.indices += loaders.latest_indices(iterator)
        self.latest.batches.append(_digests(batch))

    def note_end(self, iterator: Any) -> None:
        if iterator in self._by_iterator:
            self._by_iterator[iterator].has_ended = True

    def note_evaluation(self) -> None:
        """Note that the latest batch was evaluated, and so feeds no update (test_a_loader_that_only_validates)."""
        self._is_batch_new = False

    def note_update(self, optimizer: object, updates: int) -> None:
        if self.latest is not None:
            self.latest.fed += self._is_batch_new
            self.latest.updates = updates - self.latest.updates_before
            self.latest.optimizers.add(optimizer)
        self._is_batch_new = False

    def training(self) -> list[LoaderPass]:
        return [each for each in self.all if each.trains]

    def end_of_first(self) -> int | None:
        """Give the update with which the first training pass ends, if that can be worked out."""
        for first in self.training()[:1]:
            if (expected := first.expected_updates()) is not None:
                return first.updates_before + expected
        return None


def _length(samplers: list[Any]) -> int | None:
    if all(f"{type(sampler).__module__}.".startswith(_KNOWN_SAMPLERS) for sampler in samplers):
        with contextlib.suppress(TypeError, NotImplementedError):  # a stream has none
            return len(samplers[0])
    return None


def _digests(batch: Any) -> list[int]:
    """Digest each sample, from all the fields that have a row for it. Every process gives the same numbers."""
    with _signals.errors_ignored():  # a batch may be any object
        fields = [sampled_rows(tensor).nan_to_num() for tensor in tensors_of(batch) if tensor.ndim]
        rows = [values.tolist() for values in fields if len(values) == len(fields[0])]
        return [hash(tuple(map(tuple, sample))) for sample in zip(*rows, strict=True)]
    return []
