"""Sizes of tensors that stay on their device until one transfer fetches them all."""

import math
from collections.abc import Hashable, Sequence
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
        self._own[name], remote = _squares_on_cpu(tensors)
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
            elif not local.is_meta:
                self._pending.append((name, [position], local.detach().reshape(1).float()))

    def fetch(self, group: Group | None = None) -> Numbers:
        """All the numbers, by one transfer from each device. With a `group`, its ranks must add the same names."""
        own = self._own
        if group is not None and group.device.type != "cpu":  # the ranks add up on the device, before the transfer
            totals = [0.0] * len(own)
            self._transfer([(totals, range(len(own)), group.all_reduce(self.sums_on(group.device)))])
        else:
            if self._pending:
                self._transfer([])
            totals = [*map(sum, own.values())]
            if group is not None:
                totals = group.all_reduce(torch.tensor(totals, dtype=torch.float64, device="cpu")).tolist()
        return Numbers(own, dict(zip(own, totals, strict=True)))

    def sums_on(self, device: torch.device) -> Tensor:
        """Add up the numbers of each name on `device`, without waiting for it."""
        known = [sum(numbers) for numbers in self._own.values()]
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        sums = torch.tensor(known, dtype=dtype, device="cpu").to(device, non_blocking=True)
        for name, _, vector in self._pending:
            sums[list(self._own).index(name)] += vector.sum().to(device)
        return sums

    def _transfer(self, targets: list[tuple[list[float], Sequence[int], Tensor]]) -> None:
        """Fill in the pending numbers, and those of more `targets`."""
        targets += [(self._own[name], positions, vector) for name, positions, vector in self._pending]
        for device in {vector.device for *_, vector in targets}:
            here = [target for target in targets if target[2].device == device]
            fetched = iter(torch.cat([vector for *_, vector in here]).tolist())
            for numbers, positions, _ in here:
                for position in positions:
                    numbers[position] = next(fetched)


def squares_of(tensors: Sequence[Tensor]) -> list[float]:
    """The sum of the squares of each tensor, by one transfer from each device."""
    squares, remote = _squares_on_cpu(tensors)
    if remote:
        elsewhere = {position: tensor for group in remote.values() for position, tensor in group.items()}
        reading = Reading()
        reading.add("all", list(elsewhere.values()))
        for position, square in zip(elsewhere, reading.fetch().own["all"], strict=True):
            squares[position] = square
    return squares


def may_hold_non_finite(tensors: Sequence[Tensor]) -> bool:
    """A quick look at many tensors, by one transfer. False is certain."""
    return not math.isfinite(sum(squares_of(tensors)))


def _squares_on_cpu(tensors: Sequence[Tensor]) -> tuple[list[float], dict[Hashable, dict[int, Tensor]]]:
    """The sums of squares that need no transfer, and the other tensors by device and type, and by position."""
    squares = [0.0] * len(tensors)
    on_cpu: dict[int, Tensor] = {}
    remote: dict[Hashable, dict[int, Tensor]] = {}
    for position, tensor in enumerate(tensors):
        is_strided = type(tensor) in PLAIN and tensor.dtype in _EXACT and tensor.layout is torch.strided
        if not is_strided or tensor.is_nested or _torch.is_freed(tensor):
            if (values := floating_values(tensor)) is None:
                continue
            tensor = real_values(values.detach())
        elif tensor.requires_grad:
            tensor = tensor.detach()
        if not tensor.is_cpu:
            remote.setdefault((tensor.device, tensor.dtype), {})[position] = tensor
        elif tensor.dtype in _EXACT:
            on_cpu[position] = _flat(tensor)
        else:
            parts = _flat(tensor).split(_CHUNK)
            squares[position] = sum((wide := part.float()).dot(wide).item() for part in parts)
    # A dot product runs at the speed of memory, on all threads, which torch's norms do not. A large one empties the
    # processor's caches, so they all come after the Python above.
    for position, flat in on_cpu.items():
        squares[position] = flat.dot(flat).item()
    return squares, remote


def _flat(values: Tensor) -> Tensor:
    """Its values in the order of its memory, so that a channels-last tensor is not copied."""
    if values.dim() == 1:
        return values
    if values.is_contiguous():
        return values.view(-1)
    return values.permute(sorted(range(values.dim()), key=values.stride().__getitem__, reverse=True)).reshape(-1)
