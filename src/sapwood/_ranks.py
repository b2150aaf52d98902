"""Rank, world size, and agreement between the ranks of torch.distributed. One process is a world of one."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from sapwood import _torch

T = TypeVar("T")

_AVAILABLE = dist.is_available()
_LONGEST_WAIT = 4 * 3600
"""Seconds. A rank that has died is noticed by its launcher long before that."""


def is_distributed() -> bool:
    return _AVAILABLE and dist.group.WORLD is not None


def rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def world_id() -> int:
    """Give a number that tells the default group from an earlier one, without keeping that alive."""
    return id(dist.group.WORLD)


def collectives_begun() -> int | None:
    """Count those of this rank on the default group, or give None if its backend keeps no count."""
    return _torch.collectives_so_far(dist.group.WORLD)


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order. All ranks must call it."""
    return [value] if world_size() == 1 else _world().gather(value)


def total(values: list[float]) -> list[float]:
    """Each of `values` summed over the ranks in float64, by one small collective. All ranks must call it."""
    if world_size() == 1:
        return values
    world = _world()
    return world.all_reduce(torch.tensor(values, dtype=torch.float64, device=world.device)).tolist()


@dataclass(frozen=True)
class Group:
    """Ranks that run a step together, and the device on which they talk. All of them must make each call."""

    process_group: Any
    device: torch.device

    @classmethod
    def of(cls, process_group: Any, home: torch.device) -> "Group":
        """`process_group`, or the default one, on the device of the model if its backend can use that."""
        kinds = [part.partition(":")[0] for part in dist.get_backend_config(process_group).split(",")]
        if home.type in kinds or "cpu" in kinds:
            return cls(process_group, home if home.type in kinds else torch.device("cpu"))
        bound = getattr(process_group or dist.group.WORLD, "bound_device_id", None)  # `init_process_group(device_id=)`
        return cls(process_group, bound or torch.device(kinds[0]))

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
        is_current = self.device.index is None  # objects travel on the current device
        with contextlib.nullcontext() if is_current else torch.get_device_module(self.device).device(self.device):
            dist.all_gather_object(values, value, group=self.process_group)
        return values


def _world() -> Group:
    return Group.of(None, torch.device("cpu"))


def on_any(group: Group | None, *flags: bool) -> list[bool]:
    """Each flag, raised if any rank of `group` raised it."""
    return list(flags) if group is None else list(map(bool, group.total(*flags)))


@contextlib.contextmanager
def others_wait_without_timeout(group: Group | None, *, works: bool) -> Iterator[None]:
    """Have the other ranks wait at the store until the one that `works` has left the block. All must enter it.

    A wait inside a collective would end the job at the group's timeout, which is ten minutes for NCCL.
    """
    if group is None:
        yield
        return
    store, key = _torch.default_store(), f"sapwood/done/{group.gather(uuid.uuid4().hex)[0]}"
    try:
        yield
    finally:
        if works:
            store.set(key, "")
    wait_until_set(key, _LONGEST_WAIT)


def wait_until_set(key: str, seconds: float) -> bool:
    """Wait for a key of the store, and return whether it has come. The store is asked less and less often."""
    store, end, pause = _torch.default_store(), time.monotonic() + seconds, 0.002
    while not store.check([key]):
        if time.monotonic() > end:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)
    return True
