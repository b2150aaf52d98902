"""What is kept when a step begins, so that it can be undone and run again: all but the weights."""

from collections import deque
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _random, _torch, tree
from sapwood._finite import exact
from sapwood._state import objects as states
from sapwood.guard.census import Census
from sapwood.guard.subject import Subject, holds_tensors

_CHANGEABLE = {Tensor, list, deque}
"""The types of a module's attributes that a step may change in place."""


def put_back(tensor: Tensor, saved: Tensor) -> None:
    """Give `tensor` the values of `saved`, in its own memory where possible, and unseen by autograd."""
    tensor, saved = _torch.local(tensor), _torch.local(saved)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout is not torch.strided or tensor.shape != saved.shape or tensor.dtype != saved.dtype:
            tensor.data = saved.clone()
        elif 0 not in tensor.stride() or tensor.is_contiguous():  # nothing can have written to an expanded tensor
            tensor.data.copy_(saved)


class Moment:
    """The random state, the buffers, the modules' other tensors, the scaler and the user's `state` at one time.

    A module or an optimizer given as `state` is as large as the weights. Only a `whole` moment copies all of it.
    """

    def __init__(self, subject: Subject, census: Census, *, whole: bool = False) -> None:
        self.subject = subject
        self.random = _random.capture()
        self.scaler = subject.scaler and subject.scaler.state_dict()
        self.objects = subject.state
        self.state_buffers: list[tuple[Tensor, Tensor]] = []
        if whole:
            self.objects = subject.state | {f"scheduler {index}": s for index, s in enumerate(subject.schedulers)}
        elif subject.state:
            self.objects = {k: v for k, v in subject.state.items() if not isinstance(v, nn.Module | Optimizer)}
            others = [b for v in subject.state.values() if isinstance(v, nn.Module) for b in v.buffers()]
            self.state_buffers = _copied(others)
        self.state = states.capture(self.objects, copy=True) if self.objects else {}
        self.census = census
        self.trained = [parameter.requires_grad for parameter in census.parameters]
        self.attributes = [*map(dict.copy, census.attributes)]
        self.buffer_tables = [dict(table.items()) if table else {} for table in census.buffer_tables]
        self.lists: list[tuple[Any, list[Any]]] = []
        tensors = census.buffers()
        if not _CHANGEABLE.isdisjoint(map(type, chain(*map(dict.values, self.attributes)))):
            values = [v for v in chain(*map(dict.values, self.attributes)) if type(v) in _CHANGEABLE]
            tensors += [v for v in values if type(v) is Tensor and not v.requires_grad]
            self.lists = [(v, list(v)) for v in values if type(v) is not Tensor]
        self.tensors = _copied(tensors) if tensors else []

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        """The values that buffers had, by their module's id and their name."""
        saved = {id(tensor): values for tensor, values in self.tensors}
        return {
            (id(module), name): saved[id(buffer)]
            for module, buffers in zip(self.census.modules, self.buffer_tables, strict=True)
            for name, buffer in buffers.items()
            if id(buffer) in saved
        }

    def undo(self) -> None:
        """Put back what a failed step may have poisoned. Random state, and `state` that is finite, go on from here."""
        self._put_back()
        now = states.capture(self.objects)
        poisoned = [name for name in now if _count_non_finite(now[name]) > _count_non_finite(self.state[name])]
        states.restore({name: self.objects[name] for name in poisoned}, self.state)
        for buffer, saved in self.state_buffers:
            if _count_non_finite(buffer) > _count_non_finite(saved):
                put_back(buffer, saved)

    def restore(self) -> None:
        """Put back everything."""
        self._put_back()
        states.restore(self.objects, self.state)
        _random.restore(self.random)

    def _put_back(self) -> None:
        for module, attributes, buffers in zip(self.census.modules, self.attributes, self.buffer_tables, strict=True):
            _rebind(module, attributes, buffers)
        for live, items in self.lists:
            if holds_tensors(items) or holds_tensors(live) or _count_non_finite(live) > _count_non_finite(items):
                live.clear()
                live.extend(items)
        for tensor, saved in self.tensors:
            put_back(tensor, saved)
        # A step that is cut short does not unfreeze what it froze.
        for parameter, trained in zip(self.census.parameters, self.trained, strict=True):
            if parameter.requires_grad != trained:
                parameter.requires_grad_(trained)
        if self.subject.scaler is not None:
            if self.scaler:
                self.subject.scaler.load_state_dict(self.scaler)
            _torch.forget_overflow(self.subject.scaler, self.subject.optimizers)


def _copied(tensors: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    return [(t, t.detach().clone()) for t in tensors if not nn.parameter.is_lazy(t)]


def _rebind(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Point the module's tensors at what they were. Its numbers, which may be counters, stay unless they are spoilt."""
    changes = []
    for old, table in (attributes, vars(module)), (buffers, _torch.members(module)[2]):
        new = dict(table.items())
        changes += [(old, table, name, old.get(name), new.get(name)) for name in old | new]
    changes = [change for change in changes if change[3] is not change[4]]
    # A cache that grew has its length in a plain number, and the two must go back together.
    regrown = any(getattr(was, "shape", None) != getattr(now, "shape", None) for *_, was, now in changes)
    for old, table, name, was, now in changes:
        number = isinstance(was, int | float) or isinstance(now, int | float)
        if holds_tensors(was) or holds_tensors(now) or (number and regrown) or exact.is_non_finite_number(now):
            if name in old:
                table[name] = was
            else:
                del table[name]
    if "training" in attributes:  # a compiled wrapper has none of its own
        module.training = attributes["training"]


def _count_non_finite(state: Any) -> int:
    leaves = tree.leaves(state)
    found = exact.find([leaf for leaf in leaves if isinstance(leaf, Tensor)])
    return sum(map(bool, found)) + sum(map(exact.is_non_finite_number, leaves))
