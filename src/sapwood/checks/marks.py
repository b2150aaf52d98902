"""Notes on tensors, by which a check follows a value from one operator to the next."""

import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sapwood import _tensors, _torch
from sapwood._observe.calls import Call, tensors_in

T = TypeVar("T")

COPIES = ("to_copy", "clone")
"""The operators that give a tensor's values new memory, and do nothing else."""


class Marks(Generic[T]):
    """A note for each tensor, which its views share. It lasts as long as their memory, and keeps nothing alive."""

    def __init__(self) -> None:
        self._notes = weakref.WeakKeyDictionary[torch.UntypedStorage, T]()

    def __bool__(self) -> bool:
        return bool(self._notes)

    def get(self, tensor: Tensor | None) -> T | None:
        return None if (key := storage(tensor)) is None else self._notes.get(key)

    def set(self, tensors: Any, note: T | None) -> None:
        """Put `note` on a tensor, or on each of a list. None removes it."""
        for key in map(storage, tensors_in(tensors)):
            if key is not None and note is not None:
                self._notes[key] = note
            elif key is not None:
                self._notes.pop(key, None)

    def on(self, tensors: list[Tensor]) -> list[T]:
        return [note for note in map(self.get, tensors) if note is not None] if self._notes else []


def storage(tensor: Tensor | None) -> torch.UntypedStorage | None:
    if tensor is not None and (type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided):
        tensor = _tensors.dense_values(tensor)
    return None if tensor is None or tensor.is_meta or _torch.is_zero(tensor) else tensor.untyped_storage()


def inputs(call: Call) -> list[Tensor]:
    return list(tensors_in((*call.args, *call.kwargs.values())))


def is_all_zero(tensor: Tensor | None) -> bool:
    values = None if tensor is None else _tensors.dense_values(tensor)
    return values is None or not _tensors.computable(values).any()


def checksum(tensor: Tensor) -> int:
    """A number that changes when the tensor's values do."""
    values = _tensors.dense_values(tensor.detach())
    if values is None:
        return 0
    bits = {1: torch.uint8, 2: torch.int16}.get(values.element_size(), torch.int32)
    return int(values.reshape(-1).contiguous().view(bits).sum())
