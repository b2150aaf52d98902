"""Sizes of tensors that stay on their device until one transfer fetches them all."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._finite.exact import PLAIN, real_values
from sapwood._ranks import Group
from sapwood._tensors import floating_values

_EXACT = (torch.float32, torch.float64)
_CHUNK = 1 << 20


class Numbers(NamedTuple):
    """By name: this rank's number for each tensor, and their sum over all tensors and ranks."""

    own: dict[str, list[float]]
    total: dict[str, float]

    @property
    def are_finite(self) -> bool:
        return math.isfinite(sum(map(abs, self.total.values())))


class Reading:
    """Collects numbers about tensors without waiting for their device. `fetch` is the only wait.

    A sum of squares is finite only if every value is. The converse does not hold, since finite values can overflow
    it, so confirm a hit with `exact.find`.

    >>> reading = Reading()
    >>> reading.add("gradients", [torch.ones(3), torch.full((2,), 2.0)])
    >>> reading.add_values("loss", [torch.tensor(-0.5), 1.0])
    >>> reading.fetch()
    Numbers(own={'gradients': [3.0, 8.0], 'loss': [-0.5, 1.0]}, total={'gradients': 11.0, 'loss': 0.5})
    """

    def __init__(self) -> None:
        self._own: dict[str, list[float]] = {}
        self._pending: list[tuple[str, list[int], Tensor]] = []

    def add(self, name: str, tensors: Sequence[Tensor]) -> None:
        """Read the sum of the squares of each tensor."""
        self._own[name] = [0.0] * len(tensors)
        if not tensors:
            return
        with torch.no_grad():
            on_cpu: dict[int, Tensor] = {}
            remote: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
            for position, tensor in enumerate(tensors):
                if not (type(tensor) in PLAIN and tensor.dtype in _EXACT and _is_dense(tensor)):
                    if (values := floating_values(tensor)) is None:
                        continue
                    tensor = real_values(values)
                if tensor.is_cpu:
                    on_cpu[position] = _square_on_cpu(tensor)
                else:
                    remote[tensor.device, tensor.dtype][position] = tensor
            if on_cpu:
                self._pending.append((name, list(on_cpu), torch.stack(list(on_cpu.values()))))
            for group in remote.values():
                self._pending.append((name, list(group), torch.stack(_torch.norms(list(group.values()))).square()))

    def add_values(self, name: str, values: Sequence[Tensor | float]) -> None:
        """Read single numbers as they are."""
        numbers = self._own[name] = [0.0] * len(values)
        for position, value in enumerate(values):
            if not isinstance(value, Tensor):
                numbers[position] = float(value)
            elif (local := _torch.local(value)).is_cpu:
                numbers[position] = float(local.item())
            else:
                self._pending.append((name, [position], local.detach().reshape(1).float()))

    def fetch(self, group: Group | None = None) -> Numbers:
        """All the numbers, by one transfer from each device. With a `group`, its ranks must add the same names."""
        own, pending = self._own, self._pending
        totals = [0.0] * len(own)
        targets = [(own[name], positions, vector) for name, positions, vector in pending]
        if group is not None:
            known = [sum(numbers) for numbers in own.values()]
            summed = torch.tensor(known, dtype=torch.float32, device="cpu").to(group.device, non_blocking=True)
            for name, _, vector in pending:
                summed[list(own).index(name)] += vector.sum().to(group.device, non_blocking=vector.is_cpu)
            targets.append((totals, list(range(len(own))), group.all_reduce(summed)))
        for device in {vector.device for *_, vector in targets}:
            here = [target for target in targets if target[2].device == device]
            fetched = iter((torch.cat([vector for *_, vector in here]) if len(here) > 1 else here[0][2]).tolist())
            for numbers, positions, _ in here:
                for position in positions:
                    numbers[position] = next(fetched)
        return Numbers(own, dict(zip(own, totals if group else map(sum, own.values()), strict=True)))


def may_hold_non_finite(tensors: Sequence[Tensor]) -> bool:
    """A quick look at many tensors, by one transfer. False is certain."""
    reading = Reading()
    reading.add("all", tensors)
    return not reading.fetch().are_finite


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or _torch.is_freed(tensor))


def _square_on_cpu(values: Tensor) -> Tensor:
    """A dot product runs at the speed of memory, which torch's norms do not."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride().__getitem__, reverse=True))
    flat = values.reshape(-1)
    if flat.dtype in _EXACT:
        return flat.dot(flat)
    return torch.stack([(wide := part.float()).dot(wide) for part in flat.split(_CHUNK)]).sum()
