"""Puts back what running a model does to plain Python state: its modules' attributes, and what its code refers to.

A replay runs `forward` again, in a run that may go on. A counter there must not count twice, and a hook that collects
features into a list must not leave a second set.
"""

import contextlib
import copy
import functools
import inspect
import random
import sys
import sysconfig
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, deque, set)
_PLAIN = (bool, int, float, str, type(None), torch.Tensor)
_DEEPEST = 4
"""How far references are followed. A module's table of hooks, a hook, the dict in its closure and a list in that are
four."""
_MOST_ITEMS = 10_000
"""The items of a longer container, such as a vocabulary, are not looked into."""
_SMALL_ARRAY_BYTES = 1 << 20
_STDLIB = sysconfig.get_path("stdlib")


@contextlib.contextmanager
def attributes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what a block does to the counters, flags, containers, small arrays and random generators of `modules`."""
    kept = _Kept()
    for module in modules:
        kept.add(vars(module), 0)
        kept.add(type(module), 0)
    try:
        yield
    finally:
        for undo in kept.undoings:
            undo()


class _Kept:
    """Collects what puts each value back as it is now."""

    def __init__(self) -> None:
        self.undoings: list[Callable[[], object]] = []
        self._seen: dict[int, Any] = {}

    def add(self, value: Any, depth: int) -> None:
        if depth > _DEEPEST or type(value) in _PLAIN or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if (undo := _undoing(value)) is not None:
            self.undoings.append(undo)
        for held in self._held_by(value):
            self.add(held, depth + 1)

    def _held_by(self, value: Any) -> list[Any]:
        """List what `value` leads to. Of code and of objects, only the script's own are followed."""
        kind = type(value)
        if kind in _CONTAINERS:
            items = value.values() if isinstance(value, dict) else value
            return list(items) if len(value) <= _MOST_ITEMS else []
        if kind is types.MethodType:
            return [value.__func__, value.__self__]
        if kind is functools.partial:
            return [value.func, *value.args, *value.keywords.values()]
        if kind is types.FunctionType:
            return self._variables_of(value) if _is_the_scripts(value.__module__) else []
        if issubclass(kind, type):
            return [held for base in value.__mro__ if _is_the_scripts(base.__module__) for held in self._of_class(base)]
        is_plain_object = kind is types.SimpleNamespace or _is_the_scripts(kind.__module__)
        if is_plain_object and not issubclass(kind, nn.Module | torch.Tensor | torch.optim.Optimizer):
            has_dict = inspect.getattr_static(value, "__dict__", None) is not None  # which asks no `__getattr__`
            return [vars(value), kind] if has_dict else [kind]
        return []

    def _of_class(self, cls: type) -> list[Any]:
        members = {name: member for name, member in vars(cls).items() if name == "__call__" or name[:2] != "__"}
        for name, member in members.items():
            if type(member) in _PLAIN:
                self.undoings.append(functools.partial(_set_if_changed, cls, name, member))
        return list(members.values())

    def _variables_of(self, function: types.FunctionType) -> list[Any]:
        """List the values in a function's closure and of the globals that it names, and keep their bindings."""
        values = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is still empty
                values.append(cell.cell_contents)
                self.undoings.append(functools.partial(_set_if_changed, cell, "cell_contents", cell.cell_contents))
        names = function.__globals__
        for name in function.__code__.co_names:
            if name in names:
                values.append(names[name])
                self.undoings.append(functools.partial(names.__setitem__, name, names[name]))
        return values


def _is_the_scripts(module_name: str | None) -> bool:
    """Tell the user's own code from that of an installed package, whose caches are its own business."""
    if not isinstance(module_name, str) or module_name.partition(".")[0] in ("sapwood", "builtins"):
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name not in sys.modules or module_name == "__main__"
    return "-packages" not in file and not file.startswith(_STDLIB)


def _set_if_changed(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name, None) is not value:
        setattr(owner, name, value)


def _undoing(value: Any) -> Callable[[], object] | None:
    kind = type(value)
    saved: Any
    if kind in _CONTAINERS:
        saved = copy.copy(value)
        return lambda: _refill(value, saved)
    if kind is np.ndarray and value.flags.writeable and value.nbytes <= _SMALL_ARRAY_BYTES:
        saved = value.copy()
        return lambda: np.copyto(value, saved)
    if kind is random.Random:
        saved = value.getstate()
        return lambda: value.setstate(saved)
    if kind is torch.Generator or kind is np.random.RandomState:
        saved = value.get_state()
        return lambda: value.set_state(saved)
    if kind is np.random.Generator:
        saved = value.bit_generator.state
        return lambda: setattr(value.bit_generator, "state", saved)
    return None


def _refill(live: Any, saved: Any) -> None:
    """Give a container its earlier items. One that has not changed is left alone, since torch may be iterating it."""
    if _ids_in(live) == _ids_in(saved):
        return
    live.clear()
    if isinstance(live, dict):
        for key, item in saved.items():
            live[key] = item
    elif isinstance(live, set):
        live.update(saved)
    else:
        live.extend(saved)


def _ids_in(container: Any) -> list[int]:
    keys = list(map(id, container))
    return keys + list(map(id, container.values())) if isinstance(container, dict) else keys
