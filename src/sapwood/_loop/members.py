"""The models, optimizers and scaler that a loop has been seen to use.

Nobody says what they are, so each is registered when an event first shows it. They are held weakly, since a script
deletes a model or an optimizer in order to have its memory.

A loop that trains a few models, such as a GAN, has them all in one `Training`. One that trains forty in turn, as
federated clients are, goes from one small `Training` to the next, so that a step costs the same as with four.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood._loop import naming
from sapwood._loop.index import parameters_of
from sapwood._loop.naming import NamedModel
from sapwood._loop.training import Training
from sapwood._loop.weak import WeakList, empty_optimizer

_MANY = 6
"""With this many models or optimizers, those that the present step has not used make room for a new one. CycleGAN has
four models, and soft actor-critic five."""


class _Team:
    """A `Training`, with what is asked of it at each event."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.optimizer_ids = set(map(id, training.optimizers))
        self.has_buffers: dict[int, bool] = {}
        """By id, for each module of the models."""
        for model in training.models:
            for module in model.modules():
                self.has_buffers[id(module)] = next(module.buffers(), None) is not None


class Members:
    """`training` is replaced whenever a member comes or goes. With `keeps_all`, none ever makes room for another."""

    def __init__(self, *, keeps_all: bool = False) -> None:
        self.on_deletion: Callable[[], None] | None = None
        """It is called when the script has deleted a member."""
        self._keeps_all = keeps_all
        self._team = _Team(Training((), (), names=()))
        self._used: set[int] = set()
        """The ids of the modules and optimizers that the present step has used."""
        self._teams: dict[int, _Team] = {}
        """By the id of a model or an optimizer, the team that it was last registered in."""
        self._names: dict[int, str] = {}
        self._refs: dict[int, weakref.ref[Any]] = {}
        self._without_parameters: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def training(self) -> Training:
        return self._team.training

    def has_buffers(self, module: nn.Module) -> bool:
        return self._team.has_buffers.get(id(module), False)

    def register_module(self, module: nn.Module, frame: FrameType) -> bool:
        """Take in a module that the loop calls, with its model. Return False if that has no parameters."""
        if id(module) not in self._team.has_buffers:
            if module in self._without_parameters:
                return False
            if not self._go_back_to_team_of(module):
                named = naming.model_around(module, frame)
                if next(named.model.parameters(), None) is None:
                    self._without_parameters.add(module)
                    return False
                # Its optimizers come with it, so that its first backward pass is not taken for an update by hand.
                self._add([named], naming.optimizers_of(named.model, frame))
        self._used.add(id(module))
        return True

    def register_optimizer(self, optimizer: Optimizer, frame: FrameType) -> None:
        """Take in an optimizer, with the models that hold its parameters."""
        if id(optimizer) not in self._team.optimizer_ids:
            if "param_groups" not in vars(optimizer):  # a wrapper, whose inner optimizer comes with its own events
                return
            if not self._go_back_to_team_of(optimizer):
                unknown = {id(parameter) for parameter in parameters_of(optimizer)}
                for model in self.training.models:
                    unknown.difference_update(map(id, model.parameters()))
                self._add(naming.models_with(unknown, frame), [optimizer])
        self._used.add(id(optimizer))

    def register_scaler(self, scaler: torch.amp.GradScaler) -> None:
        if self.training.scaler is not scaler:
            self._form_team(self._named_models(), self._optimizers(), scaler=scaler)

    def register_loose(self, tensors: Sequence[Tensor]) -> None:
        """Take in what a loop with no model and no optimizer trains."""
        if set(map(id, tensors)) != set(map(id, self.training.loose)):
            self._team = _Team(Training((), (), self.training.scaler, names=(), loose=tuple(tensors)))

    def end_step(self) -> None:
        self._used.clear()

    def _go_back_to_team_of(self, member: nn.Module | Optimizer) -> bool:
        """Take up the team that a step's first member was in before. Return False if there is none."""
        team = self._teams.get(id(member))
        if team is None or self._used or self._keeps_all:
            return False
        self._team = team
        return True

    def _add(self, new_models: list[NamedModel], new_optimizers: list[Optimizer]) -> None:
        models, optimizers = self._named_models(), self._optimizers()
        if max(len(models), len(optimizers)) >= _MANY and not self._keeps_all:
            models, optimizers = self._in_use(models, optimizers, new_optimizers)
        for new in new_models:
            inside = set(map(id, new.model.modules()))
            models = [named for named in models if id(named.model) not in inside]
            name = self._names.get(id(new.model), new.name)
            models.append(NamedModel(_free_name(name, [named.name for named in models]), new.model))
        for optimizer in new_optimizers:
            if all(optimizer is not other for other in optimizers):
                # A new optimizer for the same parameters takes the place of the older one.
                optimizers = [other for other in optimizers if _parameter_ids(other) != _parameter_ids(optimizer)]
                optimizers.append(optimizer)
        self._form_team(models, optimizers, scaler=self.training.scaler)

    def _in_use(
        self, models: list[NamedModel], optimizers: list[Optimizer], new_optimizers: list[Optimizer]
    ) -> tuple[list[NamedModel], list[Optimizer]]:
        """Keep the members that the present step has used, with the models and optimizers that go with those."""
        used_optimizers = [optimizer for optimizer in optimizers if id(optimizer) in self._used]
        trained = set().union(*map(_parameter_ids, [*used_optimizers, *new_optimizers]))
        kept = []
        for named in models:
            is_called = not self._used.isdisjoint(map(id, named.model.modules()))
            if is_called or not trained.isdisjoint(map(id, named.model.parameters())):
                kept.append(named)
        held = trained | {id(parameter) for named in kept for parameter in named.model.parameters()}
        return kept, [optimizer for optimizer in optimizers if not held.isdisjoint(_parameter_ids(optimizer))]

    def _form_team(
        self, models: list[NamedModel], optimizers: list[Optimizer], scaler: torch.amp.GradScaler | None
    ) -> None:
        training = Training(
            WeakList([named.model for named in models], nn.Module),
            WeakList(optimizers, empty_optimizer),
            scaler,
            names=tuple(named.name for named in models),
        )
        self._team = _Team(training)
        for name, model in models:
            self._names[id(model)] = name
        for member in (*(named.model for named in models), *optimizers):
            key = id(member)
            self._teams[key] = self._team
            if key not in self._refs:
                self._refs[key] = weakref.ref(member, _deletion_callback(self, key))

    def note_deletion(self, key: int) -> None:
        """Drop the member with this id from every team. Python calls this at any point, so it runs no torch code."""
        self._refs.pop(key, None)
        self._names.pop(key, None)
        for member, team in list(self._teams.items()):
            if member == key or key in team.optimizer_ids or key in team.has_buffers:
                self._teams.pop(member, None)
        if key in self._team.optimizer_ids or key in self._team.has_buffers:
            models, optimizers = self._named_models(), self._optimizers()
            self._form_team(models, optimizers, scaler=self.training.scaler if optimizers else None)
        if self.on_deletion is not None:
            self.on_deletion()

    def _named_models(self) -> list[NamedModel]:
        """List the team's models that are alive. One that is gone has a stand-in, which was never registered."""
        named = map(NamedModel, self.training.names or (), self.training.models)
        return [each for each in named if self._is_alive(each.model)]

    def _optimizers(self) -> list[Optimizer]:
        return list(filter(self._is_alive, self.training.optimizers))

    def _is_alive(self, member: object) -> bool:
        ref = self._refs.get(id(member))
        return ref is not None and ref() is member


def _deletion_callback(members: Members, key: int) -> Callable[[object], None]:
    """Make the callback of a member's weak reference. It holds `members` weakly too, so that no cycle forms."""
    members_ref = weakref.ref(members)

    def callback(_: object) -> None:
        if (alive := members_ref()) is not None:
            alive.note_deletion(key)

    return callback


def _free_name(name: str, taken: list[str]) -> str:
    numbered = (f"{name}_{count}" for count in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, parameters_of(optimizer)))
