"""Records the torch calls of a loop, and keeps of them only what a replay of the present step could need.

Each call is an entry, and each tensor a slot. The call of a module is one opaque entry. So the loop

    x = table[rows]
    model(x).mean().backward()

leaves four entries, in which `table` and `rows` are inputs, since no entry makes them:

    s2 = __getitem__(s0, s1);  s3 = model(s2);  s4 = mean(s3);  backward(s4)

A slot refers to its tensor weakly, so the tape keeps no graph and no activation alive. Recording does only what cannot
be done later: it copies an input before a write, keeps the random state before a draw, and offers the keeper the data
that a replay could start from. When a step begins, or the tape is full, `shorten` drops what nothing depends on.

The exception of a signal's handler may arrive at any line here. So an entry or a slot is added only once it is whole,
and a slot whose entry is missing counts as an input.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _random, _torch
from sapwood._finite import exact
from sapwood.watching.tape import liveness
from sapwood.watching.tape.arguments import Encoder
from sapwood.watching.tape.entries import Entry, Kind, tensors_of
from sapwood.watching.tape.keeper import BUDGET, Keeper
from sapwood.watching.tape.places import CallSite
from sapwood.watching.tape.rows import BatchFields, Loaded
from sapwood.watching.tape.slicing import Slice, can_be_input, sliced
from sapwood.watching.tape.slots import NodeOutput, Role, Slot, nothing

_ENTRIES = 2048
_BYTES = 16 << 20
"""Past either of these the tape is full (`test_memory_stays_flat_over_a_long_evaluation`)."""
_MOST_ENTRIES = 100_000
_MOST_RANDOM_BYTES = BUDGET * 3 // 4
"""A tape whose values in use need more than either of these starts afresh."""
_UNREAD_ENTRIES = 128
"""So many entries are carried over an update unread, since a look at their values waits for the device."""
_COPIED_CALLS = 8
"""The inputs of so many opaque calls are copied, to learn whether the model writes to its arguments."""
_RECENT = 256
"""So many entries are searched for the tensor behind an alias (`test_a_result_that_is_cast_to_a_subclass`)."""
_ESCAPES = 32
"""So many are remembered. Only the latest can be what a loop has just raised over."""
_TORCH_STATE_BYTES = 5_000
_PYTHON_STATE_BYTES = 20_000
"""The sizes of the generators' states."""
_UNFINISHED = sys.maxsize


class Escape(NamedTuple):
    """A tensor that became a Python value, on which the loop may have branched. An array's value is not kept."""

    slot: Slot
    place: CallSite
    value: Any


class Tape:
    """The calls since the latest update, and those older ones whose results are still in use."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.escapes: deque[Escape] = deque(maxlen=_ESCAPES)
        self.result: dict[str, list[Slot]] = {}
        """What a replay returns."""
        self.failed: tuple[Entry, int] | None = None
        """The latest call that raised, with the id of its exception."""
        self.devices: list[torch.device] | None = None
        self.has_backward = False
        self.forgotten_passes = 0
        """How many of this step's backward passes were finite, and have been dropped."""
        self.fields = BatchFields()
        self._slots: dict[int, Slot] = {}
        self._keeper = Keeper()
        self._encoder = Encoder(self._add_input, self._keeper)
        self._latest_calls: dict[CallSite, Entry] = {}
        """This step's latest call of a model from each place, and a loader's latest batch: the present batch."""
        self._latest_loaded: Loaded | None = None
        self._python_random: Any = None
        self._random_bytes = 0
        self._entry_limit = _ENTRIES
        self._byte_limit = _BYTES
        self._calls_to_copy = _COPIED_CALLS
        self._models_write = False

    # What the tape knows

    def known(self, tensor: Any) -> Slot | None:
        """Give the slot of `tensor`, if it has one."""
        slot = self._slots.get(id(tensor))
        return slot if slot is not None and slot.ref() is tensor else None

    def is_weight(self, tensor: Any) -> bool:
        """Whether this is a parameter, a plain tensor that is trained, or the `.data` of either."""
        if isinstance(tensor, nn.Parameter):
            return True
        if not isinstance(tensor, Tensor):
            return False
        if tensor.requires_grad and tensor.is_leaf and tensor.grad is not None:
            return True
        slot = self.known(tensor)
        return slot is not None and slot.role == "weight"

    @property
    def is_full(self) -> bool:
        """Whether it is time to `shorten`. That waits for the device, so one large pair of tensors is no reason."""
        if len(self.entries) > self._entry_limit or self._random_bytes > BUDGET:
            return True
        return self._keeper.growth - 2 * self._keeper.largest + self._random_bytes > self._byte_limit

    @property
    def is_mid_step(self) -> bool:
        if self.has_backward:
            return True
        return any(slot.has_graph for slot in liveness.in_use(self.entries, self._slots.values()))

    # Recording

    def begin(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        where: tuple[CallSite, Any],
        kind: Kind = "call",
        *,
        written: Sequence[Tensor] = (),
        draws: bool = False,
        opaque: bool = False,
    ) -> Entry:
        """Add a call. If it writes tensors, `draws` random numbers or is `opaque`, it must not have run yet."""
        place, module = where
        if type(function) is MethodType:
            function, args = _unbound(function, args)
        entry = Entry(function, place, kind, torch.is_grad_enabled(), _torch.autocast_state(), is_opaque=opaque)
        if isinstance(module, nn.Module):
            entry.module = weakref.ref(module)
        entry.encoded_args = self._encoder.each(args, entry)
        if kwargs:
            entry.encoded_kwargs = self._encoder.by_name(kwargs, entry)
        if written:
            self._before_write(entry, written)
        if opaque:
            self._before_opaque(entry)
        elif draws:
            entry.random = _random.capture_torchs(self.devices)
            self._random_bytes += _TORCH_STATE_BYTES
        if self._keeper.size > self._keeper.limit:
            self._trim()
        self.entries.append(entry)
        return entry

    def finish(self, entry: Entry, result: Any, role: Any = "data") -> None:
        """Give the call's results their slots, and note what it has written."""
        if entry.is_opaque:
            entry.nodes = range(entry.nodes.start, _torch.next_node_number())
        if type(result) is Tensor:
            self._add_output(entry, result, role)
        elif result is not None:
            for tensor in tensors_of(result):
                self._add_output(entry, tensor, role)
        if entry.written or entry.random is not None:
            self._after_write(entry)
        if self._keeper.size > self._keeper.limit:
            self._trim()

    def fail(self, entry: Entry, error: BaseException) -> None:
        """Take a call that raised off the tape, since the loop may catch the exception and go on."""
        for position in reversed(range(len(self.entries))):
            if self.entries[position] is entry:
                del self.entries[position]
                break
        self.failed = entry, id(error)

    def spend(self, roots: Iterable[Slot]) -> None:
        """Mark what a backward pass from `roots` has gone through."""
        liveness.mark_spent(self.entries, roots)

    # Forgetting

    def end_step(self) -> None:
        """Note that nothing so far will be replayed for its own sake, and let go of the step's batch."""
        self._make_old()
        self.has_backward = False
        self.forgotten_passes = 0
        self.failed = None
        self._latest_calls.clear()
        self._latest_loaded = None
        if self._keeper.size > self._keeper.budget:
            self._keeper.trim()

    def forget_backward(self) -> None:
        """Note that the backward passes so far need not be replayed."""
        self.forgotten_passes += sum(entry.name == "backward" for entry in self.entries if not entry.is_old)
        self._make_old()

    def shorten(self, *, effects: bool = True) -> None:
        """Drop all but the step's `effects`, and the making of what is still in use and may turn out bad."""
        wanted = liveness.in_use(self.entries, self._slots.values())
        if not (wanted or effects or self.result):
            self.clear()
            return
        reads_values = self.is_full or len(self.entries) > _UNREAD_ENTRIES
        if reads_values:
            found = exact.find([slot.ref() for slot in wanted])
            wanted = [slot for slot, bad_values in zip(wanted, found, strict=True) if slot.has_graph or bad_values]
        roots = set()
        if effects:
            roots = {entry for entry in self.entries if entry.kind == "effect" and not entry.is_old}
        results = [slot for slots in self.result.values() for slot in slots]
        cut = can_be_input if reads_values else None
        self._keep_only(sliced(self.entries, [*wanted, *results], roots, cut), wanted)
        if len(self.entries) > _MOST_ENTRIES or self._random_bytes > _MOST_RANDOM_BYTES:
            self.clear()

    def clear(self) -> None:
        """Drop every entry. What is known of loaders' batches stays."""
        self._slots = {}
        self.entries = []
        self.escapes.clear()
        self.result = {}
        self.failed = None
        self._latest_calls.clear()
        self._keeper.keep_only(())
        self._random_bytes = 0
        self._entry_limit = _ENTRIES
        self._byte_limit = _BYTES

    def forget_tensors(self) -> None:
        """Drop every reference to a tensor, weak ones too, which `torch.utils.swap_tensors` refuses.

        The entries and slots are emptied, since the caller of a running entry still has that one.
        """
        entries = list(self.entries)
        if self.failed is not None:
            entries.append(self.failed[0])
        slots = list(self._slots.values())
        for entry in entries:
            slots += [*entry.inputs, *entry.outputs, *entry.objects]
            entry.encoded_args = ()
            entry.encoded_kwargs = {}
        for slot in slots:
            slot.ref = slot.base.ref = nothing
        self.clear()
        self._keeper.forget_tensors()
        self.fields.clear()

    # The parts of `begin` and `finish`

    def _add_input(self, value: Any, entry: Entry) -> Slot:
        """Give a tensor or an array its slot, as the next input of `entry`."""
        slot = self._slots.get(id(value))
        if slot is None or slot.ref() is not value:
            slot = self._admit(value, entry)
        elif slot.held is None and (entry.is_opaque or (slot.is_old and not slot.is_input)):
            self._keep_as_start(slot, value, entry)
        entry.inputs.append(slot)
        return slot

    def _keep_as_start(self, slot: Slot, tensor: Tensor, entry: Entry) -> None:
        """Hold a model's argument, or a value from an earlier step, so that a replay can start from it."""
        if slot.has_graph or slot.role != "data" or slot.is_copied or entry.kind == "selection":
            return
        self._keeper.keep(slot, tensor, may_be_batch=entry.is_opaque and entry.grad_enabled)

    def _admit(self, value: Any, entry: Entry) -> Slot:
        """Make the slot of a value that the tape has not seen."""
        if isinstance(value, np.ndarray):  # which is written to unseen, so each use has a slot of its own
            slot = Slot(weakref.ref(value), is_input=True)
            self._keeper.keep_array(slot, value)
            return slot
        slot = Slot(weakref.ref(value), _torch.version(value), has_graph=value.requires_grad)
        if value.grad_fn is not None:
            slot.node = _torch.node_number(value.grad_fn), value.output_nr
        if slot.node is None or not (self._add_unreturned(slot, value) or self._add_alias(slot, value)):
            slot.is_input = True
            slot.rows = self.fields.get(value) or self.fields.of_alias(value)
            if slot.rows is not None:
                self._latest_loaded = slot.rows.batch
            self._keeper.keep(
                slot,
                value,
                may_be_batch=slot.rows is not None or (entry.is_opaque and entry.grad_enabled),
                is_source=entry.kind == "selection" and not entry.inputs,
            )
        self._slots[id(value)] = slot
        return slot

    def _add_unreturned(self, slot: Slot, value: Tensor) -> bool:
        """Add `value` to the outputs of the opaque call that made it and did not return it, if there is one."""
        assert slot.node is not None
        for entry in reversed(self.entries):
            if slot.node[0] in entry.nodes and (output := NodeOutput.of(value, entry.nodes.start)):
                entry.unreturned[output] = slot
                entry.outputs.append(slot)
                return True
        return False

    def _add_alias(self, slot: Slot, value: Tensor) -> bool:
        """Add the `as_subclass` that made `value` of a recent result, if one did. No mode sees that call."""
        node = value.grad_fn
        while node is not None and node.name() == "AliasBackward0":
            node, output = node.next_functions[0]
            found = None if node is None else self._recent_output((_torch.node_number(node), output))
            if found is not None:
                maker, source = found
                cast = Entry(
                    function=Tensor.as_subclass,
                    place=maker.place,
                    kind="call",
                    grad_enabled=True,
                    autocast=(),
                    encoded_args=(source, type(value)),
                    inputs=[source],
                    outputs=[slot],
                    module=maker.module,
                )
                slot.view_of = source.base
                self.entries.append(cast)
                return True
        return False

    def _recent_output(self, node: tuple[int, int]) -> tuple[Entry, Slot] | None:
        for entry in reversed(self.entries[-_RECENT:]):
            for slot in entry.outputs:
                if slot.node == node:
                    return entry, slot
        return None

    def _add_output(self, entry: Entry, tensor: Tensor, role: Role) -> None:
        """Give a tensor its slot, as the next output of `entry`."""
        slot = self._slots.get(id(tensor))
        if slot is not None and slot.ref() is tensor:
            entry.outputs.append(slot)
            return
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):  # it only takes its place among the outputs
            entry.outputs.append(Slot(nothing, role="weight", has_graph=tensor.requires_grad))
            return
        slot = Slot(weakref.ref(tensor), _torch.version(tensor), role, tensor.requires_grad)
        if slot.has_graph and (node := tensor.grad_fn) is not None:
            slot.node = _torch.node_number(node), tensor.output_nr
        base = _torch.base_of(tensor)
        if base is not None:
            _note_view(slot, base, entry.inputs)
        entry.outputs.append(slot)
        self._slots[id(tensor)] = slot
        if slot.has_graph or slot.role != "data":
            return
        # Rows that were taken or stacked are likely a batch, from which a replay should start.
        if entry.kind == "selection" or (entry.joins and _is_stacked(tensor, entry)):
            self._keeper.keep(slot, tensor)

    def _before_write(self, entry: Entry, written: Sequence[Tensor]) -> None:
        entry.written = [slot for slot in map(self.known, written) if slot is not None]
        for slot in entry.written:
            self._keeper.before_write(slot.base)
            if slot.role == "gradient":
                entry.kind = "effect"

    def _before_opaque(self, entry: Entry) -> None:
        if entry.inputs and (self._calls_to_copy > 0 or self._models_write):
            self._calls_to_copy -= 1
            for slot in entry.inputs:
                self._keeper.before_write(slot.base)
        state = _random.capture(self.devices)
        if state["python"] != self._python_random:
            self._python_random = state["python"]
            self._random_bytes += _PYTHON_STATE_BYTES
        state["python"] = self._python_random  # few models draw from it, so entries share one
        self._random_bytes += _TORCH_STATE_BYTES
        entry.random = state
        entry.nodes = range(_torch.next_node_number(), _UNFINISHED)
        if entry.grad_enabled:
            self._latest_calls[entry.place] = entry
            self._keeper.limit = self._keeper.budget  # what was the present batch may be so no longer

    def _after_write(self, entry: Entry) -> None:
        if not entry.written:  # an opaque call or a draw, whose writes show only in the versions
            for slot in entry.inputs:
                tensor = slot.ref()
                if isinstance(tensor, Tensor) and _torch.version(tensor) != slot.base.version:
                    entry.written = (*entry.written, slot)
                    self._models_write = True
        for slot in entry.written:
            base = slot.base
            base.is_written = True
            tensor = slot.ref()
            if tensor is not None:
                base.version = _torch.version(tensor)
                slot.has_graph = tensor.requires_grad
            for each in (slot, base):  # a spare copy is stale now, and the tensor itself may have got a graph
                if each.held is not None and not each.is_copied:
                    self._keeper.release(each)

    def _trim(self) -> None:
        """Bring the keeper within its budget."""
        batch = liveness.batch_of(self._latest_calls.values(), self.entries)
        for slot in self._slots.values():
            if slot.rows is not None and slot.rows.batch is self._latest_loaded and slot.is_input:
                batch.add(slot)
        self._keeper.trim(batch)

    # The parts of forgetting

    def _make_old(self) -> None:
        self.result = {}
        for entry in self.entries:
            entry.is_old = True
        for slot in self._slots.values():
            slot.is_old = True
        self._keeper.release_results()

    def _keep_only(self, kept: Slice, wanted: Sequence[Slot]) -> None:
        for slot, value in kept.inputs.items():
            if slot in kept.cuts or not slot.is_input:
                self._make_input(slot, value)
        # Any other tensor may have been written to by an entry that is gone, so it comes in anew when it is next used.
        unwritten = [slot for slot in kept.inputs if slot.is_untouched]
        slots = {id(tensor): slot for slot in (*unwritten, *wanted) if (tensor := slot.ref()) is not None}
        self._slots = slots
        self.entries = kept.entries
        self.escapes.clear()

        used = set(kept.inputs)
        for entry in kept.entries:
            used.update(entry.inputs, entry.outputs, entry.objects)
        entries = set(kept.entries)
        self._latest_calls = {place: entry for place, entry in self._latest_calls.items() if entry in entries}
        self._random_bytes = _size_of_random_states(kept.entries)
        self._keeper.keep_only(used, reserved=min(self._random_bytes, _MOST_RANDOM_BYTES))
        if self._keeper.size > self._keeper.limit:
            self._trim()
        # What is left must double before the next time, or a long rollout would be shortened at each call.
        self._entry_limit = max(_ENTRIES, 2 * len(self.entries))
        self._byte_limit = max(_BYTES, 2 * (self._keeper.growth - 2 * self._keeper.largest + self._random_bytes))

    def _make_input(self, slot: Slot, value: Any) -> None:
        """Let `slot` start from its present `value`, since the entries that made it are dropped."""
        if slot.is_copied:
            self._keeper.release(slot)
        if slot.base.is_written:  # the write, which is no longer replayed, may have moved its rows
            slot.rows = None
        slot.is_input = True
        slot.is_written = slot.is_copied = False
        if slot.held is None and isinstance(value, Tensor):
            self._keeper.keep(slot, value)


def _unbound(method: Any, args: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Make a module or an optimizer the first argument of its method, so that it is only borrowed."""
    if isinstance(method.__self__, nn.Module | Optimizer):
        return method.__func__, (method.__self__, *args)
    return method, args


def _note_view(slot: Slot, base: Tensor, inputs: Sequence[Slot]) -> None:
    """Tie `slot`, which is a view of `base`, to the input that shares its memory."""
    for viewed in inputs:
        tensor = viewed.ref()
        if tensor is base or _torch.base_of(tensor) is base:
            slot.view_of = viewed.view_of or viewed
            slot.role = viewed.role
            return


def _is_stacked(tensor: Tensor, entry: Entry) -> bool:
    """Whether `tensor` has one row for each tensor in the list that `entry` took."""
    return not tensor.is_nested and tensor.shape[:1] == (entry.joins,)


def _size_of_random_states(entries: Sequence[Entry]) -> int:
    states = [entry.random for entry in entries if entry.random is not None]
    pythons = {id(state["python"]) for state in states if "python" in state}
    return len(states) * _TORCH_STATE_BYTES + len(pythons) * _PYTHON_STATE_BYTES
