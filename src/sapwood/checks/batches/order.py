"""A shuffle that gives the same order in each pass."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from sapwood.checks.evidence.passes import LoaderPass
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade

_FEWEST_INDICES = 10
"""So many agree by chance once in 10! times. Fewer may well (test_a_tiny_dataset_that_repeats_by_chance)."""


class SameOrder(Check):
    """Finds a sampler that should shuffle, and gives one optimizer the same order in every epoch."""

    kind = "same-order"

    def problems(self) -> Iterator[Problem]:
        alike = defaultdict[object, list[LoaderPass]](list)
        for each in self.run.passes.training():
            if each.indices and _shuffles(each.samplers[-1]):
                # Two models may be given the same order to compare them (test_two_models_from_one_seed).
                alike[id(each.dataset), frozenset(each.optimizers)].append(each)
        if not alike:
            raise NotMade("training used no shuffling DataLoader")
        repeated = [passes for passes in alike.values() if len(passes) > 1]
        if not repeated:
            raise self.too_short("there was no second epoch")
        for first, *others in repeated:
            shared = min(len(first.indices), len(others[0].indices))
            if shared >= _FEWEST_INDICES and all(_agree(first, other) for other in others):
                message = f"{type(first.samplers[-1]).__name__} was asked to shuffle, and gave the same order in all "
                message += f"{len(others) + 1} epochs: {', '.join(map(str, first.indices[:5]))}, and so on."
                yield self.problem(None, first.place, message, _fix(first.samplers[-1]))


def _shuffles(sampler: Any) -> bool:
    if isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler | data.WeightedRandomSampler):
        return True
    return getattr(sampler, "__dict__", {}).get("shuffle") is True


def _agree(first: LoaderPass, other: LoaderPass) -> bool:
    return all(ours == theirs for ours, theirs in zip(first.indices, other.indices, strict=False))


def _fix(sampler: Any) -> str:
    if hasattr(sampler, "set_epoch"):
        return "Call sampler.set_epoch(epoch) before each epoch."
    return "Set the seed once, before the first epoch, not in each."
