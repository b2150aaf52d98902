"""Records the torch calls of a loop, and keeps of them only what a replay of the present step could need."""

import contextlib
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _random, _torch
from sapwood._finite import exact
from sapwood.watching.tape.entries import Entry, Kind, Slot, Source, encoded, size_of, tensors_of
from sapwood.watching.tape.places import Place
from sapwood.watching.tape.rows import Fields
from sapwood.watching.tape.slicing import is_innocent, sliced

_ENTRIES, _BYTES = 2048, 16 << 20
"""Past either of these, what is no longer needed is dropped."""
_MOST_ENTRIES, _MOST_BYTES = 100_000, 256 << 20
"""A tape that needs more than this, not counting its two largest tensors, starts afresh."""
_UNREAD_ENTRIES = 128
"""So many entries are carried over an update without a look at whether their values are finite."""
_COPIED_CALLS = 8
_RECENT = 256
"""So many entries are searched for the tensor of which a subclass is an alias."""
_UNFINISHED = sys.maxsize


class Escape(NamedTuple):
    """A tensor that became a Python value, on which the loop may have branched. An array's value is not kept."""

    slot: Slot
    place: Place
    value: Any


class Tape:
    """The calls since the latest update, and those older ones whose results are still in use."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.escapes: deque[Escape] = deque(maxlen=32)
        self.result: dict[str, list[Slot]] = {}
        """What a replay returns."""
        self.failed: tuple[Entry, int] | None = None
        """The latest call that raised, with the id of its exception."""
        self.devices: list[torch.device] | None = None
        self.has_backward = False
        self.fields = Fields()
        self._slots: dict[int, Slot] = {}
        self._random: _random.RandomState = {}
        self._bytes = self._largest = 0
        self._limits = _ENTRIES, _BYTES
        self._copies = float(_COPIED_CALLS)

    def known(self, tensor: Any) -> Slot | None:
        slot = self._slots.get(id(tensor))
        return slot if slot is not None and slot.ref() is tensor else None

    def is_weight(self, tensor: Any) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        if not isinstance(tensor, Tensor):
            return False
        slot = self.known(tensor)
        is_trained = tensor.requires_grad and tensor.is_leaf and tensor.grad is not None
        return is_trained or (slot is not None and slot.role == "weight")

    def begin(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        where: tuple[Place, Any],
        kind: Kind = "call",
        *,
        written: Sequence[Tensor] = (),
        draws: bool = False,
        opaque: bool = False,
    ) -> Entry:
        """Add a call. If it writes tensors, `draws` random numbers or is `opaque`, it must not have run yet."""
        inputs: list[Slot] = []

        def slot_of(value: Any) -> Slot:
            slot = self.known(value) or self._admit(value, counts=kind != "selection" or bool(inputs))
            if (opaque or slot.is_old) and slot.initial is None and slot.pin is None and kind != "selection":
                self._pin(slot, value)
            inputs.append(slot)
            return slot

        args, kwargs = encoded(args, slot_of), encoded(kwargs, slot_of) if kwargs else {}
        autocast = _torch.autocast_state()
        entry = Entry(function, args, kwargs, inputs, *where, kind, torch.is_grad_enabled(), autocast)
        if written:
            entry.written = [slot for slot in map(self.known, written) if slot is not None]
            for slot in entry.written:
                self._copy(slot.base)
                slot.pin = slot.base.pin = slot.rows = None
                entry.kind = "effect" if slot.role == "gradient" else entry.kind
        if opaque and self._copies > 0 and inputs:  # until it is known not to write to its arguments
            self._copies -= 1
            for slot in inputs:
                self._copy(slot.base)
        if draws:
            entry.random = _random.capture_torchs(self.devices)
            self._bytes += 5_000
        if opaque:
            entry.random = self._random_state()
            entry.nodes = range(_torch.next_node_number(), _UNFINISHED)
        self.entries.append(entry)
        return entry

    def finish(self, entry: Entry, result: Any, role: Any = "data") -> None:
        """Give the call's results their slots."""
        if entry.nodes:
            entry.nodes = range(entry.nodes.start, _torch.next_node_number())
        for tensor in (result,) if type(result) is Tensor else tensors_of(result):
            entry.outputs.append(self.known(tensor) or self._new_output(entry, tensor, role))
        if entry.random is not None and not entry.written:
            entry.written = [
                s for s in entry.inputs if isinstance(t := s.ref(), Tensor) and _torch.version(t) != s.base.version
            ]
            if entry.written:
                self._copies = float("inf")
        for slot in entry.written:
            slot.base.is_written = True
            if (tensor := slot.ref()) is not None:
                slot.base.version, slot.has_graph = _torch.version(tensor), tensor.requires_grad

    def fail(self, entry: Entry, error: BaseException) -> None:
        """The loop may catch the exception and go on, so the call is no part of the tape."""
        with contextlib.suppress(ValueError):
            self.entries.remove(entry)
        self.failed = entry, id(error)

    def spend(self, roots: Iterable[Slot]) -> None:
        """Mark what a backward pass from `roots` has gone through, and so freed the graph of."""
        pending = set(roots)
        for entry in reversed(self.entries):
            if not pending.isdisjoint(made := entry.made):
                sources = [slot for slot in entry.inputs if slot.has_graph]
                for slot in (*made, *sources):  # an RNN's state shares the graph of its outputs
                    slot.is_spent = True
                pending.difference_update(entry.outputs)
                pending.update(sources)
                if not pending:
                    break

    @property
    def is_full(self) -> bool:
        return len(self.entries) > self._limits[0] or self._bytes - 2 * self._largest > self._limits[1]

    @property
    def is_mid_step(self) -> bool:
        return self.has_backward or any(slot.has_graph for slot in self._in_use())

    def end_step(self) -> None:
        """Nothing so far will be replayed for its own sake."""
        self.forget_backward()
        self.has_backward, self.failed = False, None

    def forget_backward(self) -> None:
        self.result = {}
        for entry in self.entries:
            entry.is_old = True
        for slot in self._slots.values():
            slot.is_old, slot.pin = True, None

    def shorten(self, *, effects: bool = True) -> None:
        """Keep the step's `effects`, and the making of what is still in use and may turn out bad."""
        wanted = self._in_use()
        if not (wanted or effects or self.result):
            return self.clear()
        reads = self.is_full or len(self.entries) > _UNREAD_ENTRIES
        if reads:  # which waits for the device
            found = exact.find([slot.ref() for slot in wanted])
            wanted = [slot for slot, kinds in zip(wanted, found, strict=True) if slot.has_graph or kinds]
        results = [slot for slots in self.result.values() for slot in slots]
        roots = {entry for entry in self.entries if effects and entry.kind == "effect" and not entry.is_old}
        self.entries, inputs = sliced(self.entries, [*wanted, *results], roots, is_innocent if reads else None)
        for slot, value in inputs.items():
            if slot.initial is None:
                slot.initial, slot.pin, slot.is_written = value, None, False
        sizes = [size_of(value) for value in inputs.values()]
        self._bytes, self._largest = sum(sizes), max(sizes, default=0)
        # Any other tensor may have been written to by an entry that is gone, so it comes in anew when it is next used.
        unwritten = [slot for slot in inputs if slot.is_untouched]
        self._slots = {id(tensor): slot for slot in (*unwritten, *wanted) if (tensor := slot.ref()) is not None}
        self.escapes.clear()
        self._limits = max(_ENTRIES, 2 * len(self.entries)), max(_BYTES, 2 * (self._bytes - 2 * self._largest))
        if len(self.entries) > _MOST_ENTRIES or self._bytes - 2 * self._largest > _MOST_BYTES:
            self.clear()

    def clear(self) -> None:
        self.entries, self._slots, self._bytes, self._largest, self._limits = [], {}, 0, 0, (_ENTRIES, _BYTES)
        self.escapes.clear()
        self.result, self.failed = {}, None

    def _in_use(self) -> list[Slot]:
        """The tensors that the tape has made or written, that are alive, and that no past step has used up.

        Whole numbers cannot carry a NaN from one step to the next, so only this step's count.
        """
        made = {slot for entry in self.entries for slot in entry.made if not slot.is_spent and slot.role == "data"}
        alive = [(slot, tensor) for slot in made if isinstance(tensor := slot.ref(), Tensor)]
        for entry in self.entries if alive else ():
            if spent := [slot for slot in entry.inputs if slot.is_spent]:
                for slot in entry.made:  # past a `detach`, a new graph begins
                    slot.is_spent |= not slot.has_graph or any(each.has_graph for each in spent)
        return [slot for slot, t in alive if not slot.is_spent and (t.is_floating_point() or not slot.is_old)]

    def _new_output(self, entry: Entry, tensor: Tensor, role: Any) -> Slot:
        slot = Slot.of(tensor)
        if type(tensor) is not Tensor and isinstance(
            tensor, nn.Parameter
        ):  # which only holds its place among the outputs
            slot.role = "weight"
            return slot
        self._slots[id(tensor)], slot.role = slot, role
        if (base := _torch.base_of(tensor)) is not None:
            shares = (s for s in entry.inputs if (t := s.ref()) is base or _torch.base_of(t) is base)
            if (viewed := next(shares, None)) is not None:
                slot.view_of, slot.role = viewed.base, viewed.role
        if entry.kind == "selection" or (entry.joins and not tensor.is_nested and tensor.shape[:1] == (entry.joins,)):
            self._pin(slot, tensor)
        return slot

    def _admit(self, value: Any, counts: bool) -> Slot:
        if isinstance(value, np.ndarray):  # which is written to unseen, so each use has a copy of its own
            self._count(value)
            return Slot(weakref.ref(value), 0, initial=value.copy() if value.nbytes < _BYTES else value)
        slot = self._slots[id(value)] = Slot.of(value)
        if value.grad_fn is not None:
            number = _torch.node_number(value.grad_fn)
            maker = next((entry for entry in reversed(self.entries) if number in entry.nodes), None)
            if maker is not None and (source := Source.of(value, maker.nodes.start)):
                maker.unreturned[source] = slot
                maker.outputs.append(slot)
                return slot
            if self._note_alias(slot, value):
                return slot
        slot.initial = value if value.grad_fn is None else value.detach()
        slot.rows = self.fields.get(value) or self.fields.of_alias(value)
        if counts:
            self._count(value)
        return slot

    def _note_alias(self, slot: Slot, value: Tensor) -> bool:
        """Add the `as_subclass` that made `value` of a recent result, if one did. No mode sees that call."""
        node = value.grad_fn
        while node is not None and node.name() == "AliasBackward0":
            node, output = node.next_functions[0]
            wanted = node and (_torch.node_number(node), output)
            for entry in reversed(self.entries[-_RECENT:]) if wanted else ():
                if source := next((each for each in entry.outputs if each.node == wanted), None):
                    args, where = (source, type(value)), (entry.place, entry.module)
                    cast = Entry(Tensor.as_subclass, args, {}, [source], *where, "call", True, (), outputs=[slot])
                    self.entries.append(cast)
                    slot.view_of = source.base
                    return True
        return False

    def _pin(self, slot: Slot, tensor: Tensor) -> None:
        """Keep data in memory until the step ends, so that a replay can start from it."""
        if not slot.has_graph and slot.role == "data":
            slot.pin = tensor
            self._count(tensor)

    def _copy(self, slot: Slot) -> None:
        value = slot.initial
        if isinstance(value, Tensor) and value is slot.ref() and 0 < size_of(value) < _BYTES:
            slot.initial = value.detach().clone().requires_grad_(value.requires_grad)
            self._count(value)

    def _count(self, value: Any) -> None:
        size = size_of(value)
        self._bytes, self._largest = self._bytes + size, max(self._largest, size)

    def _random_state(self) -> _random.RandomState:
        """Most calls draw from few generators, or none, so entries share the states that have not changed."""
        state, last = _random.capture(self.devices), self._random
        if last.get("python") == state["python"]:
            state["python"] = last["python"]
        else:
            self._bytes += 20_000
        self._bytes += 5_000
        self._random = state
        return state
