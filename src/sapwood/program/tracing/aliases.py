"""Which value each live tensor holds during a trace, through views and in-place writes. It keeps no tensor alive."""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sapwood.program.record import Operator, Role, Variable, described


@dataclass(slots=True, eq=False)
class Label:
    """What a value is called: `name`, after the name of the value that it belongs to if there is one."""

    name: str
    role: Role
    owner: "Held | None" = None


@dataclass(slots=True, eq=False)
class Held:
    """What one tensor held between two writes. `first` is what it held before any, whose `kept_as` names them all."""

    variable: Variable
    writer: "Traced | None" = None
    first: "Held | None" = None
    label: Label | None = None
    kept_as: Label | None = None

    @property
    def named(self) -> Label | None:
        return (self.first or self).kept_as or self.label


@dataclass(slots=True, eq=False)
class Traced:
    """An operator whose slots are still empty, since its values have no names yet. `stem` will name its results."""

    position: int
    stem: str
    operator: Operator
    inputs: dict[str, list[Held]] = field(default_factory=dict)
    outputs: dict[str, list[Held]] = field(default_factory=dict)


class _Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def bytes(self) -> range:
        """From its first byte in the storage to its last."""
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize)


@dataclass(slots=True, eq=False)
class _Memory:
    """A storage: the writes to it so far and, if the trace made it, the latest tensor of each layout on it."""

    reference: "weakref.ref[Any]"
    writes: list[tuple[Traced, _Layout]] = field(default_factory=list)
    made: "dict[_Layout, _Tracked]" = field(default_factory=dict)
    from_outside: bool = False


@dataclass(slots=True, eq=False)
class _Tracked:
    """A tensor. `held` takes account of the first `writes_seen` writes to its memory."""

    reference: "weakref.ref[Tensor]"
    held: Held
    memory: _Memory | None
    writes_seen: int


class Tensors:
    def __init__(self) -> None:
        # By id, which may be reused: an entry counts only while its weak reference gives the same object.
        self._tensors: dict[int, _Tracked] = {}
        self._memories: dict[int, _Memory] = {}

    def read(self, tensor: Tensor) -> Held:
        """What `tensor` holds now. A write through another view becomes a write of this tensor too."""
        memory, tracked = self._memory(tensor), self._tracked(tensor)
        if tracked is None or tracked.memory is not memory:  # from outside, or made by no operator, as by `.data = `
            twin = memory and (memory.made.get(_layout(tensor)) or next(iter(memory.made.values()), None))
            if memory and not twin:
                memory.from_outside = True
            held, seen = (twin.held, twin.writes_seen) if twin else (Held(described(tensor)), 0)
            tracked = self._tensors[id(tensor)] = _Tracked(weakref.ref(tensor), held, memory, seen)
        if memory and tracked.writes_seen < len(memory.writes):
            layout = _layout(tensor)
            for writer, written in memory.writes[tracked.writes_seen :]:
                if writer is not tracked.held.writer and _overlap(layout, written):
                    before = tracked.held
                    tracked.held = Held(before.variable, writer, before.first or before)
                    writer.inputs.setdefault("aliases", []).append(before)
                    writer.outputs.setdefault("aliases", []).append(tracked.held)
            tracked.writes_seen = len(memory.writes)
        return tracked.held

    def write(self, tensor: Tensor, writer: Traced, *, in_place: bool, changes_data: bool) -> Held:
        memory, before = self._memory(tensor), self._tracked(tensor)
        first = (before.held.first or before.held) if before and in_place else None
        held = Held(described(tensor), writer, first)
        if memory and changes_data:
            memory.writes.append((writer, _layout(tensor)))
        tracked = _Tracked(weakref.ref(tensor), held, memory, len(memory.writes) if memory else 0)
        self._tensors[id(tensor)] = tracked
        if memory and not in_place and not memory.from_outside:
            memory.made[_layout(tensor)] = tracked
        return held

    def _tracked(self, tensor: Tensor) -> _Tracked | None:
        tracked = self._tensors.get(id(tensor))
        return tracked if tracked and tracked.reference() is tensor else None

    def _memory(self, tensor: Tensor) -> _Memory | None:
        if tensor.layout != torch.strided or tensor.is_nested:
            return None
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):  # a wrapper, such as those of torch.func
            return None
        memory = self._memories.get(id(storage))
        if memory is None or memory.reference() is not storage:
            memory = self._memories[id(storage)] = _Memory(weakref.ref(storage))
        return memory


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.dtype, int(tensor.storage_offset()), tensor.size(), tensor.stride())


def _overlap(one: _Layout, other: _Layout) -> bool:
    """Whether two views of a storage share an element. NumPy works that out from addresses, and reads no memory."""
    if one == other:
        return True
    first, second = one.bytes(), other.bytes()
    if first.stop <= second.start or second.stop <= first.start:
        return False
    anchor = np.empty(1, np.uint8)

    def addresses(layout: _Layout) -> Any:
        size = layout.dtype.itemsize
        strides = (layout.offset * size, *(stride * size for stride in layout.strides), 1)
        return np.lib.stride_tricks.as_strided(anchor, (2, *layout.shape, size), strides)[1]

    try:
        return bool(np.shares_memory(addresses(one), addresses(other), max_work=1000))  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, ValueError):  # too intricate to tell, or too many dimensions
        return True
