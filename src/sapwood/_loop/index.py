"""The modules, parameters and buffers of some models and optimizers, listed once for many steps."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sapwood import _torch


class ModelIndex:
    """`unowned` are the parameters that no optimizer has. `attributes` and the tables are each module's own."""

    def __init__(self, models: list[nn.Module], optimizers: list[Optimizer], loose: Sequence[Tensor] = ()) -> None:
        self.modules = list({id(m): m for model in models for m in _torch.unwrap(model).modules()}.values())
        self.replicated = [m for model in models for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self.sharded = _torch.fsdp_parameters(self.modules)
        members = [_torch.members(module) for module in self.modules]
        self.attributes = [vars(module) for module in self.modules]
        self.buffer_tables = [buffers for _, _, buffers in members]
        self.parameter_tables = [(own, dict(own.items())) for _, own, _ in members]
        # After an evaluation, FSDP2 leaves gathered parameters in place, and the next step frees their memory.
        kept = {id(gathered): p for gathered, p in map(_torch.sharded_parameter, self.sharded)}
        found = [kept.get(id(p), p) for _, own, _ in members for p in own.values() if p is not None]
        in_models = {id(p): p for p in (*found, *loose)}
        owned = {id(p): p for optimizer in optimizers for p in parameters_of(optimizer)}
        self.parameters: list[Tensor] = list((in_models | owned).values())
        self.unowned: list[Tensor] = [p for key, p in in_models.items() if key not in owned]
        self.has_lbfgs = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers)
        """It moves the weights between calls of its closure, so stopping it does not keep them intact."""
        self._optimizers = optimizers
        self._views = [table.values() for children, own, _ in members for table in (children, own)]
        self._ids = self._identities()

    def is_current(self) -> bool:
        """Whether no layer or parameter has come, gone, moved or been replaced. Far quicker than a new index."""
        return self._identities() == self._ids and (not self.parameters or self.parameters[0].device in self.devices)

    @functools.cached_property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(tensor.device for tensor in (*self.parameters, *self.buffers())))

    @functools.cached_property
    def accelerators(self) -> list[torch.device] | None:
        """Those that the models are on. None if they have no tensor to tell by."""
        return [device for device in self.devices if device.type not in ("cpu", "meta")] if self.devices else None

    @property
    def device(self) -> torch.device:
        """The accelerator that the models are on, or else the CPU."""
        return self.accelerators[0] if self.accelerators else torch.device("cpu")

    @functools.cached_property
    def is_on_accelerator(self) -> bool:
        return bool(self.accelerators)

    def buffers(self) -> list[Tensor]:
        """The buffers as they are now."""
        return [buffer for table in filter(None, self.buffer_tables) for buffer in table.values() if buffer is not None]

    def unreduced_gradients(self) -> list[Tensor]:
        return [g for record in self.sharded for g in _torch.unreduced_gradients(record) if g is not None]

    def drop_gradients(self) -> Callable[[], None]:
        """Take every gradient away. The result puts them back."""
        held = [(parameter, parameter.grad) for parameter in self.parameters]
        unreduced = [(record, _torch.unreduced_gradients(record)) for record in self.sharded]

        def assign(present: bool) -> None:
            for parameter, gradient in held:
                parameter.grad = gradient if present else None
            for record, gradients in unreduced:
                _torch.set_unreduced_gradients(record, *(gradients if present else (None, None)))

        assign(False)
        return functools.partial(assign, True)

    def _identities(self) -> list[int]:
        groups: list[Any] = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        return [*map(id, chain(*self._views, *groups))]


class GradientMark:
    """Tells whether a parameter's gradient is still the one that it had."""

    def __init__(self, parameter: Tensor, gradient: Tensor) -> None:
        self.parameter, self._gradient, self._version = parameter, weakref.ref(gradient), _torch.version(gradient)

    def is_current(self) -> bool:
        gradient = self.parameter.grad
        return gradient is not None and self._gradient() is gradient and self._version == _torch.version(gradient)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
