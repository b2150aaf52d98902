"""Finds the entries of a tape that some values, and its effects, depend on.

It walks the tape backwards with the slots that are still needed. An entry that makes or writes one of them is kept,
and its inputs are needed in turn. With the backward pass as the root of

    x = table[rows];  mean = x.mean();  loss = model(x);  loss.backward()

`mean` is left out, and `table` and `rows` are the inputs. A cut stops the walk sooner: if `x` is still in memory and
the cut takes it, the selection is left out too, and `x` is the only input.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sapwood._finite import exact
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.slots import Slot

Cut = Callable[[Entry, dict[Slot, Tensor]], bool]
"""Whether an entry may be left out, and these values, which it made, be inputs."""

_CASTS = ("long", "int", "to", "type", "type_as")
"""An index that these make of a NaN looks finite (`test_a_nan_that_becomes_an_index_late_in_a_long_step`)."""


class Slice(NamedTuple):
    entries: list[Entry]
    inputs: dict[Slot, Any]
    """The values that they start from, with None for one that is gone."""
    cuts: set[Slot]
    """The inputs whose making was left out. The others came from outside."""


class _Needed:
    """The slots that the walk has yet to find the making of."""

    def __init__(self) -> None:
        self.slots: dict[Slot, None] = {}
        self._by_base: dict[Slot, set[Slot]] = defaultdict(set)

    def add(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.slots[slot] = None
            self._by_base[slot.base].add(slot)

    def remove(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.slots.pop(slot, None)
            self._by_base[slot.base].discard(slot)

    def made_by(self, entry: Entry) -> set[Slot]:
        """Give those that `entry` makes or writes. A write to one view is a write to all."""
        found = self.slots.keys() & entry.outputs
        for slot in entry.written:
            found.update(self._by_base[slot.base])
        return found


def sliced(entries: Sequence[Entry], wanted: Collection[Slot], roots: Collection[Entry], cut: Cut | None) -> Slice:
    """Find the `roots`, and all that they and the `wanted` slots need, back to the values at hand that `cut` takes."""
    needed = _Needed()
    needed.add(wanted)
    kept: list[Entry] = []
    cuts: dict[Slot, Tensor] = {}
    written_later: set[Slot] = set()
    refilled_by: dict[Slot, Entry] = {}  # the cuts that got their values from a write
    needed_refills: set[Entry] = set()
    for entry in reversed(entries):
        is_root = entry in roots
        if not (is_root or entry.written) and needed.slots.keys().isdisjoint(entry.outputs):
            continue
        targets = needed.made_by(entry)
        values = None
        if cut is not None and not is_root:
            values = _at_hand(targets, written_later)
        if cut is not None and values and cut(entry, values):
            cuts.update(values)
            needed.remove(targets)
            if entry.written:
                refilled_by.update(dict.fromkeys(values, entry))
        elif targets or is_root:
            kept.append(entry)
            needed.remove(entry.outputs)
            needed.add(entry.inputs)
            needed_refills.update(map(refilled_by.__getitem__, refilled_by.keys() & entry.inputs))
        for slot in entry.written:
            written_later.add(slot.base)
    # One input cannot be the labels both before and after a refill
    # (`test_labels_that_are_refilled_between_two_uses_are_replayed_as_they_were`).
    if needed_refills:
        return sliced(entries, wanted, {*roots, *needed_refills}, cut)
    outside = {slot: slot.first_value() for slot in needed.slots}
    return Slice(entries=kept[::-1], inputs=outside | cuts, cuts=set(cuts))


def can_be_input(entry: Entry, values: dict[Slot, Tensor]) -> bool:
    """Whether no bad value was born in the making of `values`. Leaving that out is what keeps a long rollout short."""
    if not entry.is_old and entry.kind != "selection":
        if not all(tensor.dim() for tensor in values.values()):  # a lone number is no batch
            return False
        if entry.name in _CASTS and not all(tensor.is_floating_point() for tensor in values.values()):
            return False
    return only_fetches(entry) or not any(exact.find(list(values.values())))


def only_fetches(entry: Entry) -> bool:
    """Whether it takes rows that the tape did not make, or converts an array that nothing holds any more.

    A bad value in its result is then an input, since no entry made it.
    """
    if entry.kind == "selection":
        source = entry.inputs[0]
        return source.is_input and not source.is_written
    return bool(entry.inputs) and all(map(_is_dropped_array, entry.inputs))


def _is_dropped_array(slot: Slot) -> bool:
    return isinstance(slot.held, np.ndarray) and slot.ref() is None


def _at_hand(slots: set[Slot], written_later: set[Slot]) -> dict[Slot, Tensor] | None:
    """Give the values of all these slots, or None if one is gone or has changed since."""
    values = {}
    for slot in slots:
        tensor = slot.at_hand()
        if tensor is None or slot.base in written_later:
            return None
        values[slot] = tensor
    return values
