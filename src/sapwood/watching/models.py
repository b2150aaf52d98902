"""Finds the model that a module or an optimizer belongs to, and what the user calls it, in the stack's variables."""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._loop.index import parameters_of
from sapwood._loop.training import Training, innermost
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users
from sapwood.guard.step.discovery import attributes

_MOST_ITEMS = 64
_MOST_OPTIMIZERS = 16


def adopt_module(training: Training, module: nn.Module, frame: FrameType) -> bool:
    """Add the largest model on the stack that has `module` in it, if that has parameters."""
    holders = _models(frame, lambda model: any(each is module for each in model.modules()))
    name, model = max(holders, key=_size, default=(type(_torch.unwrap(module)).__name__, module))
    if next(model.parameters(), None) is None:
        return False
    _add(training, name, model)
    owned = {id(parameter) for parameter in model.parameters()}
    for _, value in _variables(frame):  # so that the first backward pass is not taken for one with an update by hand
        if isinstance(value, Optimizer) and not owned.isdisjoint(map(id, parameters_of(innermost(value)))):
            _add_optimizer(training, innermost(value))
    return True


def adopt_optimizer(training: Training, optimizer: Optimizer, frame: FrameType) -> None:
    """Add an optimizer, and the models that have those of its parameters which no known model has."""
    _add_optimizer(training, optimizer)
    unknown = {id(parameter) for parameter in parameters_of(optimizer)}
    while unknown := unknown - {id(parameter) for model in training.models for parameter in model.parameters()}:
        holders = _models(frame, lambda model: not unknown.isdisjoint(map(id, model.parameters())))
        if not holders:
            break
        _add(training, *max(holders, key=_size))


def is_redirected(module: nn.Module) -> bool:
    """Whether the `forward` of this model, or of the one in this DDP, has been set to another function.

    Under DDP, Lightning runs `training_step` so, for one call. That is part of the loop, and cannot be called again.
    """
    forward = vars(module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module).get("forward")
    return inspect.isfunction(forward) and not hasattr(forward, "__wrapped__")


def keep_models(training: Training, keeps: Callable[[nn.Module], bool]) -> None:
    kept = [(name, model) for name, model in zip(training.names or [], training.models, strict=True) if keeps(model)]
    training.names, training.models[:] = [name for name, _ in kept], [model for _, model in kept]


def _add(training: Training, name: str, model: nn.Module) -> None:
    inside = {id(module) for module in model.modules()}
    keep_models(training, lambda other: id(other) not in inside)
    names = training.names or []
    free = next(n for count in itertools.count(1) if (n := name if count == 1 else f"{name}_{count}") not in names)
    training.names = [*names, free]
    training.models.append(model)


def _add_optimizer(training: Training, optimizer: Optimizer) -> None:
    """One for the same parameters takes the place of the older, whose state is then free to go."""
    own = {id(parameter) for parameter in parameters_of(optimizer)}
    others = [other for other in training.optimizers if {id(p) for p in parameters_of(other)} != own]
    training.optimizers[:] = [*others[1 - _MOST_OPTIMIZERS :], optimizer]


def _size(named: tuple[str, nn.Module]) -> tuple[int, bool]:
    """Of several names for one model, `self` says the least."""
    return sum(1 for _ in named[1].modules()), named[0] != type(_torch.unwrap(named[1])).__name__


def _models(frame: FrameType, wanted: Callable[[nn.Module], bool]) -> list[tuple[str, nn.Module]]:
    """The outermost frames' names come first."""
    found = [(name, value) for name, value in _variables(frame) if isinstance(value, nn.Module)]
    built = {id(model): model for _, model in found if "_modules" in vars(model)}
    chosen = {key for key, model in built.items() if wanted(model)}
    return [(type(_torch.unwrap(m)).__name__ if n == "self" else n, m) for n, m in reversed(found) if id(m) in chosen]


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """The variables of the user's frames, and what each holds directly."""
    for each, _ in traceback.walk_stack(frame):
        for name, value in variables_of(each).items() if is_users(each.f_code) else ():
            if name.startswith("_"):  # a notebook's history, for one
                continue
            yield name, value
            inside: Any = ()
            with contextlib.suppress(Exception):  # a proxy may raise at any question
                if isinstance(value, dict):
                    inside = value.items()
                elif isinstance(value, list | tuple):
                    inside = ((f"{name}_{position}", item) for position, item in enumerate(value))
                elif not isinstance(value, nn.Module):
                    inside = attributes(value).items()
                inside = [
                    (str(k), v)
                    for k, v in itertools.islice(inside, 4 * _MOST_ITEMS)
                    if isinstance(v, nn.Module | Optimizer)
                ]
                yield from inside
