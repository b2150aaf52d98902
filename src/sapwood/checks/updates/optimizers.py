"""What the optimizers hold: the parameters, and the learning rate."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood._loop.by_hand import graph_of, leaves_of
from sapwood._observe.calls import Call
from sapwood._text import counted
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import Marks, checksum, is_all_zero
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, NotMade, Run, WeightUpdate

_MEND_THE_SCHEDULE = "Set the schedule's length in the unit that you step it in: batches or epochs."


@dataclass
class _Unheld:
    """A parameter that got a gradient while no optimizer was known to hold it."""

    parameter: Tensor
    checksum: int
    updates: set[int] = field(default_factory=set)
    written: bool = False


class OptimizerParams(Check):
    """Finds a parameter that gets gradients and is in no optimizer, or that is stepped twice on one gradient.

    It counts as left out on purpose if something else updates it, if an optimizer that has not stepped holds it, if its
    module is in eval mode, or if its model is a copy of one that trains, as a target network is.
    """

    kind = "optimizer-params"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seen: dict[int, _Unheld] = {}
        self._by_memory = Marks[_Unheld]()
        self._made_in_forward = Marks[Place]()
        self._remade = defaultdict[Place, list[_Unheld]](list)
        self._waiting: set[int] | None = None  # the parameters of optimizers that exist, and may step later
        self._learning: set[int] = set()
        self._stepped = Marks[dict[int, Optimizer]]()  # who has used each gradient since the last backward pass
        self._doubled = Counter[int]()
        self._second_order = False
        self._place = Place()

    def after(self, call: Call, result: Any) -> None:
        self._second_order |= call.site.second
        for unheld in self._by_memory.on(call.written() if call.site.phase != "backward" else []):
            unheld.written = True

    def created(self, parameter: Tensor) -> None:
        if self.run.running:
            self._made_in_forward.set(parameter, stack.here())

    def after_backward(self, backward: BackwardPass) -> None:
        self._stepped = Marks()
        for leaf in backward.leaves:
            if id(leaf) in self.run.optimized or not self._is_parameter(leaf) or is_all_zero(leaf.grad):
                continue
            if id(leaf) not in self._seen:
                self._by_memory.set(leaf, unheld := _Unheld(leaf, checksum(leaf)))
                self._seen[id(leaf)] = unheld
                if place := self._made_in_forward.get(leaf):
                    self._remade[place].append(unheld)
            self._seen[id(leaf)].updates.add(self.run.updates)

    def _is_parameter(self, leaf: Tensor) -> bool:
        """A module's plain tensor was meant for one, unless the loss holds derivatives by it."""
        # See test_points_that_a_model_keeps_to_take_derivatives_at.
        if isinstance(leaf, nn.Parameter) or self._second_order:
            return isinstance(leaf, nn.Parameter)
        modules = (module for model in self.run.called.values() for module in model.modules())
        return any(leaf is value for module in modules for value in vars(module).values())

    def update(self, update: WeightUpdate) -> None:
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
        if self._waiting is None and any(len(unheld.updates) > 1 for unheld in self._seen.values()):
            alive = [thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer)]
            self._waiting = {id(p) for o in alive for group in vars(o).get("param_groups", ()) for p in group["params"]}

    def problems(self) -> Iterator[Problem]:
        self.need_optimizer()
        for key, count in self._doubled.items():
            if count >= ENOUGH:
                message = f"It was stepped twice on the same gradient in {counted(count, 'update')}."
                fix = "List each parameter once, in one optimizer: model.parameters() leaves out repeats."
                yield self.problem(self.run.optimized[key], self._place, message, fix)
        for place, made in self._remade.items():
            updates = {min(unheld.updates) for unheld in made if id(unheld.parameter) not in self.run.optimized}
            if len(updates) >= ENOUGH:
                message = f"In {len(updates)} updates this line made a new parameter, which took a gradient that no "
                fix = "Make parameters once, in __init__. A computed weight needs no nn.Parameter around it."
                yield self.problem(None, place, message + "optimizer used.", fix)
        left_out = [unheld.parameter for unheld in self._seen.values() if self._is_left_out(unheld)]
        for parameter in self.run.in_order(left_out):
            shape, seen = list(parameter.shape), counted(len(self._seen[id(parameter)].updates), "update")
            message = f"This tensor of shape {shape} had a gradient in {seen}, but no optimizer holds it."
            advice = self._fix(parameter)
            if advice is None:
                continue
            if (holder := self._holder_of_copy(parameter)) is not None:
                module, attribute = holder
                name = ".".join(filter(None, (self.run.name(module), attribute)))
                message += " The module holds the result of .to() on it, which is a plain tensor."
                advice = "Call .to() on the model, or on the tensor before it goes into nn.Parameter."
                yield Problem(self.kind, name, *self._place, message, advice)
            else:
                yield self.problem(parameter, self._place, message, advice)

    def _holder_of_copy(self, parameter: Tensor) -> tuple[nn.Module, str] | None:
        """Find the module and the attribute that hold `parameter.to(...)` in the parameter's place."""
        for model in self.run.called.values():
            for module in model.modules():
                for attribute, value in vars(module).items():
                    if isinstance(value, Tensor) and _is_copy_of(value, parameter):
                        return module, attribute
        return None

    def _is_left_out(self, unheld: _Unheld) -> bool:
        key = id(unheld.parameter)
        # See test_an_optimizer_that_has_not_begun.
        if len(unheld.updates) < ENOUGH or key in self.run.optimized or key in (self._waiting or ()):
            return False
        # See test_an_update_by_hand_that_is_still_too_small_to_show,
        # test_a_layer_that_is_updated_by_hand_beside_an_optimizer.
        return not unheld.written and checksum(unheld.parameter) == unheld.checksum

    def _fix(self, parameter: Tensor) -> str | None:
        """None where the parameter looks frozen on purpose."""
        if not self._learning:
            return "None of the optimizer's parameters had a gradient. Create it after the model is built."
        only_inputs = self._learning.isdisjoint(self.run.owners)  # as in style transfer
        holders = [model for model in self.run.called.values() if any(p is parameter for p in model.parameters())]
        is_owned = id(parameter) in self.run.owners
        # See test_the_input_is_what_is_optimized, test_a_perceptual_loss_in_eval_mode,
        # test_a_target_network_that_is_not_detached.
        if (is_owned and only_inputs) or self.run.is_in_eval_mode(parameter) or any(map(self._is_copy, holders)):
            return None
        if not isinstance(parameter, nn.Parameter):
            return "Make it an nn.Parameter, and call .to() on the model and not on the parameter."
        if is_owned and not holders:
            return (
                "This layer is not registered. Keep it in an nn.ModuleList or nn.ModuleDict, not in a list or a dict."
            )
        return "Create the optimizer with it, after replacing any layers. To freeze it, set requires_grad_(False)."

    def _is_copy(self, model: nn.Module) -> bool:
        """Whether a model began with the weights of one that is being trained, as a target network does."""

        def start(model: nn.Module) -> list[int]:
            return [self._seen[id(p)].checksum for p in model.parameters() if id(p) in self._seen]

        trained = [module for other in self.run.called.values() for module in other.modules()]
        return not self.run.trains(model) and any(start(m) == start(model) and self.run.trains(m) for m in trained)


def _is_copy_of(tensor: Tensor, parameter: Tensor) -> bool:
    if tensor.grad_fn is None or not tensor.grad_fn.name().startswith("ToCopyBackward"):
        return False
    return any(leaf is parameter for leaf in leaves_of(graph_of([tensor])))


class LrZero(Check):
    """Follows the highest rate of each optimizer, and the rate of each of its groups."""

    kind = "lr-zero"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._rates: dict[Optimizer, tuple[Place, list[float]]] = {}
        self._group_rates = defaultdict[tuple[Optimizer, int], list[float]](list)

    def update(self, update: WeightUpdate) -> None:
        optimizer = update.optimizer
        if optimizer is None or (rate := learning_rate(optimizer)) is None:
            return
        self._rates.setdefault(optimizer, (update.place, []))[1].append(rate)
        for number, group in enumerate(optimizer.param_groups):
            if group.get("lr") is not None and any(parameter.grad is not None for parameter in group["params"]):
                self._group_rates[optimizer, number].append(float(group["lr"]))

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self._rates:
            raise NotMade("no optimizer with a learning rate stepped")
        any_learns = any(any(rates) for _, rates in self._rates.values())
        for optimizer, (place, rates) in self._rates.items():
            name = type(optimizer).__name__
            if fall := _fall(rates):
                yield self.problem(None, place, f"{name}'s rate {fall}.", _MEND_THE_SCHEDULE)
            elif any(rates):
                yield from self._fallen_groups(optimizer, place)
            elif not any_learns and len(rates) >= ENOUGH:  # test_a_part_that_is_held_at_a_rate_of_zero
                message = f"{name}'s rate was 0 in all {len(rates)} updates."
                fix = "Set a rate above 0. If a schedule sets it, check its length, and that it is stepped."
                yield self.problem(None, place, message, fix)

    def _fallen_groups(self, optimizer: Optimizer, place: Place) -> Iterator[Problem]:
        for number, group in enumerate(optimizer.param_groups):
            rates = self._group_rates[optimizer, number]
            if not _is_switched_off(rates) and (fall := _fall(rates)):
                message = f"The rate of group {number} of {type(optimizer).__name__} {fall}, while others did not."
                yield self.problem(group["params"][0], place, message, _MEND_THE_SCHEDULE)


def _is_switched_off(rates: list[float]) -> bool:
    """Tell whether a rate was set to 0 at one stroke, which freezes a group (test_a_group_that_is_frozen_later)."""
    living = [rate for rate in rates if rate]
    return bool(living) and rates[-1] == 0 and living[-1] > 0.9 * max(living)


def _fall(rates: list[float]) -> str | None:
    """Describe a rate that fell below 1/10,000 of its peak, and stayed there for the last quarter of the updates."""
    if not any(rates):
        return None
    peak = max(rates)
    dead = next(count for count, rate in enumerate(reversed(rates)) if rate > 1e-4 * peak)
    if dead < max(ENOUGH, len(rates) / 4):  # test_a_schedule_that_ends_at_zero
        return None
    if rates[-1] > rates[-dead]:  # test_a_warm_up_that_begins_again
        return None
    fall = f"fell from {peak:.3g} to {rates[-dead]:.3g} by its update {len(rates) - dead + 1}"
    return f"{fall}, and was {rates[-1]:.3g} at update {len(rates)}"


def learning_rate(optimizer: Optimizer) -> float | None:
    """The highest rate of any group."""
    return max((float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None), default=None)
