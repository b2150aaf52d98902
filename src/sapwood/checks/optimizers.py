"""What the optimizers hold: the parameters, and the learning rate."""

import gc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood._observe.calls import Call
from sapwood._text import counted
from sapwood.checks.marks import Marks, checksum, is_all_zero
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Backward, Check, NotMade, Run, Update
from sapwood.checks.stack import Place


@dataclass
class _Unheld:
    """A parameter that got a gradient while no optimizer was known to hold it."""

    parameter: Tensor
    checksum: int
    updates: set[int] = field(default_factory=set)
    written: bool = False


class OptimizerParams(Check):
    kind = "optimizer-params"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._unheld: dict[int, _Unheld] = {}
        self._by_memory = Marks[_Unheld]()
        self._waiting: set[int] | None = None  # the parameters of optimizers that exist, and may step later
        self._learning: set[int] = set()
        self._stepped = Marks[dict[int, Optimizer]]()  # who has used each gradient since the last backward pass
        self._doubled = Counter[int]()
        self._place = Place()

    def after(self, call: Call, result: Any) -> None:
        if call.schema.written and call.site.phase != "backward":
            for unheld in self._by_memory.on(call.written()):
                unheld.written = True

    def after_backward(self, backward: Backward) -> None:
        self._stepped = Marks()
        for leaf in backward.leaves:
            known = id(leaf) in self.run.optimized
            if not known and isinstance(leaf, nn.Parameter) and leaf.grad is not None and not is_all_zero(leaf.grad):
                if id(leaf) not in self._unheld and self.run.updates < 10:  # some loops make new ones at each step
                    self._unheld[id(leaf)] = _Unheld(leaf, checksum(leaf))
                    self._by_memory.set(leaf, self._unheld[id(leaf)])
                if id(leaf) in self._unheld:
                    self._unheld[id(leaf)].updates.add(self.run.updates)

    def update(self, update: Update) -> None:
        if update.optimizer is None:
            return
        self._place = update.place
        stepped = [parameter for parameter in update.parameters if parameter.grad is not None]
        self._learning.update(map(id, stepped))
        times = Counter(map(id, stepped))
        for parameter in stepped:
            self._stepped.set(parameter.grad, users := self._stepped.get(parameter.grad) or {})
            times[id(parameter)] += users.setdefault(id(parameter), update.optimizer) is not update.optimizer
        self._doubled.update(key for key, count in times.items() if count > 1)
        self._unheld = {key: unheld for key, unheld in self._unheld.items() if key not in self.run.optimized}
        if self._unheld and self._waiting is None and self.run.updates >= ENOUGH:
            alive = [thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer)]
            self._waiting = {id(p) for o in alive for group in vars(o).get("param_groups", ()) for p in group["params"]}

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self.run.optimized:
            raise NotMade("no torch.optim optimizer stepped")
        for key, count in self._doubled.items():
            if count >= ENOUGH:
                message = f"It was stepped twice on the same gradient in {counted(count, 'update')}."
                fix = "List each parameter once, in one optimizer: model.parameters() leaves out repeats."
                yield self.problem(self.run.optimized[key], self._place, message, fix)
        for key in map(id, self.run.in_order(unheld.parameter for unheld in self._unheld.values())):
            unheld = self._unheld[key]
            moved = unheld.written or checksum(unheld.parameter) != unheld.checksum
            if not moved and key not in (self._waiting or ()) and (advice := self._fix(unheld)):
                shape, seen = list(unheld.parameter.shape), counted(len(unheld.updates), "update")
                message = f"This parameter of shape {shape} had a gradient in {seen}, but no optimizer holds it."
                yield self.problem(unheld.parameter, self._place, message, advice)

    def _fix(self, unheld: _Unheld) -> str | None:
        """None where the parameter looks frozen on purpose."""
        owner, _ = self.run.owners.get(id(unheld.parameter), (None, ""))
        holders = [root for root in self.run.roots.values() if any(p is unheld.parameter for p in root.parameters())]
        if len(unheld.updates) < ENOUGH:
            return (
                None if holders or owner is None or not self._is_remade(owner) else "Make the layer once, in __init__."
            )
        if not self._learning:
            return "None of the optimizer's parameters had a gradient. Make it once the model is complete."
        only_inputs = self._learning.isdisjoint(self.run.owners)  # as in style transfer
        if (owner is not None and (only_inputs or not owner.training)) or any(map(self._is_twin, holders)):
            return None
        if owner is not None and not holders:
            return "No model knows this layer. Keep it in an nn.ModuleList or nn.ModuleDict, not in a list or a dict."
        return "Give it to the optimizer, after any layer is replaced. To freeze it, set requires_grad_(False)."

    def _is_remade(self, layer: nn.Module) -> bool:
        """Whether a new layer like this one appeared in each of the first updates."""
        owners = [self.run.owners.get(key, (None,))[0] for key, u in self._unheld.items() if len(u.updates) == 1]
        return len({id(owner) for owner in owners if type(owner) is type(layer)}) >= ENOUGH

    def _is_twin(self, model: nn.Module) -> bool:
        """Whether this is a copy of a model that is being trained, as a target network or a teacher is."""
        shapes = [p.shape for p in model.parameters()]
        trained = [m for root in self.run.roots.values() for m in root.modules() if self.run.trains(m)]
        return not self.run.trains(model) and any([p.shape for p in m.parameters()] == shapes for m in trained)


class LrZero(Check):
    kind = "lr-zero"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rates: dict[Optimizer, tuple[Place, list[float]]] = {}

    def update(self, update: Update) -> None:
        if update.optimizer is not None and (rate := learning_rate(update.optimizer)) is not None:
            self._rates.setdefault(update.optimizer, (update.place, []))[1].append(rate)

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self._rates:
            raise NotMade("no optimizer with a learning rate stepped")
        any_learns = any(any(rates) for _, rates in self._rates.values())
        for optimizer, (place, rates) in self._rates.items():
            peak, name = max(rates), type(optimizer).__name__
            dead = next((count for count, rate in enumerate(reversed(rates)) if rate > 1e-4 * peak), len(rates))
            if dead < max(ENOUGH, len(rates) / 4) or rates[-1] > rates[-dead]:  # a schedule may end at 0, or restart
                continue
            if peak:
                message = f"{name}'s rate fell from {peak:.3g} to {rates[-dead]:.3g} by its update "
                message += f"{len(rates) - dead + 1}, and was {rates[-1]:.3g} at update {len(rates)}."
                fix = "Give the schedule its length in the unit in which it is stepped: batches or epochs."
                yield self.problem(None, place, message, fix)
            elif not any_learns:  # else this part is held still while another trains
                message = f"{name}'s rate was 0 in all {len(rates)} updates."
                fix = "Set a rate above 0. If a schedule sets it, check its length, and that it is stepped."
                yield self.problem(None, place, message, fix)


def learning_rate(optimizer: Optimizer) -> float | None:
    """The highest rate of any group."""
    return max((float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None), default=None)
