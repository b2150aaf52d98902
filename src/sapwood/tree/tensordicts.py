"""TensorDict as a container. The package is used only if the caller has imported it."""

import functools
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sapwood.tree.containers import OpenContainer


def is_tensordict(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("tensordict"), "TensorDict", ()))


def batch_dims(tree: Any) -> int | None:
    """How many batch dimensions a TensorDict or a tensorclass has; None for anything else."""
    is_collection = getattr(sys.modules.get("tensordict"), "is_tensor_collection", None)
    return tree.batch_dims if is_collection and is_collection(type(tree)) else None


@dataclass(frozen=True)
class _Frame:
    """What a TensorDict has besides its entries. `stacked` are the keys with a Python object for each sample."""

    cls: type
    batch_size: tuple[int, ...]
    names: list[str | None]
    device: torch.device | None
    locked: bool
    stacked: frozenset[str]


def open_tensordict(tree: Any) -> OpenContainer:
    from tensordict import NonTensorStack

    keys = tuple(tree.keys())
    stacked = frozenset(key for key in keys if isinstance(tree.get(key), NonTensorStack))
    frame = _Frame(type(tree), tuple(tree.batch_size), list(tree.names), tree.device, tree.is_locked, stacked)
    return OpenContainer(keys, tuple(tree[key] for key in keys), functools.partial(_build, frame))


def _build(frame: _Frame, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """The batch size shrinks to the leading sizes that the new entries share, and the device follows them."""
    from tensordict import NonTensorData, NonTensorStack, TensorDict

    entries = dict(zip(keys, children, strict=True))
    shaped = {k: v for k, v in entries.items() if isinstance(v, torch.Tensor) or batch_dims(v) is not None}
    filled = [entry for entry in shaped.values() if isinstance(entry, torch.Tensor) or not entry.is_empty()]
    batch_size = _shared_sizes(filled)[: len(frame.batch_size)] if filled else frame.batch_size
    devices = {entry.device for entry in filled} or {frame.device}
    for key, entry in entries.items():
        if key in frame.stacked and isinstance(entry, list) and batch_size == frame.batch_size:
            entries[key] = NonTensorStack.from_list(entry)
        elif key not in shaped:
            entries[key] = NonTensorData(entry, batch_size=batch_size)
        elif entry.shape[: len(batch_size)] != batch_size:  # an empty one, with no entries to follow
            entries[key] = TensorDict({}, batch_size=batch_size)
    names = frame.names[: len(batch_size)]
    device = devices.pop() if frame.device is not None and len(devices) == 1 else None
    tree = frame.cls(entries, batch_size=batch_size, device=device, names=names if any(names) else None)
    return tree.lock_() if frame.locked else tree


def _shared_sizes(entries: list[Any]) -> tuple[int, ...]:
    shapes = [(entry.size(0),) if getattr(entry, "is_nested", False) else entry.shape for entry in entries]
    columns = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return tuple(sizes[0] for sizes in columns)
