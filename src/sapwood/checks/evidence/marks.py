"""Notes on tensors, by which a check follows a value from one operator to the next, and digests of their values."""

import weakref
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from sapwood import _tensors, _torch, tree
from sapwood._observe.calls import Call, tensors_in
from sapwood.guard.step.discovery import tensors_near

T = TypeVar("T")

ZEROING = ("zero", "fill", "foreach_zero")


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


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in a module's arguments or result, also those of an object such as a distribution."""
    return [tensor for leaf in tree.leaves(value) for _, tensor in tensors_near("", leaf)]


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


def sampled_rows(tensor: Tensor) -> Tensor:
    """Some columns of the first rows, on the CPU: enough to tell two batches apart."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or storage(tensor) is None:
        return torch.empty(0, 0)
    rows: Tensor = torch.atleast_1d(tensor.detach())[:256]
    values = rows.reshape(len(rows), rows[:1].numel())
    return values[:, :: values.shape[1] // 509 | 1].cpu().real.double()
