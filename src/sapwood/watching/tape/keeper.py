"""Decides which of a tape's values stay in memory after the script has dropped them.

A replay needs the batch even if no variable holds it, as in `model(next(batches))`. But what a script drops to make
room must go. So a slot refers to its value weakly, and the keeper holds values besides, within a budget:

- Memory is counted by storage. A slice of a large shard is copied, and so is a tensor on NumPy's memory, which may
  be such a slice. Holding either would hold the whole shard.
- Over the budget the largest storages go first, and of equal ones the newest. The largest is most likely a dataset,
  which a replay still finds through the weak reference. Earlier micro-batches are on the tape only while one of them
  may be the guilty one.
- The present batch is not counted, whatever its size.

Each of these has its tests in `tests/watching/tape/test_memory.py`.
"""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._tensors import dense_values
from sapwood.watching.tape.slots import Slot

BUDGET = 64 << 20
"""The bytes that a tape may hold beyond the present batch, as `docs/run.md` promises."""
LARGEST_COPY = 16 << 20
"""Nothing larger is copied but the present batch, so that one copy takes at most a quarter of the budget."""
_SMALL = 256 << 10
"""A copy of this size takes about as long as recording one call."""
_MOST_COPIES = 2
"""A tensor that comes more often than this is one that the script holds (`test_a_table_is_not_copied_at_each_step`)."""


class Memory(NamedTuple):
    """A block of memory that a value keeps alive. Values that share the block have equal ones."""

    identity: int
    size: int


class Keeper:
    """Fills and empties the `held` of slots."""

    def __init__(self) -> None:
        self.size = 0
        """The bytes that are held, or were at the latest count."""
        self.budget = BUDGET
        self.limit = BUDGET
        """Past this size, `trim` is due. It is the budget, and what was last found to be the present batch."""
        self.growth = 0
        self.largest = 0
        """The bytes of the step's own values since `keep_only`, and of the largest. They say when a tape is full."""
        self._memory_of: dict[Slot, Memory] = {}
        self._counted: set[Memory] = set()
        self._copies: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def keep(self, slot: Slot, tensor: Tensor, *, may_be_batch: bool = False, is_source: bool = False) -> None:
        """Hold `tensor` for its slot, or a copy of it, if that can be afforded.

        `is_source` says that the call only takes rows of it or moves it, so that a replay can do without it.
        """
        own_size = size_of(tensor)
        memory = memory_of(tensor)
        is_slice = memory.size > LARGEST_COPY and memory.size > 2 * own_size
        is_foreign = _is_on_foreign_memory(tensor)
        is_large = own_size > LARGEST_COPY
        if is_slice or (is_foreign and not is_large):
            if own_size > _SMALL and (is_source or (is_large and not may_be_batch) or self._comes_often(tensor)):
                return
            value = _copy_of(tensor)
            memory = memory_of(value)
        elif (is_foreign or memory.size > self.budget) and not may_be_batch:
            return
        elif tensor.grad_fn is not None:
            value = tensor.detach()
        else:
            value = tensor
        if slot.view_of is not None:  # a later write to the base then shows that a copy is stale
            slot.version = slot.view_of.version
        self._hold(slot, value, memory, growth=0 if is_source else own_size)

    def keep_array(self, slot: Slot, array: np.ndarray[Any, Any]) -> None:
        """Hold a copy of an array, since NumPy's writes are not seen. A large one is left to the script."""
        if array.nbytes <= LARGEST_COPY:
            self.keep_object(slot, np.array(array), array.nbytes)
            slot.is_copied = True

    def keep_object(self, slot: Slot, value: Any, size: int) -> None:
        """Hold a value that is no tensor, and count it as `size` bytes."""
        self._hold(slot, value, Memory(id(value), size), growth=size)

    def before_write(self, slot: Slot) -> None:
        """Copy an input that is about to be written to, unless it has a copy or is too large."""
        tensor = slot.ref()
        if not slot.is_input or slot.is_copied or slot.is_written or not isinstance(tensor, Tensor):
            return
        size = size_of(tensor)
        if 0 < size < LARGEST_COPY:
            copy = _copy_of(tensor)
            self._hold(slot, copy, memory_of(copy), growth=size)
            slot.is_copied = True

    def release(self, slot: Slot) -> None:
        """Leave a slot with its weak reference alone."""
        if isinstance(slot.held, Tensor) and not slot.is_written:  # a copy that was made to be safe, and not needed
            slot.is_copied = False
        slot.held = None
        self._memory_of.pop(slot, None)

    def release_results(self) -> None:
        """Let go of all that an entry made, which was held only for the step that has ended."""
        for slot in list(self._memory_of):
            if not slot.is_input:
                slot.held = None
                del self._memory_of[slot]
        self.limit = self.budget
        self._count()

    def keep_only(self, slots: Collection[Slot], reserved: int = 0) -> None:
        """Let go of all but these slots. The tape takes `reserved` bytes of the budget for other things."""
        self.largest = 0
        for slot, memory in list(self._memory_of.items()):
            if slot in slots:
                self.largest = max(self.largest, memory.size)
            else:
                slot.held = None
                del self._memory_of[slot]
        self.limit = self.budget = BUDGET - reserved
        self._count()
        self.growth = self.size

    def trim(self, batch: Collection[Slot] = ()) -> None:
        """Let go of values until those that are no part of the present `batch` are within the budget."""
        exempt = {self._memory_of[slot] for slot in batch if slot in self._memory_of}
        others = [memory for memory in dict.fromkeys(self._memory_of.values()) if memory not in exempt]
        size = sum(memory.size for memory in others)
        if size > self.budget:
            others.sort(key=lambda memory: memory.size)
            dropped = set()
            while others and size > self.budget * 3 // 4:  # with room to spare, or each next call would sort again
                dropped.add(memory := others.pop())
                size -= memory.size
            for slot, memory in list(self._memory_of.items()):
                if memory in dropped:
                    self.release(slot)
        self._count()
        self.limit = self.budget + sum(memory.size for memory in exempt)

    def forget_tensors(self) -> None:
        """Let go of everything, weak references too."""
        self.keep_only(())
        self._copies.clear()

    def _hold(self, slot: Slot, value: Any, memory: Memory, growth: int) -> None:
        self._memory_of[slot] = memory
        slot.held = value
        if memory not in self._counted:
            self.size += memory.size
            self._counted.add(memory)
        self.growth += growth
        self.largest = max(self.largest, growth)

    def _count(self) -> None:
        self._counted = set(self._memory_of.values())
        self.size = 0
        for memory in self._counted:
            self.size += memory.size

    def _comes_often(self, tensor: Tensor) -> bool:
        """Count that `tensor` has come, and say whether it has been copied too often before."""
        self._copies = {key: (ref, count) for key, (ref, count) in self._copies.items() if ref() is not None}
        _, count = self._copies.get(id(tensor), (None, 0))
        self._copies[id(tensor)] = weakref.ref(tensor), count + 1
        return count >= _MOST_COPIES


def size_of(tensor: Tensor) -> int:
    """Give the bytes of a dense tensor's own elements, and 0 for any other."""
    if tensor.layout is not torch.strided or nn.parameter.is_lazy(tensor):
        return 0
    return tensor.nbytes


def memory_of(tensor: Tensor) -> Memory:
    """Give the memory that `tensor` keeps alive: its whole storage, or that of the values inside it."""
    values: Tensor | None = tensor
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        values = dense_values(tensor)
    if values is None:
        return Memory(id(tensor), size_of(tensor))
    try:
        storage = values.untyped_storage()
    except NotImplementedError:  # it has leaked out of a transform of `torch.func`
        return Memory(id(tensor), size_of(tensor))
    return Memory(id(storage), storage.nbytes())


def _is_on_foreign_memory(tensor: Tensor) -> bool:
    """Whether its storage is a window of unknown extent, as `from_numpy` and `frombuffer` make.

    A loader's worker gives storages that cannot be resized either. Those are shared, and hold nothing else.
    """
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    try:
        storage = tensor.untyped_storage()
    except NotImplementedError:
        return False
    return not storage.resizable() and not storage.is_shared()


def _copy_of(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    if tensor.requires_grad and tensor.is_leaf:
        copy.requires_grad_()
    return copy
