"""Runs that learn nothing at all: no update, no gradient, or weights that are not finite."""

from collections.abc import Iterator

from torch import Tensor

from sapwood import _tensors
from sapwood._text import counted
from sapwood.checks.evidence.marks import checksum, is_all_zero
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import BackwardPass, Check, Run, WeightUpdate


class NoUpdate(Check):
    """Fails a run in which no update was seen, since nearly nothing can be checked in one."""

    kind = "no-update"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_updated = False
        self._place = Place()

    def before_backward(self, backward: BackwardPass) -> None:
        self._place = backward.place

    def update(self, update: WeightUpdate) -> None:
        """Note an update, unless a GradScaler has told a fused optimizer to leave it out."""
        if not self._has_updated:
            self._has_updated = not getattr(update.optimizer, "found_inf", None)

    def problems(self) -> Iterator[Problem]:
        if self._has_updated:
            return
        if self.run.backwards:
            passes = counted(self.run.backwards, "backward pass", "backward passes")
            message = f"No update of the weights followed the {passes}."
            fix = "Call optimizer.step(). A GradScaler skips it while the gradients are not finite: see sapwood run."
        else:
            message = "No backward pass and no update was seen, so nothing could be checked."
            fix = "Train in the main thread and process. For several ranks, use torchrun -m sapwood check."
        yield self.problem(None, self._place, message, fix)


class WeightsNotFinite(Check):
    """Reads the updated weights when the run ends. Gradients may overflow on the way, if the script deals with it."""

    kind = "weights-not-finite"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._weights: dict[int, tuple[Tensor, Place]] = {}
        self._masks: set[int] = set()
        """The weights that began with an Inf, as a CRF's do (test_a_weight_that_forbids_a_class_with_inf)."""

    def update(self, update: WeightUpdate) -> None:
        for parameter in update.parameters:
            if id(parameter) not in self._weights:
                self._weights[id(parameter)] = parameter, update.place
                if _holds(parameter) == "Inf":
                    self._masks.add(id(parameter))

    def problems(self) -> Iterator[Problem]:
        self.need_updates(1)
        for key, (parameter, place) in self._weights.items():
            held = _holds(parameter)
            if held == "NaN" or (held == "Inf" and key not in self._masks):
                message = f"It holds {held} after {counted(self.run.updates, 'update')}."
                yield self.problem(parameter, place, message, "Run the script with sapwood run, which finds the cause.")


def _holds(parameter: Tensor) -> str | None:
    """Say "NaN" or "Inf" if the parameter holds one."""
    values = _tensors.floating_values(parameter.detach())
    if values is None:
        return None
    values = _tensors.computable(values)
    if values.isnan().any():
        return "NaN"
    return "Inf" if values.isinf().any() else None


class AllGradientsZero(Check):
    """Finds a run in which no optimizer ever had a gradient to follow."""

    kind = "all-gradients-zero"
    explained_by = ("optimizer-params", "no-gradient", "zero-grad")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_learnt = False
        self._has_gradients = False
        self._checksums: dict[int, int] = {}
        self._place = Place()

    def update(self, update: WeightUpdate) -> None:
        if self._has_learnt:
            return
        gradients = [parameter.grad for parameter in update.parameters if parameter.grad is not None]
        self._has_gradients |= bool(gradients)
        self._has_learnt = update.optimizer is None or not all(map(is_all_zero, gradients))
        self._place = update.place
        if not self._has_learnt:
            for parameter in update.parameters:
                self._checksums.setdefault(id(parameter), checksum(parameter))

    def problems(self) -> Iterator[Problem]:
        self.need_optimizer()
        if self._has_learnt:
            return
        updates = counted(self.run.updates, "update")
        if self._has_gradients:
            message = f"Every gradient was exactly zero in all {updates}."
            fix = "Look for a factor of the loss that is always 0: equal rewards, an empty mask, or a weight of 0."
            yield self.problem(None, self._place, message, fix)
        elif self._is_still():  # test_an_optimizer_that_needs_no_gradients
            message = f"No parameter of an optimizer had a gradient in any of the {updates}, and none has moved."
            fix = "Call backward() on a loss that is computed from these parameters using only tensor operations."
            yield self.problem(None, self._place, message, fix)

    def _is_still(self) -> bool:
        return all(checksum(self.run.optimized[key]) == first for key, first in self._checksums.items())
