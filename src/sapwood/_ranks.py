"""Rank, world size, and agreement between the ranks of torch.distributed. One process is a world of one."""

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
