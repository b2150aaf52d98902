"""What is kept of a step's beginning, so that the step can be undone and run again."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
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
_PLAIN_VALUES = (bool, int, float, str, type(None))
_ALWAYS_COPIED_BYTES = 4 << 20
"""The running statistics of ResNet-152 take 0.6 MB, and so fit several times."""

Copies = list[tuple[Tensor, Tensor]]
"""Each tensor with a copy of its values."""


def put_back(tensor: Tensor, saved: Tensor) -> None:
    """Give `tensor` the values of `saved`, in its own memory where possible, and unseen by autograd."""
    tensor, saved = _torch.local(tensor), _torch.local(saved)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout is not torch.strided or tensor.shape != saved.shape or tensor.dtype != saved.dtype:
            tensor.data = saved.to(tensor.device, copy=True)
        elif 0 not in tensor.stride() or tensor.is_contiguous():  # nothing can have written to an expanded tensor
            tensor.data.copy_(saved)


class CopyBudget:
    """Chooses which of the modules' own tensors are copied at each step.

    The smallest always are, since BatchNorm writes its statistics and leaves no sign of that. A larger one, such as a
    quantised weight or a table of features, is copied only once its version has shown that something writes to it.
    """

    def __init__(self) -> None:
        self._constant: dict[int, int] = {}
        """By id, the version of each tensor that was left out."""
        self._changing: set[int] = set()

    def choose(self, tensors: list[Tensor]) -> list[Tensor]:
        sizes = list(map(_bytes_of, tensors))
        if sum(sizes) <= _ALWAYS_COPIED_BYTES:
            return tensors
        chosen, room, constant = [], _ALWAYS_COPIED_BYTES, {}
        for size, tensor in sorted(zip(sizes, tensors, strict=True), key=lambda pair: pair[0]):
            key, version = id(tensor), _torch.version(tensor)
            if self._constant.get(key, version) != version:
                self._changing.add(key)
            room -= size
            if room >= 0 or key in self._changing:
                chosen.append(tensor)
            else:
                constant[key] = version
        self._constant = constant
        return chosen

    def is_constant(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` was left out at the start of this step, and has not been written to since."""
        return id(tensor) in self._constant and self._constant[id(tensor)] == _torch.version(tensor)


class StartState:
    """The random state, the modules' buffers and flags, the scaler, the user's `state` and a few `parameters`.

    A module or an optimizer given as `state` is as large as the weights, so only a module's buffers are kept.
    """

    def __init__(
        self, training: Training, index: ModelIndex, parameters: Sequence[Tensor] = (), budget: CopyBudget | None = None
    ) -> None:
        self.training = training
        self.budget = budget
        self.random = _random.capture(index.accelerators)
        self.is_grad_enabled = torch.is_grad_enabled()
        self.scaler = None if training.scaler is None else _torch.scaler_state(training.scaler)
        self.parameters = _copied(parameters)
        self._modules = [_ModuleState(index, budget)]
        self._objects: dict[str, Any] = {}
        self._other_buffers: Copies = []
        for name, value in training.state.items():
            if isinstance(value, nn.Module):
                self._other_buffers += _copied([*value.buffers()])
            elif not isinstance(value, Optimizer):
                self._objects[name] = value
        self._state = states.capture(self._objects, copy=True) if self._objects else {}

    def include(self, training: Training, index: ModelIndex, parameters: Sequence[Tensor], budget: CopyBudget) -> None:
        """Keep the state of models, or of a scaler, that were found only after the step began."""
        self.training, self.budget = training, budget
        self._modules.insert(0, _ModuleState(index, budget))  # what was kept earlier is put back later, and prevails
        known = {id(parameter) for parameter, _ in self.parameters}
        self.parameters += _copied([parameter for parameter in parameters if id(parameter) not in known])
        if self.scaler is None and training.scaler is not None:
            self.scaler = _torch.scaler_state(training.scaler)

    def release(self, updated: Collection[int]) -> None:
        """Forget the parameters that an optimizer updates, by id. They could not go back without its state."""
        self.parameters = [pair for pair in self.parameters if id(pair[0]) not in updated]

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        """Give the values that buffers had, by their module's id and their name."""
        return {key: values for part in self._modules for key, values in part.buffers().items()}

    def undo(self, *, flags: bool, parameters: bool) -> None:
        """Put back what a failed step may have poisoned. Random state, and `state` that is finite, go on from here.

        A step that was cut short has not thawed what it froze, so its `flags` go back too.
        """
        self._put_back(flags=flags, parameters=parameters, plain_values=False)
        now = states.capture(self._objects)
        poisoned = [name for name in now if _count_non_finite(now[name]) > _count_non_finite(self._state[name])]
        states.restore({name: self._objects[name] for name in poisoned}, self._state)
        for buffer, saved in self._other_buffers:
            if _count_non_finite(buffer) > _count_non_finite(saved):
                put_back(buffer, saved)

    def restore(self) -> None:
        """Put back everything."""
        self._put_back(flags=True, parameters=True, plain_values=True)
        states.restore(self._objects, self._state)
        _random.restore(self.random)

    def _put_back(self, *, flags: bool, parameters: bool, plain_values: bool) -> None:
        for part in self._modules:
            part.restore_values(plain_values=plain_values)
            if flags:
                part.restore_flags()
            if parameters:
                part.rebind_parameters()
        if parameters:
            for parameter, saved in self.parameters:
                put_back(parameter, saved)
        if self.training.scaler is not None and self.scaler:
            _torch.set_scaler_state(self.training.scaler, self.scaler)
            for optimizer in self.training.optimizers:  # what a `scaler.step` that was cut short leaves behind
                for name in ("grad_scale", "found_inf"):
                    vars(optimizer).pop(name, None)


class _ModuleState:
    """All of the modules but the values of their parameters."""

    def __init__(self, index: ModelIndex, budget: CopyBudget | None) -> None:
        self.index = index
        self.trained = [parameter.requires_grad for parameter in index.parameters]
        self.attributes = [*map(dict.copy, index.attributes)]
        self.buffer_tables: list[dict[str, Any]] = [{}] * len(self.attributes)
        self.lists: list[tuple[Any, list[Any]]] = []
        tensors = []
        if any(index.buffer_tables):
            self.buffer_tables = [dict(table.items()) if table else {} for table in index.buffer_tables]
            tensors = index.buffers()
        if not _CHANGEABLE.isdisjoint(map(type, chain(*map(dict.values, self.attributes)))):
            values = [v for v in chain(*map(dict.values, self.attributes)) if type(v) in _CHANGEABLE]
            tensors += [v for v in values if type(v) is Tensor and not v.requires_grad]
            self.lists = [(v, list(v)) for v in values if type(v) is not Tensor]
        if tensors and budget is not None:
            tensors = budget.choose(tensors)
        self.tensors = _copied(tensors)

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        saved = {id(tensor): values for tensor, values in self.tensors}
        return {
            (id(module), name): saved[id(buffer)]
            for module, buffers in zip(self.index.modules, self.buffer_tables, strict=True)
            for name, buffer in buffers.items()
            if id(buffer) in saved
        }

    def restore_values(self, *, plain_values: bool) -> None:
        """Put back the modules' tensors, and with `plain_values` their counters and first-call flags too."""
        for module, attributes, buffers in zip(self.index.modules, self.attributes, self.buffer_tables, strict=True):
            _rebind(module, attributes, buffers, plain_values=plain_values)
        for live, items in self.lists:
            is_poisoned = _count_non_finite(live) > _count_non_finite(items)
            if plain_values or is_poisoned or holds_tensors(items) or holds_tensors(live):
                live.clear()
                live.extend(items)
        for tensor, saved in self.tensors:
            put_back(tensor, saved)

    def restore_flags(self) -> None:
        for module, attributes in zip(self.index.modules, self.attributes, strict=True):
            if "training" in attributes:  # a compiled wrapper has none of its own
                module.training = attributes["training"]
        for parameter, trained in zip(self.index.parameters, self.trained, strict=True):
            if parameter.requires_grad != trained:
                parameter.requires_grad_(trained)

    def rebind_parameters(self) -> None:
        """Undo `module.weight = nn.Parameter(...)`. FSDP2 swaps parameters by itself, and is left to that."""
        if self.index.sharded:
            return
        for table, saved in self.index.parameter_tables:
            for name, parameter in saved.items():
                if name in table and table[name] is not parameter:
                    table[name] = parameter


class WeightSnapshot:
    """Parameters and the state of their optimizers.

    Without `values`, it keeps only which tensors those are. With `on_host`, the copies take no memory on the device.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        optimizers: Sequence[Optimizer],
        *,
        values: bool = True,
        on_host: bool = False,
    ) -> None:
        every = {id(p): p for p in chain(parameters, *map(parameters_of, optimizers))}.values()
        self._weights = [(p, p.data) for p in every if not nn.parameter.is_lazy(p)]
        self._optimizers = [(o, dict(vars(o)), _outline(o.state), [*map(dict, o.param_groups)]) for o in optimizers]
        self._copies: Copies = []
        if values:
            leaves = tree.leaves([(list(state.values()), groups) for *_, state, groups in self._optimizers])
            tensors = [data for _, data in self._weights]
            tensors += [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.requires_grad]
            self._copies = [(tensor, _on_host(tensor)) for tensor in tensors] if on_host else _copied(tensors)

    def restore(self) -> list[Tensor]:
        """Put all back. Return the parameters to which other values had been bound, by `p.data = ...`."""
        for tensor, saved in self._copies:
            put_back(tensor, saved)
        rebound = []
        for parameter, data in self._weights:
            if type(data) is Tensor and not data.is_meta and not data.is_sparse and not parameter.is_set_to(data):
                if not parameter.equal(data):
                    rebound.append(parameter)
                parameter.data = data
        for optimizer, attributes, state, groups in self._optimizers:
            vars(optimizer).update({k: v for k, v in attributes.items() if k not in ("grad_scale", "found_inf")})
            optimizer.state.clear()
            optimizer.state.update(_outline(state))
            for group, saved_group in zip(optimizer.param_groups, groups, strict=False):
                group.update(saved_group)
        return rebound

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Go back to the snapshot for the length of a block. What is there now waits in the host's memory."""
        parameters = [parameter for parameter, _ in self._weights]
        now = WeightSnapshot(parameters, [optimizer for optimizer, *_ in self._optimizers], on_host=True)
        try:
            self.restore()
            yield
        finally:
            now.restore()


def _outline(state: dict[Any, Any]) -> dict[Any, Any]:
    """Put the same tensors into containers of their own."""
    return {parameter: tree.map(lambda leaf: leaf, entries) for parameter, entries in state.items()}


def _copied(tensors: Sequence[Tensor]) -> Copies:
    if not tensors:
        return []
    made = [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]
    return list(zip(made, _torch.clones(made), strict=True))


def _on_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU. A subclass, such as a quantised state, may not bear that, and is copied where it is."""
    local = _torch.local(tensor).detach()
    if type(local) is Tensor and not local.is_meta:
        return local.to("cpu", copy=True)
    return local.clone()


def _bytes_of(tensor: Tensor) -> int:
    if nn.parameter.is_lazy(tensor):
        return 0
    if tensor.is_sparse:  # such as a graph's adjacency, which would be vast if it were dense
        return _torch.coo_values(tensor).nbytes
    return tensor.numel() * tensor.element_size()


def _rebind(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any], *, plain_values: bool) -> None:
    """Point the module's tensors at what they were. Without `plain_values`, its numbers stay unless they are spoilt."""
    changes = []
    for old, table in (attributes, vars(module)), (buffers, _torch.members(module)[2]):
        new = dict(table.items())
        changes += [(old, table, name) for name in old | new if old.get(name) is not new.get(name)]
    values = [(old.get(name), dict(table.items()).get(name)) for old, table, name in changes]
    # A cache that grew has its length in a plain number, and the two must go back together.
    has_regrown = any(getattr(was, "shape", None) != getattr(now, "shape", None) for was, now in values)
    for (old, table, name), (was, now) in zip(changes, values, strict=True):
        is_number = isinstance(was, int | float) or isinstance(now, int | float)
        is_plain = isinstance(was, _PLAIN_VALUES) and isinstance(now, _PLAIN_VALUES)
        is_spoilt = holds_tensors(was) or holds_tensors(now) or exact.is_non_finite_number(now)
        if is_spoilt or (is_number and has_regrown) or (is_plain and plain_values):
            if name in old:
                table[name] = was
            else:
                del table[name]


def _count_non_finite(state: Any) -> int:
    leaves = tree.leaves(state)
    found = exact.find([leaf for leaf in leaves if isinstance(leaf, Tensor)])
    return sum(map(bool, found)) + sum(map(exact.is_non_finite_number, leaves))
