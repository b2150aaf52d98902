"""What a guard looks after: models, optimizers, a scaler and other state, and the names of their tensors."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sapwood import _ranks, _torch, tree
from sapwood._loop.index import ModelIndex
from sapwood._observe.calls import tensors_in
from sapwood._observe.sites import labels
from sapwood._ranks import Group
from sapwood._state import objects as states
from sapwood._state.names import plain_name
from sapwood.tree.paths import dotted

Named = Iterator[tuple[str, Tensor]]


_UNSUPPORTED = {
    "FullyShardedDataParallel": "FSDP1 is not supported; shard the model with torch.distributed.fsdp.fully_shard",
    "DeepSpeedEngine": "DeepSpeed is not supported, since it keeps the gradients and makes the update itself",
}


@dataclass(frozen=True, eq=False)
class Training:
    """What is trained together. When a member comes or goes there is a new one, so its identity tells of a change."""

    models: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    scaler: torch.amp.GradScaler | None = None
    state: dict[str, Any] = field(default_factory=dict)
    process_group: Any = None
    names: Sequence[str] | None = None
    """What the user calls the models, where that is known."""
    loose: Sequence[Tensor] = ()
    """Tensors that are trained and belong to no model or optimizer."""

    @classmethod
    def of(
        cls, model: Any, optimizer: Any, scaler: Any = None, state: Any = None, process_group: Any = None
    ) -> "Training":
        """Make one from a user's arguments, and check them."""
        models = _listed("model", model, nn.Module)
        if reason := next(filter(None, map(why_unsupported, models)), None):
            raise TypeError(f"model: {reason}")
        optimizers = []
        if optimizer is not None:
            optimizers = [innermost(each) for each in _listed("optimizer", optimizer, Optimizer)]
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
        if scaler is not None and not scaler.is_enabled():
            scaler = None
        return cls(models, optimizers, scaler, objects, process_group)

    def index(self) -> ModelIndex:
        return ModelIndex(self.models, self.optimizers, self.loose)

    @property
    def roots(self) -> dict[str, nn.Module]:
        """Give the models by their labels. A lone one needs none."""
        models = list(self.models)
        if self.names and len(models) > 1:
            return dict(zip(self.names, models, strict=True))
        return dict(zip(labels(models), models, strict=True))

    def group(self, index: ModelIndex) -> Group | None:
        """Find the ranks that run each step together. A plain model that is only evaluated may be on one rank alone."""
        if _ranks.world_size() == 1 or any(map(_torch.is_joining, index.replicated)):
            return None
        meshes = [p.device_mesh for p in index.parameters if _torch.is_sharded(p)]  # type: ignore[attr-defined]
        if self.process_group is not None:
            group = self.process_group
        elif index.replicated:
            group = index.replicated[0].process_group
        elif meshes and meshes[0].ndim == 1:
            group = meshes[0].get_group()
        elif meshes or (self.optimizers and self.names is None):
            group = None
        else:
            return None
        return Group.of(group, index.device)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Give each module with the prefix of its members' names: empty, or ending in a dot."""
        for label, model in self.roots.items():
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
        for position, tensor in enumerate(self.loose):
            found.setdefault(id(tensor), (f"parameter {position}, of shape {list(tensor.shape)}", tensor))
        return iter(found.values())

    def named_buffers(self) -> Named:
        for prefix, module in self.named_modules():
            yield from ((prefix + name, buffer) for name, buffer in module.named_buffers(recurse=False))

    def named_attributes(self) -> Named:
        """Give the tensors that modules keep in plain attributes, which no `state_dict` has."""
        for prefix, module in self.named_modules():
            for name, value in plain_attributes(module).items():
                yield from named_tensors(value, prefix + name)

    def named_optimizer_state(self) -> Named:
        names = {id(parameter): name for name, parameter in self.named_parameters()}
        for optimizer in self.optimizers:
            for parameter, entries in optimizer.state.items():
                yield from named_tensors(entries, names.get(id(parameter), "state"))


def why_unsupported(model: nn.Module) -> str | None:
    kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
    return next((reason for name, reason in _UNSUPPORTED.items() if name in kinds), None)


def holds_tensors(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, deque):
        value = list(value)
    return next(tensors_in(value), None) is not None


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Give a module's attributes that hold tensors other than parameters and buffers."""
    tables = [id(table) for table in _torch.members(module)]
    return {
        name: value
        for name, value in vars(module).items()
        if id(value) not in tables and holds_tensors(value)
        if not any(isinstance(leaf, nn.Parameter) for leaf in tree.leaves(value))
    }


def named_tensors(value: Any, name: str) -> Named:
    return ((dotted((name, *path)), leaf) for path, leaf in tree.items(value) if isinstance(leaf, Tensor))


def innermost(optimizer: Optimizer) -> Optimizer:
    """Unwrap an optimizer. Accelerate and Lightning wrap the one that runs the hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return innermost(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def _listed(name: str, value: Any, cls: type) -> list[Any]:
    items = list(value) if isinstance(value, Sequence) and not isinstance(value, cls | str) else [value]
    for item in items:
        if not isinstance(item, cls):
            hint = "; write @Guard(model, optimizer) above the step" if inspect.isfunction(item) else ""
            raise TypeError(f"{name}: expected {cls.__name__} or a list of them, found {type(item).__name__}{hint}")
    return items
