"""Gradients that are cleared too early, or never."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sapwood._observe.calls import Call
from sapwood.checks.evidence.marks import ZEROING, Marks, inputs, is_all_zero
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, Run, WeightUpdate


@dataclass(eq=False)
class _Backward:
    """A backward pass, and what became of its gradients. `reached` has the ids of the tensors that got one."""

    place: Place
    update: int
    reached: set[int] = field(default_factory=set)
    stepped_by: set[object] = field(default_factory=set)
    read: bool = False
    dropped: bool = False
    """No parameter held its gradient when the next pass began."""
    missed: bool = False
    """An optimizer of its parameters stepped next, and found no gradient."""
    cleared_at: Place | None = None

    def is_lost(self) -> bool:
        return self.missed or (self.dropped and not self.read)  # test_gradients_that_are_taken_away_and_combined


class ZeroGradCheck(Check):
    """Marks each gradient with the passes that it is the sum of."""

    kind = "zero-grad"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sums = Marks[list[_Backward]]()
        self._passes: list[_Backward] = []
        self._carried: list[list[list[_Backward] | None]] = []  # for each running pass, what its leaves held before it
        self._waiting: dict[_Backward, list[Tensor]] = {}  # the passes since the last update, with their leaves
        self._leftovers = defaultdict[int, list[str | None]](list)  # at each update of a parameter
        self._stepped: dict[int, tuple[Tensor, Place]] = {}

    def after(self, call: Call, result: Any) -> None:
        if call.schema.is_view:
            return
        if call.site.phase == "backward":
            if self._carried and not call.schema.written:  # a hook may keep any of these, as Grad-CAM does
                self._sums.set(result, self._passes[-1:])
        elif call.site.op in ZEROING:
            self._sums.set(call.written(), None)
        else:
            for passes in self._sums.on(inputs(call)):
                for each in passes:
                    each.read = True
            for gradient in call.written() if call.site.phase == "forward" else ():
                if (held := self._sums.get(gradient)) and (held[-1].stepped_by or call.site.op == "copy"):
                    self._sums.set(gradient, None)  # the script looks after this gradient itself

    def before_backward(self, backward: BackwardPass) -> None:
        if len(self._passes) < self.run.backwards:
            for each in self._waiting:
                each.dropped = not any(self._holders(each))
            self._passes.append(_Backward(backward.place, self.run.updates))
            self._carried = []
        self._carried.append([self._sums.get(leaf.grad) for leaf in backward.leaves])

    def after_backward(self, backward: BackwardPass) -> None:
        latest = self._passes[-1]
        for leaf, earlier in zip(backward.leaves, self._carried.pop(), strict=True):
            if leaf.grad is not None:
                self._sums.set(leaf.grad, [*(earlier or ())[-64:], latest])
                self._waiting.setdefault(latest, []).append(leaf)
                latest.reached.add(id(leaf))

    def _holders(self, each: _Backward) -> Iterator[bool]:
        return (each in (self._sums.get(leaf.grad) or ()) for leaf in self._waiting[each])

    def cleared(self, place: Place) -> None:
        for each in self._passes[-1:]:
            if each.cleared_at is None and not (each in self._waiting and all(self._holders(each))):
                each.cleared_at = place

    def update(self, update: WeightUpdate) -> None:
        sums = [self._sums.get(parameter.grad) or [] for parameter in update.parameters]
        for parameter, passes in zip(update.parameters, sums, strict=True):
            if passes and update.optimizer not in passes[-1].stepped_by:
                leftover = _leftover(passes, update.optimizer)
                self._leftovers[id(parameter)].append(None if leftover and is_all_zero(parameter.grad) else leftover)
                self._stepped[id(parameter)] = parameter, update.place
        for passes in sums:
            for each in passes:
                each.stepped_by.add(update.optimizer)
        for latest in self._passes[-1:] if update.optimizer is not None and not any(sums) else ():
            if update.optimizer not in latest.stepped_by and not latest.reached.isdisjoint(map(id, update.parameters)):
                latest.missed = all(is_all_zero(parameter.grad) for parameter in update.parameters)
        self._waiting = {}

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        for key, leftovers in self._leftovers.items():
            found = list(filter(None, leftovers))
            if leftovers[0] is None and len(found) >= max(ENOUGH - 1, (len(leftovers) - 1) / 2):
                message = f"In {len(found)} of {len(leftovers)} updates, its gradient still held that of {found[0]}."
                fix = "Call its optimizer's zero_grad() before the first backward() of each update."
                yield self.problem(*self._stepped[key], message, fix)
        for place, count in Counter(each.place for each in self._passes).items():
            lost = [each for each in self._passes if each.place == place and each.is_lost()]
            lost = [each for each in lost if not each.reached.isdisjoint(self.run.optimized)]
            if len({each.update for each in lost}) >= ENOUGH and len(lost) >= count / 3:
                message = f"The gradients of {len(lost)} of the {count} backward passes from line {place.line} were "
                message += "cleared before the optimizer had used them."
                fix = "Call zero_grad() once for each update: after step(), or before the first backward()."
                yield self.problem(None, lost[0].cleared_at or place, message, fix)


def _leftover(passes: list[_Backward], optimizer: object) -> str | None:
    """What a gradient holds that was not made for this update."""
    for each in passes[:-1]:
        if optimizer in each.stepped_by:
            return "the update before"
        if each.stepped_by and each.reached > passes[-1].reached:  # as a generator's loss reaches the discriminator
            return f"another optimizer's loss, from line {each.place.line}"
    return None
