"""The modules and parameters of some models and optimizers at one time."""

import functools
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._finite import reading


class Census:
    """`unowned` are the parameters that no optimizer has. `attributes` and `buffer_tables` are each module's own."""

    def __init__(self, models: list[nn.Module], optimizers: list[Optimizer]) -> None:
        self.modules = list({id(m): m for model in models for m in _torch.unwrap(model).modules()}.values())
        members = [_torch.members(module) for module in self.modules]
        self.attributes = [vars(module) for module in self.modules]
        self.buffer_tables = [buffers for _, _, buffers in members]
        # After an evaluation, FSDP2 leaves gathered parameters in place, and the next step frees their memory.
        kept = {id(gathered): p for gathered, p in map(_torch.sharded_parameter, _torch.fsdp_parameters(self.modules))}
        found = [kept.get(id(p), p) for _, own, _ in members for p in own.values() if p is not None]
        in_models = {id(p): p for p in found}
        owned = {id(p): p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        self.parameters: list[Tensor] = list((in_models | owned).values())
        self.unowned: list[Tensor] = [p for key, p in in_models.items() if key not in owned]
        self._optimizers = optimizers
        self._views = [table.values() for children, own, _ in members for table in (children, own)]
        self._ids = self._identities()

    @functools.cached_property
    def reader(self) -> reading.Reader:
        return reading.Reader(self.parameters)

    def is_current(self) -> bool:
        """Whether no layer or parameter has come, gone or been replaced. Several times quicker than a new census."""
        return self._identities() == self._ids

    def buffers(self) -> list[Tensor]:
        """The buffers as they are now."""
        return [buffer for table in filter(None, self.buffer_tables) for buffer in table.values() if buffer is not None]

    def _identities(self) -> list[int]:
        groups: list[Any] = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        return [*map(id, chain(*self._views, *groups))]
