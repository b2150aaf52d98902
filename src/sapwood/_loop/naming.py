"""Finds the model that a module or an optimizer belongs to, and what the user calls it, in the stack's variables."""

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from sapwood import _signals, _torch
from sapwood._loop.index import parameters_of
from sapwood._loop.training import innermost
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users

_MOST_ITEMS = 256
"""How far into a list, a dict or an object models are looked for. A list of samples may have millions of items."""


class NamedModel(NamedTuple):
    name: str
    model: nn.Module


def model_around(module: nn.Module, frame: FrameType) -> NamedModel:
    """Find the largest model on the stack that has `module` in it. Failing that, `module` is a model by itself."""
    holders = _models(frame, lambda model: any(each is module for each in model.modules()))
    return max(holders, key=_preference, default=NamedModel(_class_name(module), module))


def models_with(parameter_ids: set[int], frame: FrameType) -> list[NamedModel]:
    """Find the models on the stack that hold these parameters between them, the largest first."""
    found = []
    left = set(parameter_ids)
    while left:
        holders = _models(frame, lambda model: not left.isdisjoint(map(id, model.parameters())))
        if not holders:
            break
        found.append(best := max(holders, key=_preference))
        left.difference_update(map(id, best.model.parameters()))
    return found


def optimizers_of(model: nn.Module, frame: FrameType) -> list[Optimizer]:
    """Find the optimizers on the stack that train a parameter of `model`."""
    owned = {id(parameter) for parameter in model.parameters()}
    found = {}
    for _, value in _variables(frame):
        if isinstance(value, Optimizer):
            optimizer = innermost(value)
            if "param_groups" in vars(optimizer) and not owned.isdisjoint(map(id, parameters_of(optimizer))):
                found[id(optimizer)] = optimizer
    return list(found.values())


def _preference(named: NamedModel) -> tuple[int, bool]:
    """Sort key: the largest model first, then a variable's name over a class's name."""
    size = sum(1 for _ in named.model.modules())
    return size, named.name != _class_name(named.model)


def _class_name(model: nn.Module) -> str:
    return type(_torch.unwrap(model)).__name__


def _models(frame: FrameType, is_wanted: Callable[[nn.Module], bool]) -> list[NamedModel]:
    """List the wanted models under each of their names, those of the outermost frames first."""
    found = []
    answers: dict[int, bool] = {}
    for name, value in _variables(frame):
        if not isinstance(value, nn.Module) or "_modules" not in vars(value):  # its `__init__` may still be running
            continue
        if id(value) not in answers:
            answers[id(value)] = is_wanted(value)
        if answers[id(value)]:
            found.append(NamedModel(_class_name(value) if name == "self" else name, value))
    return found[::-1]


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Go through the models and optimizers in the variables of the user's frames, and in what each holds directly."""
    for each, _ in traceback.walk_stack(frame):
        if not is_users(each.f_code):
            continue
        for name, value in variables_of(each).items():
            if name.startswith("_"):  # a notebook's history, for one
                continue
            candidates = [(name, value)]
            with _signals.errors_ignored():  # a proxy may raise at any question
                candidates += itertools.islice(_items_in(name, value), _MOST_ITEMS)
            for key, candidate in candidates:
                if issubclass(type(candidate), nn.Module | Optimizer):
                    yield str(key), candidate


def _items_in(name: str, value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, list | tuple):
        return ((f"{name}_{position}", item) for position, item in enumerate(value))
    if issubclass(kind, nn.Module | type | type(traceback)):
        return ()
    attributes: dict[str, Any] = getattr(value, "__dict__", {})
    return attributes.items()
