"""Validations that tell little: their samples were trained on, or have another scale than those that were."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

from sapwood import _torch
from sapwood._observe.calls import Call
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import sampled_rows, tensors_of
from sapwood.checks.evidence.passes import LoaderPass
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, Run

_LEAST_OVERLAP = 0.1
"""The share of a validation that was trained on. Real data has some duplicates (test_a_few_duplicates)."""
_FEWEST_SHARED = 4
_LEAST_RATIO = 30
"""Of two scales. Normalising one side alone gives about 3, and so may an augmentation (test_louder_validation)."""


class _Validation(Check):
    """Finds the passes in which a model that trains is scored under no_grad."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._places = defaultdict[LoaderPass, set[Place]](set)
        self._scored: set[LoaderPass] = set()
        self.has_other_data = False
        """Whether the model was also evaluated on data that came from no loader."""

    def after(self, call: Call, result: Any) -> None:
        """Note a score. A pass without one may only gather features (test_features_of_the_training_set)."""
        op, current = call.site.op, self.run.passes.latest
        if current is not None and not torch.is_grad_enabled() and call.site.phase == "forward":
            is_comparison = op == "eq" and all(isinstance(value, torch.Tensor) for value in call.args)
            if is_comparison or "loss" in op or "cross_entropy" in op:
                self._scored.add(current)

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if self.run.running or torch.is_grad_enabled() or not self.run.trains(module):
            return
        current, place = self.run.passes.latest, stack.here()
        if current is None or current.fed or self._is_over(current, place):
            self.has_other_data = True
        else:
            self._places[current].add(place)
            self.evaluated(current, module, arguments)

    def _is_over(self, current: LoaderPass, place: Place) -> bool:
        """Tell whether a call comes after a pass. Under a framework that reads ahead, its last call follows its end."""
        return current.has_ended and current in self._places and place not in self._places[current]

    def evaluated(self, current: LoaderPass, module: nn.Module, arguments: Any) -> None:
        """Hear of a call under no_grad on a batch of `current`."""

    def validations(self) -> list[LoaderPass]:
        """List the passes that were evaluated, or raise NotMade if none of them was scored."""
        passes = [each for each in self._places if not each.trains]
        if self._scored.isdisjoint(passes):
            raise self.too_short("no validation ran on a DataLoader")
        return passes


class ValidationOverlap(_Validation):
    """Finds validation samples that were trained on: with the same values, or the same index behind a `Subset`.

    Scoring the whole training set is no bug. Nor is an overlap beside a clean validation, or in a task whose training
    samples repeat by themselves.
    """

    kind = "validation-overlap"

    def problems(self) -> Iterator[Problem]:
        validations = self.validations()
        shares = [self._shared(each) for each in validations]
        # See test_a_part_of_the_training_set_beside_tensors_that_are_held_out.
        if self.has_other_data or not all(shares):  # test_a_part_of_the_training_set_beside_a_validation
            return
        message = f"Of the {len(validations[-1].samples)} samples that were evaluated, {shares[-1]} had been trained "
        message += "on, and no data without such samples was evaluated."
        yield self.problem(None, validations[-1].place, message, "Split first, and give each loader its own part.")

    def _shared(self, validation: LoaderPass) -> int:
        """Count the samples of a validation that were trained on before it. Give 0 where that is no mistake."""
        earlier = self.run.passes.all[: self.run.passes.all.index(validation)]
        training = [each for each in earlier if each.trains]
        if not training or any(each.dataset is validation.dataset for each in training):
            return 0
        count = max(_shared_rows(training, validation), _shared_values(training, validation))
        return count if count >= max(_FEWEST_SHARED, _LEAST_OVERLAP * len(validation.samples)) else 0


def _shared_rows(training: list[LoaderPass], validation: LoaderPass) -> int:
    """Count by the index in a dataset that was split, which an augmentation does not hide."""
    if not any(isinstance(each.dataset, Subset) for each in (*training, validation)):
        return 0
    return _overlap({row for each in training for row in _rows(each)}, _rows(validation))


def _rows(each: LoaderPass) -> list[tuple[int, int]]:
    dataset, indices = each.dataset, each.indices
    while type(dataset) is Subset:
        indices = [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return [(id(dataset), index) for index in indices]


def _shared_values(training: list[LoaderPass], validation: LoaderPass) -> int:
    first = training[0]
    distinct = len(set(first.indices)) if first.indices else len(first.samples)
    if len(set(first.samples)) < 0.99 * distinct:  # test_a_task_with_few_possible_samples
        return 0
    return _overlap({sample for each in training for sample in each.samples}, validation.samples)


def _overlap(trained: set[Any], evaluated: list[Any]) -> int:
    """Count the shared samples. All of the training set is scored on purpose (test_the_training_set_is_scored)."""
    if trained <= set(evaluated) and len(trained) > (1 - _LEAST_OVERLAP) * len(set(evaluated)):
        return 0
    return sum(sample in trained for sample in evaluated)


class EvalInputScale(_Validation):
    """Compares the size of a model's first input in training and in validation."""

    kind = "eval-input-scale"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._in_training = defaultdict[nn.Module, list[float]](list)
        self._in_validation = defaultdict[tuple[LoaderPass, nn.Module], list[float]](list)

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        super().returned(module, arguments, result)
        if not self.run.running and torch.is_grad_enabled() and (scale := _scale(arguments)):
            self._in_training[module].append(scale)

    def evaluated(self, current: LoaderPass, module: nn.Module, arguments: Any) -> None:
        if scale := _scale(arguments):
            self._in_validation[current, module].append(scale)

    def problems(self) -> Iterator[Problem]:
        validations = self.validations()
        for (each, module), evaluated in self._in_validation.items():
            trained = self._in_training[module]
            if each not in validations or not trained:
                continue
            if min(evaluated) > _LEAST_RATIO * max(trained) or min(trained) > _LEAST_RATIO * max(evaluated):
                message = f"Its input had a root mean square of {trained[-1]:.3g} in training, and of "
                message += f"{evaluated[-1]:.3g} in this validation."
                yield self.problem(module, each.place, message, "Scale and normalise both sets in the same way.")


def _scale(arguments: Any) -> float | None:
    if _torch.is_in_transform():
        return None
    for tensor in tensors_of(arguments)[:1]:
        if tensor.is_floating_point() and (values := sampled_rows(tensor)).numel():
            return float(values.square().mean().sqrt())
    return None
