"""What is kept of a step's beginning, so that the step can be undone and run again."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _random, _torch, tree
from sapwood._finite import exact
from sapwood._loop.index import ModelIndex, parameters_of
from sapwood._loop.training import Training, holds_tensors
from sapwood._state import objects as states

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


class StartState:
    """The random state, the modules' buffers and flags, the scaler, the user's `state` and a few `parameters`.

    A module or an optimizer given as `state` is as large as the weights, so only a module's buffers are kept.
    """

    def __init__(self, training: Training, index: ModelIndex, parameters: Sequence[Tensor] = ()) -> None:
        self.training = training
        self.random = _random.capture(index.accelerators)
        self.scaler = training.scaler and _torch.scaler_state(training.scaler)
        self.parameters = _copied(parameters)
        self._modules = [_ModuleState(index)]
        self._objects: dict[str, Any] = {}
        self._other_buffers: list[tuple[Tensor, Tensor]] = []
        for name, value in training.state.items():
            if isinstance(value, nn.Module):
                self._other_buffers += _copied([*value.buffers()])
            elif not isinstance(value, Optimizer):
                self._objects[name] = value
        self._state = states.capture(self._objects, copy=True) if self._objects else {}

    def include(self, index: ModelIndex, parameters: Sequence[Tensor]) -> None:
        """Keep the state of models, or of a scaler, that were found only after the step began."""
        self._modules.insert(0, _ModuleState(index))  # what was kept earlier is put back later, and so prevails
        self.parameters += _copied([p for p in parameters if all(p is not other for other, _ in self.parameters)])
        self.scaler = self.scaler or (self.training.scaler and _torch.scaler_state(self.training.scaler))

    def release(self, updated: Collection[int]) -> None:
        """Forget the parameters that an optimizer has updated, by id. They could not go back without its state."""
        self.parameters = [pair for pair in self.parameters if id(pair[0]) not in updated]

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        """The values that buffers had, by their module's id and their name."""
        return {key: values for part in self._modules for key, values in part.buffers().items()}

    def undo(self, *, flags: bool, parameters: bool) -> None:
        """Put back what a failed step may have poisoned. Random state, and `state` that is finite, go on from here.

        A step that was cut short has not thawed what it froze, so its `flags` go back too.
        """
        self._put_back(flags, parameters)
        now = states.capture(self._objects)
        poisoned = [name for name in now if _count_non_finite(now[name]) > _count_non_finite(self._state[name])]
        states.restore({name: self._objects[name] for name in poisoned}, self._state)
        for buffer, saved in self._other_buffers:
            if _count_non_finite(buffer) > _count_non_finite(saved):
                put_back(buffer, saved)

    def restore(self) -> None:
        """Put back everything."""
        self._put_back(True, True)
        states.restore(self._objects, self._state)
        _random.restore(self.random)

    def _put_back(self, flags: bool, parameters: bool) -> None:
        for part in self._modules:
            part.restore(flags, parameters)
        for parameter, saved in self.parameters if parameters else ():
            put_back(parameter, saved)
        if self.training.scaler is not None and self.scaler:
            _torch.set_scaler_state(self.training.scaler, self.scaler)
            for optimizer in self.training.optimizers:  # what a `scaler.step` that was cut short leaves behind
                for name in ("grad_scale", "found_inf"):
                    vars(optimizer).pop(name, None)


class _ModuleState:
    """All of the modules but the values of their parameters."""

    def __init__(self, index: ModelIndex) -> None:
        self.index = index
        self.trained = [parameter.requires_grad for parameter in index.parameters]
        self.attributes = [*map(dict.copy, index.attributes)]
        self.buffer_tables: list[dict[str, Any]] = [{}] * len(index.modules)
        self.lists: list[tuple[Any, list[Any]]] = []
        tensors = []
        if any(index.buffer_tables):
            self.buffer_tables = [dict(table.items()) if table else {} for table in index.buffer_tables]
            tensors = index.buffers()
        if not _CHANGEABLE.isdisjoint(map(type, chain(*map(dict.values, self.attributes)))):
            values = [v for v in chain(*map(dict.values, self.attributes)) if type(v) in _CHANGEABLE]
            tensors += [v for v in values if type(v) is Tensor and not v.requires_grad]
            self.lists = [(v, list(v)) for v in values if type(v) is not Tensor]
        self.tensors = _copied(tensors)

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        saved = {id(tensor): values for tensor, values in self.tensors}
        return {
            (id(module), name): saved[id(buffer)]
            for module, buffers in zip(self.index.modules, self.buffer_tables, strict=True)
            for name, buffer in buffers.items()
            if id(buffer) in saved
        }

    def restore(self, flags: bool, parameters: bool) -> None:
        for module, attributes, buffers in zip(self.index.modules, self.attributes, self.buffer_tables, strict=True):
            _rebind(module, attributes, buffers)
            if flags and "training" in attributes:  # a compiled wrapper has none of its own
                module.training = attributes["training"]
        for live, items in self.lists:
            if holds_tensors(items) or holds_tensors(live) or _count_non_finite(live) > _count_non_finite(items):
                live.clear()
                live.extend(items)
        for tensor, saved in self.tensors:
            put_back(tensor, saved)
        for table, own in self.index.parameter_tables if parameters and not self.index.sharded else ():
            for name in (name for name in own if name in table and table[name] is not own[name]):
                table[name] = own[name]
        for parameter, trained in zip(self.index.parameters, self.trained, strict=True):
            if flags and parameter.requires_grad != trained:
                parameter.requires_grad_(trained)


class WeightSnapshot:
    """Parameters and the state of their optimizers. Without `values`, it keeps only which tensors those are."""

    def __init__(self, parameters: Sequence[Tensor], optimizers: Sequence[Optimizer], *, values: bool = True) -> None:
        every = {id(p): p for p in chain(parameters, *map(parameters_of, optimizers))}.values()
        self._weights = [(p, p.data) for p in every if not nn.parameter.is_lazy(p)]
        self._optimizers = [(o, dict(vars(o)), _outline(o.state), [*map(dict, o.param_groups)]) for o in optimizers]
        rest = tree.leaves([(list(state.values()), groups) for *_, state, groups in self._optimizers]) if values else []
        tensors = [t for t in rest if isinstance(t, Tensor) and not t.requires_grad]
        self._copies = _copied([data for _, data in self._weights] + tensors) if values else []

    def restore(self) -> list[Tensor]:
        """Returns the parameters to which other values had been bound, by `p.data = ...`."""
        for tensor, saved in self._copies:
            put_back(tensor, saved)
        rebound = []
        for parameter, data in self._weights:
            if type(data) is Tensor and not data.is_meta and not data.is_sparse and not parameter.is_set_to(data):
                rebound += [] if parameter.equal(data) else [parameter]
                parameter.data = data
        for optimizer, attributes, state, groups in self._optimizers:
            vars(optimizer).update({k: v for k, v in attributes.items() if k not in ("grad_scale", "found_inf")})
            optimizer.state.clear()
            optimizer.state.update(_outline(state))
            for group, saved_group in zip(optimizer.param_groups, groups, strict=False):
                group.update(saved_group)
        return rebound


def _outline(state: dict[Any, Any]) -> dict[Any, Any]:
    """The same tensors in containers of their own."""
    return {parameter: tree.map(lambda leaf: leaf, entries) for parameter, entries in state.items()}


def _copied(tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    tensors = tensors and [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    return list(zip(tensors, _torch.clones(tensors), strict=True)) if tensors else []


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


def _count_non_finite(state: Any) -> int:
    leaves = tree.leaves(state)
    found = exact.find([leaf for leaf in leaves if isinstance(leaf, Tensor)])
    return sum(map(bool, found)) + sum(map(exact.is_non_finite_number, leaves))
