"""What a guard looks after: models, optimizers, a scaler and other state, and the names of their tensors."""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from sapwood import _ranks, _torch, tree
from sapwood._observe.calls import tensors_in
from sapwood._observe.sites import labels
from sapwood._state import objects as states
from sapwood._state.names import plain_name
from sapwood.guard.census import Census
from sapwood.guard.surroundings import attributes
from sapwood.tree.paths import dotted

Named = Iterator[tuple[str, Tensor]]


@dataclass
class Subject:
    models: list[nn.Module]
    optimizers: list[Optimizer]
    scaler: torch.amp.GradScaler | None
    state: dict[str, Any]
    schedulers: list[LRScheduler] = field(default_factory=list)
    """Those that a step was seen to use. No replay may advance them, whether or not they were given as state."""
    bystanders: list[Optimizer] = field(default_factory=list)
    """Optimizers that a step was seen to use and the guard was not given. No replay may update through them."""
    has_masks: bool = False
    """Whether a healthy step has had an Inf in its result or a buffer."""
    masked_parameters: set[str] = field(default_factory=set)
    """The parameters that held -Inf, as a mask, when the guard first saw them."""

    @classmethod
    def of(cls, model: Any, optimizer: Any, scaler: Any = None, state: Mapping[str, Any] | None = None) -> "Subject":
        """A subject from a user's arguments, checked."""
        models = _listed("model", model, nn.Module)
        optimizers = [] if optimizer is None else [*map(_innermost, _listed("optimizer", optimizer, Optimizer))]
        if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
            raise TypeError(f"scaler: expected a torch.amp.GradScaler, found {type(scaler).__name__}")
        if not (state is None or isinstance(state, Mapping)):
            raise TypeError(
                f"state: expected a dict of named objects, found {type(state).__name__}; "
                "write state={'scheduler': scheduler}"
            )
        states.check(state or {})
        # Loading a data loader's state replaces its iterator, under the loop that is using it.
        objects = {name: value for name, value in (state or {}).items() if not isinstance(value, DataLoader)}
        return cls(models, optimizers, scaler if scaler and scaler.is_enabled() else None, objects)

    def adopt(self, near: Iterable[Any]) -> None:
        """Take the scaler, schedulers and optimizers that a step refers to, among `near` and their attributes."""
        found = {id(thing): thing for value in near for thing in (value, *attributes(value).values())}.values()
        scalers = [thing for thing in found if isinstance(thing, torch.amp.GradScaler) and thing.is_enabled()]
        if self.scaler is None and len(scalers) == 1:
            self.scaler = scalers[0]
        for thing in found:
            if isinstance(thing, LRScheduler) and thing not in self.schedulers:
                self.schedulers.append(thing)
            elif isinstance(thing, Optimizer) and _innermost(thing) not in (*self.optimizers, *self.bystanders):
                self.bystanders.append(_innermost(thing))

    def census(self) -> Census:
        return Census(self.models, self.optimizers)

    @functools.cached_property
    def has_lbfgs(self) -> bool:
        return any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in self.optimizers)

    @property
    def is_replicated(self) -> bool:
        return all(_is_ddp(model) for model in self.models)

    @property
    def is_shared(self) -> bool:
        """Whether other ranks run this step too. A plain model that is only evaluated may be on one rank alone."""
        if _ranks.world_size() == 1:
            return False
        return bool(self.optimizers) or any(_is_ddp(m) or _torch.fsdp_parameters(m.modules()) for m in self.models)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each module with the prefix of its members' names: empty, or ending in a dot."""
        for label, model in zip(labels(self.models), self.models, strict=True):
            for name, module in model.named_modules():
                if _torch.unwrap(module) is module:
                    yield "".join(f"{part}." for part in (label, plain_name(name, model)) if part), module

    def named_parameters(self) -> Named:
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self.named_modules():
            for name, parameter in module.named_parameters(recurse=False):
                found.setdefault(id(parameter), (prefix + name, parameter))
        for optimizer in self.optimizers:
            for g, group in enumerate(optimizer.param_groups):
                for p, loose in enumerate(group["params"]):
                    found.setdefault(id(loose), (f"{type(optimizer).__name__}.param_groups.{g}.params.{p}", loose))
        return iter(found.values())

    def named_buffers(self) -> Named:
        for prefix, module in self.named_modules():
            yield from ((prefix + name, buffer) for name, buffer in module.named_buffers(recurse=False))

    def named_attributes(self) -> Named:
        """The tensors that modules keep in plain attributes, which no `state_dict` has."""
        for prefix, module in self.named_modules():
            for name, value in plain_attributes(module).items():
                yield from named_tensors(value, prefix + name)

    def named_optimizer_state(self) -> Named:
        names = {id(parameter): name for name, parameter in self.named_parameters()}
        for optimizer in self.optimizers:
            for parameter, entries in optimizer.state.items():
                yield from named_tensors(entries, names.get(id(parameter), str(parameter)))

    def drop_gradients(self) -> Callable[[], None]:
        """Take every gradient away. The result puts them back."""
        census = self.census()
        held = [(parameter, parameter.grad) for parameter in census.parameters]
        unreduced = [(r, _torch.unreduced_gradients(r)) for r in _torch.fsdp_parameters(census.modules)]

        def assign(present: bool) -> None:
            for parameter, gradient in held:
                parameter.grad = gradient if present else None
            for record, gradients in unreduced:
                _torch.set_unreduced_gradients(record, *(gradients if present else (None, None)))

        assign(False)
        return functools.partial(assign, True)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def holds_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, deque):
        value = list(value)
    return next(tensors_in(value), None) is not None


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes that hold tensors other than parameters and buffers."""
    tables = [id(table) for table in _torch.members(module)]
    return {
        name: value
        for name, value in vars(module).items()
        if id(value) not in tables and holds_tensors(value)
        if not any(isinstance(leaf, nn.Parameter) for leaf in tree.leaves(value))
    }


def named_tensors(value: Any, name: str) -> Named:
    return ((dotted((name, *path)), leaf) for path, leaf in tree.items(value) if isinstance(leaf, Tensor))


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning wrap the optimizer that runs the hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def _is_ddp(model: nn.Module) -> bool:
    return any(isinstance(m, DistributedDataParallel) for m in (model, _torch.wrapped(model)))


def _listed(name: str, value: Any, cls: type) -> list[Any]:
    items = list(value) if isinstance(value, Sequence) and not isinstance(value, cls | str) else [value]
    for item in items:
        if not isinstance(item, cls):
            hint = "; write @Guard(model, optimizer) above the step" if inspect.isfunction(item) else ""
            raise TypeError(f"{name}: expected {cls.__name__} or a list of them, found {type(item).__name__}{hint}")
    return items
