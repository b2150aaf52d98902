"""Gradients that are cleared too early, or never."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sapwood._observe.calls import Call
from sapwood.checks.marks import Marks, inputs, is_all_zero
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Backward, Check, Run, Update
from sapwood.checks.stack import Place


@dataclass(eq=False)
class _Pass:
    """A backward pass, and whether any operator went on to read a gradient that it added to."""

    place: Place
    update: int
    leaves: list[Tensor] = field(default_factory=list)
    used: bool = False
    cleared_at: Place | None = None


@dataclass
class _Sum:
    """What one `.grad` has gathered since it was cleared."""

    unread: list[_Pass] = field(default_factory=list)
    stepped_by: set[object] = field(default_factory=set)
    grown: bool = False


class ZeroGrad(Check):
    kind = "zero-grad"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sums = Marks[_Sum]()
        self._carried: list[list[_Sum | None]] = []
        self._passes: list[_Pass] = []
        self._waiting: list[_Pass] = []  # those since the last update
        self._steps, self._stale = Counter[int](), Counter[int]()
        self._stale_at: dict[int, tuple[Tensor, Place]] = {}

    def after(self, call: Call, result: Any) -> None:
        site = call.site
        if site.phase == "backward" or call.schema.is_view:
            return
        zeroing = site.op.endswith(("zero", "fill"))
        if not zeroing and (site.phase == "forward" or self.run.stepping or "unscale" in site.op):  # clipping is no use
            for gathered in self._sums.on(inputs(call)):
                while gathered.unread:
                    gathered.unread.pop().used = True
        if zeroing or (site.phase == "forward" and call.schema.written):  # the script manages this gradient itself
            self._sums.set(call.written(), None)

    def before_backward(self, backward: Backward) -> None:
        if len(self._passes) < self.run.backwards:
            self._passes.append(_Pass(backward.place, self.run.updates))
            self._waiting.append(self._passes[-1])
        self._carried.append([self._sums.get(leaf.grad) for leaf in backward.leaves])

    def after_backward(self, backward: Backward) -> None:
        for leaf, gathered in zip(backward.leaves, self._carried.pop(), strict=True):
            if leaf.grad is not None:
                gathered = gathered or _Sum()
                gathered.unread.append(self._passes[-1])
                gathered.grown = True
                self._sums.set(leaf.grad, gathered)
                if id(leaf) in self.run.optimized or self.run.updates < ENOUGH:  # and not each step's inputs
                    self._passes[-1].leaves.append(leaf)

    def cleared(self, place: Place) -> None:
        for each in self._waiting:
            if each.cleared_at is None and any(self._sums.get(leaf.grad) is None for leaf in each.leaves):
                each.cleared_at = place

    def update(self, update: Update) -> None:
        for parameter in update.parameters:
            self._steps[id(parameter)] += 1
            if (gathered := self._sums.get(parameter.grad)) is not None:
                if gathered.grown and update.optimizer in gathered.stepped_by and not is_all_zero(parameter.grad):
                    self._stale[id(parameter)] += 1
                    self._stale_at[id(parameter)] = parameter, update.place
                gathered.stepped_by.add(update.optimizer)
                gathered.grown = False
        held = set(map(id, update.parameters))
        empty = update.optimizer is not None and all(is_all_zero(p.grad) for p in update.parameters)
        for each in self._waiting:
            if empty and each.cleared_at and not held.isdisjoint(map(id, each.leaves)):
                each.used = False  # whatever read them, it was not the optimizer
        self._waiting = []

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        for key, count in self._stale.items():
            if count >= max(ENOUGH - 1, (self._steps[key] - 1) / 2):
                parameter, place = self._stale_at[key]
                message = (
                    f"In {count} of {self._steps[key]} updates, its gradient still held that of the update before."
                )
                yield self.problem(
                    parameter, place, message, "Call zero_grad() once between an update and the next backward()."
                )
        settled = [each for each in self._passes if each.update < self.run.updates]
        for place, count in Counter(each.place for each in settled).items():
            lost = [each for each in settled if each.place == place and self._is_lost(each)]
            if len({each.update for each in lost}) >= ENOUGH and len(lost) >= count / 3:
                message = f"The gradients of {len(lost)} of the {count} backward passes from line {place.line} were "
                message += "cleared before anything had used them."
                fix = "Call zero_grad() once for each update: after step(), or before the first backward()."
                yield self.problem(None, lost[0].cleared_at or place, message, fix)

    def _is_lost(self, each: _Pass) -> bool:
        if each.used or not any(id(leaf) in self.run.optimized for leaf in each.leaves):
            return False
        return not any(each in gathered.unread for leaf in each.leaves if (gathered := self._sums.get(leaf.grad)))
