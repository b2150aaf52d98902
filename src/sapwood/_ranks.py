"""Rank, world size, and agreement between the ranks of torch.distributed. One process is a world of one."""

import contextlib
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_AVAILABLE = dist.is_available()


def is_distributed() -> bool:
    return _AVAILABLE and dist.group.WORLD is not None


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order. All ranks must call it."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def total(values: list[float]) -> list[float]:
    """Each of `values` summed over the ranks in float64, by one small collective. All ranks must call it."""
    if world_size() == 1:
        return values
    on_cpu = "cpu" in dist.get_backend_config()
    summed = torch.tensor(
        values, dtype=torch.float64, device=None if on_cpu else torch.accelerator.current_accelerator()
    )
    dist.all_reduce(summed)
    return summed.tolist()


@dataclass(frozen=True)
class Group:
    """Ranks that run a step together, and the device on which they talk. All of them must make each call."""

    process_group: Any
    device: torch.device

    @classmethod
    def of(cls, process_group: Any, home: torch.device) -> "Group":
        """`process_group`, or the default one, on the device of the model if its backend can use that."""
        kinds = [part.partition(":")[0] for part in dist.get_backend_config(process_group).split(",")]
        return cls(process_group, home if home.type in kinds else torch.device("cpu" if "cpu" in kinds else kinds[0]))

    @property
    def size(self) -> int:
        return dist.get_world_size(self.process_group)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def total(self, *values: int) -> list[int]:
        return self.all_reduce(torch.tensor(values, dtype=torch.int64, device=self.device)).tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        on_cpu = self.device.type == "cpu"  # objects travel on the current device
        with contextlib.nullcontext() if on_cpu else torch.get_device_module(self.device).device(self.device):
            dist.all_gather_object(values, value, group=self.process_group)
        return values


def on_any(group: Group | None, *flags: bool) -> list[bool]:
    """Each flag, raised if any rank of `group` raised it."""
    return list(flags) if group is None else list(map(bool, group.total(*flags)))
