"""Puts back what running a model does to its modules' plain Python attributes."""

import contextlib
import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = (dict, OrderedDict, defaultdict, Counter, list, deque, set)
_DEEPEST = 3
"""How far into containers the copies go. A dict of lists of losses is two deep."""
_MOST_ITEMS = 10_000
"""The items of a longer container, such as a vocabulary, are not looked into."""
_SMALL_ARRAY_BYTES = 1 << 20


@contextlib.contextmanager
def attributes_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what a block does to the modules' counters, flags, containers, small arrays and random generators."""
    undoings: list[Callable[[], object]] = []
    seen: set[int] = set()
    for module in modules:
        _keep(vars(module), 0, seen, undoings)
    try:
        yield
    finally:
        for undo in undoings:
            undo()


def _keep(value: Any, depth: int, seen: set[int], undoings: list[Callable[[], object]]) -> None:
    """Add to `undoings` what puts `value`, and all that it holds, back as it is now."""
    if id(value) in seen:
        return
    if (undo := _undoing(value)) is None:
        return
    seen.add(id(value))
    undoings.append(undo)
    if type(value) in _CONTAINERS and depth < _DEEPEST and len(value) <= _MOST_ITEMS:
        for item in list(value.values() if isinstance(value, dict) else value):
            _keep(item, depth + 1, seen, undoings)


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
    if _items(live) == _items(saved):
        return
    live.clear()
    if isinstance(live, dict):
        for key, item in saved.items():
            live[key] = item
    elif isinstance(live, set):
        live.update(saved)
    else:
        live.extend(saved)


def _items(container: Any) -> list[int]:
    keys = list(map(id, container))
    return keys + list(map(id, container.values())) if isinstance(container, dict) else keys
