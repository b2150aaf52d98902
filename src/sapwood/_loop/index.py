"""The modules, parameters and buffers of some models and optimizers, listed once for many steps."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._loop.weak import WeakList


class ModelIndex:
    """Lists what is inside `models` and `optimizers`. It holds the modules' tables, and not the modules themselves."""

    def __init__(
        self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], loose: Sequence[Tensor] = ()
    ) -> None:
        modules = _distinct(module for model in models for module in _torch.unwrap(model).modules())
        with_wrappers = [module for model in models for module in model.modules()]
        self.modules = WeakList(modules, nn.Module)
        replicated: list[nn.Module] = [m for m in with_wrappers if isinstance(m, DistributedDataParallel)]
        self._replicated = WeakList(replicated, nn.Module)
        self.sharded = _torch.fsdp_parameters(modules)

        tables = [_torch.members(module) for module in modules]
        self.attributes = [vars(module) for module in modules]
        self.buffer_tables = [buffers for _, _, buffers in tables]
        self.parameter_tables = [(own, dict(own.items())) for _, own, _ in tables]
        """Each module's own table of parameters, with a copy of it."""

        # After an evaluation, FSDP2 leaves gathered parameters in place, and the next step frees their memory.
        shards = {id(gathered): shard for gathered, shard in map(_torch.sharded_parameter, self.sharded)}
        found = [shards.get(id(p), p) for _, own, _ in tables for p in own.values() if p is not None]
        in_models = {id(p): p for p in (*found, *loose)}
        owned = {id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}
        self.parameters: list[Tensor] = list((in_models | owned).values())
        self.unowned: list[Tensor] = [p for key, p in in_models.items() if key not in owned]
        """The parameters that no optimizer has."""
        self.has_lbfgs = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers)
        """It moves the weights between calls of its closure, so stopping it does not keep them intact."""

        self._optimizers = optimizers
        self._views = [table.values() for children, own, _ in tables for table in (children, own)]
        self.identities = self._identities()
        """The ids of all layers and parameters. Two indexes with the same ones list the same things."""

    def is_current(self) -> bool:
        """Tell whether no layer or parameter has come, gone, moved or been replaced. A new index takes far longer."""
        if self._identities() != self.identities:
            return False
        return not self.parameters or self.parameters[0].device in self.devices

    @property
    def replicated(self) -> list[DistributedDataParallel]:
        return [module for module in self._replicated if isinstance(module, DistributedDataParallel)]

    @functools.cached_property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(tensor.device for tensor in (*self.parameters, *self.buffers())))

    @functools.cached_property
    def accelerators(self) -> list[torch.device] | None:
        """List those that the models are on. None stands for whichever are in use.

        A model that rests on the CPU may still compute on an accelerator, as under FSDP2's CPUOffloadPolicy.
        """
        return [device for device in self.devices if device.type not in ("cpu", "meta")] or None

    @property
    def device(self) -> torch.device:
        """Give the accelerator that the models are on, or else the CPU."""
        return self.accelerators[0] if self.accelerators else torch.device("cpu")

    @functools.cached_property
    def is_on_accelerator(self) -> bool:
        return bool(self.accelerators)

    def buffers(self) -> list[Tensor]:
        """List the buffers as they are now."""
        return [buffer for table in filter(None, self.buffer_tables) for buffer in table.values() if buffer is not None]

    def unreduced_gradients(self) -> list[Tensor]:
        """List the gradients that FSDP2 holds while it accumulates without reducing them."""
        return [g for record in self.sharded for g in _torch.unreduced_gradients(record) if g is not None]

    def drop_gradients(self) -> Callable[[], None]:
        """Take every gradient away, and return a function that puts them back."""
        held = [(parameter, parameter.grad) for parameter in self.parameters]
        unreduced = [(record, _torch.unreduced_gradients(record)) for record in self.sharded]

        def put_back() -> None:
            for parameter, gradient in held:
                parameter.grad = gradient
            for record, gradients in unreduced:
                _torch.set_unreduced_gradients(record, *gradients)

        for parameter in self.parameters:
            parameter.grad = None
        for record in self.sharded:
            _torch.set_unreduced_gradients(record, None, None)
        return put_back

    def _identities(self) -> list[int]:
        groups: list[Any] = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        return [*map(id, chain(*self._views, *groups))]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def _distinct(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list({id(module): module for module in modules}.values())
