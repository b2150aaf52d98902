"""Turns a call's arguments into a form that keeps nothing large alive, and back again for a replay.

`model({"x": x}, scale=2)` is recorded as `(Borrowed(model), {"x": Slot(x)})` and `{"scale": 2}`.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood.guard.step.discovery import attributes, tensors_near
from sapwood.tree.nodes import ATOMS, open_node
from sapwood.tree.walk import Spec, flatten
from sapwood.watching.tape.borrowed import Borrowed, BorrowedModules
from sapwood.watching.tape.entries import CONSTANTS, DEEPEST_OBJECT, Entry, is_plain_object, tensors_of
from sapwood.watching.tape.keeper import LARGEST_COPY, Keeper, memory_of
from sapwood.watching.tape.slots import Slot, nothing

_LONG_LIST = 1024
"""A list of so many numbers is data, and counts as memory (`test_a_raw_list_is_freed`)."""
_BYTES_OF_A_NUMBER = 32
"""Those of a Python float and of its place in a list."""


@dataclass(frozen=True, slots=True)
class _Container:
    """A container other than a plain tuple, list or dict."""

    leaves: list[Any]
    spec: Spec


@dataclass(frozen=True, slots=True)
class _Instance:
    """An object that holds tensors in its attributes, as a distribution or a cache does."""

    cls: type
    attributes: dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Partial:
    """A bound method or a `functools.partial`, which is `cls(*parts, **keywords)`."""

    cls: type
    parts: list[Any]
    keywords: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Whole:
    """A large argument that a replay is given as it is, for as long as the keeper or the script has it."""

    slot: Slot


class Encoder:
    """Encodes arguments. `slot_of(value, entry)` gives the slot of a tensor or an array, and adds it to the inputs."""

    def __init__(self, slot_of: Callable[[Any, Entry], Slot], keeper: Keeper) -> None:
        self._slot_of = slot_of
        self._keeper = keeper
        self._modules = BorrowedModules()

    def each(self, values: Iterable[Any], entry: Entry, depth: int = 0) -> list[Any]:
        """Encode each of the `values` that `entry` is given. `depth` counts the objects that they lie in."""
        encoded = []
        for value in values:
            kind = type(value)
            if kind in CONSTANTS:
                encoded.append(value)
            elif kind is Tensor:
                encoded.append(self._slot_of(value, entry))
            elif kind is tuple:
                encoded.append(tuple(self.each(value, entry, depth)))
            elif isinstance(value, nn.Module):
                encoded.append(self._modules.of(value))
            else:
                encoded.append(self._other(value, entry, depth))
        return encoded

    def by_name(self, values: dict[Any, Any], entry: Entry, depth: int = 0) -> dict[Any, Any]:
        """Encode the values of a dict."""
        return dict(zip(values, self.each(values.values(), entry, depth), strict=True))

    def _other(self, value: Any, entry: Entry, depth: int) -> Any:
        kind = type(value)
        if kind is list:
            return self._list(value, entry, depth)
        if kind is dict:
            return self.by_name(value, entry, depth)
        if kind is nn.Parameter or isinstance(value, Optimizer | nn.Parameter):  # the first test is much the faster
            return Borrowed(value)
        if isinstance(value, Tensor):
            return self._slot_of(value, entry)
        if isinstance(value, np.ndarray):
            if value.size > 1 and value.dtype.kind in "biufc":
                return self._slot_of(value, entry)
            return value.copy()
        if kind is torch.Generator:
            return value.clone_state()
        if kind is MethodType and isinstance(value.__self__, nn.Module | Optimizer):
            return _Partial(kind, self.each((value.__func__, value.__self__), entry, depth), {})
        if kind is functools.partial:
            parts = self.each((value.func, *value.args), entry, depth)
            return _Partial(kind, parts, self.by_name(value.keywords, entry, depth))
        if kind in ATOMS:
            return value
        if open_node(value) is not None:
            leaves, spec = flatten(value, sort=False)
            return _Container(self.each(leaves, entry, depth), spec)
        if depth < DEEPEST_OBJECT and is_plain_object(value):
            has_tensors = next(tensors_of(value, depth), None) is not None
            if has_tensors or _has_a_model(value):
                return _Instance(kind, self.by_name(vars(value), entry, depth + 1))
        return self._closed_object(value, entry)

    def _list(self, values: list[Any], entry: Entry, depth: int) -> Any:
        count = _count_numbers(values)
        if count < _LONG_LIST:
            return self.each(values, entry, depth)
        slot = Slot(nothing, is_input=True)
        size = count * _BYTES_OF_A_NUMBER
        if size <= LARGEST_COPY:
            self._keeper.keep_object(slot, self.each(values, entry, depth), size)
        entry.objects = (*entry.objects, slot)
        return Whole(slot)

    def _closed_object(self, value: Any, entry: Entry) -> Any:
        """Encode an object that cannot be rebuilt. One that holds tensors, as a batch of graphs does, is counted."""
        if not type(value).__weakrefoffset__:
            return value
        if not callable(value) and _has_a_model(value):  # a trainer, say
            return Borrowed(value)
        memories = {memory_of(tensor) for _, tensor in tensors_near("", value)}
        if not memories:
            return value
        slot = Slot(weakref.ref(value), is_input=True)
        self._keeper.keep_object(slot, value, sum(memory.size for memory in memories))
        entry.objects = (*entry.objects, slot)
        return Whole(slot)


def decoded(value: Any, values: dict[Slot, Any]) -> Any:
    """Rebuild an encoded argument, with the `values` of its slots."""
    kind = type(value)
    if kind is Slot:
        return values[value]
    if kind is tuple or kind is list:
        return kind([decoded(item, values) for item in value])
    if kind is dict:
        return {key: decoded(item, values) for key, item in value.items()}
    if isinstance(value, Borrowed):
        return value()
    if kind is Whole:
        return decoded(value.slot.first_value(), values)
    if kind is _Partial:
        return value.cls(*decoded(value.parts, values), **decoded(value.keywords, values))
    if kind is _Container:
        return value.spec.unflatten(decoded(value.leaves, values))
    if kind is _Instance:
        rebuilt = object.__new__(value.cls)
        vars(rebuilt).update(decoded(value.attributes, values))
        return rebuilt
    if kind is torch.Generator:
        return value.clone_state()
    return value


def leaves_given(entry: Entry) -> Iterator[Any]:
    """Yield all that a call was given: slots, borrowed and whole objects, and plain values."""
    return _leaves((entry.encoded_args, entry.encoded_kwargs))


def _leaves(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind is tuple or kind is list:
        for item in value:
            yield from _leaves(item)
    elif kind is dict:
        yield from _leaves(list(value.values()))
    elif kind is _Partial:
        yield from _leaves((value.parts, value.keywords))
    elif kind is _Container:
        yield from _leaves(value.leaves)
    elif kind is _Instance:
        yield from _leaves(value.attributes)
    else:
        yield value


def _has_a_model(value: Any) -> bool:
    return any(isinstance(each, nn.Module | Optimizer) for each in attributes(value).values())


def _count_numbers(values: list[Any]) -> int:
    """Estimate how many numbers a nested list has, from its first items. A list of anything else gives 0."""
    count = 1
    first: Any = values
    for _ in range(8):  # a list may hold itself
        if type(first) not in (list, tuple) or not first:
            break
        count *= len(first)
        first = first[0]
    return count if isinstance(first, int | float | np.number) else 0
