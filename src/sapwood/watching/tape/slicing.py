"""The entries of a tape that some values, and its effects, depend on."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from sapwood._finite import exact
from sapwood.watching.tape.entries import Entry, Slot

Cut = Callable[[Entry, dict[Slot, Tensor]], bool]
"""Whether an entry may be left out, and these values, which it made, be inputs."""

_CASTS = ("long", "int", "to", "type", "type_as")


class Slice(NamedTuple):
    entries: list[Entry]
    inputs: dict[Slot, Any]
    """The values that they start from: tensors from outside, and those whose making was left out."""


def sliced(entries: Sequence[Entry], wanted: Collection[Slot], roots: Collection[Entry], cut: Cut | None) -> Slice:
    """The `roots`, and all that they and the `wanted` slots need, back to the values at hand that `cut` takes."""
    needed: dict[Slot, set[Slot]] = defaultdict(set)  # by base, since a write to one view is a write to all
    for slot in wanted:
        needed[slot.base].add(slot)
    kept, inputs = [], {}
    written_later: set[Slot] = set()
    refills: dict[Slot, Entry] = {}  # the inputs that a write, which was left out, gave their values
    reused: set[Entry] = set()
    for entry in reversed(entries):
        targets = {slot for slot in entry.outputs if slot in needed.get(slot.base, ())}
        for slot in entry.written:
            targets.update(needed.get(slot.base, ()))
        values = _at_hand(targets, written_later) if cut and targets and entry not in roots else None
        if cut and values and cut(entry, values):
            inputs.update(values)
            refills.update(dict.fromkeys(values if entry.written else (), entry))
            for slot in targets:
                needed[slot.base].discard(slot)
        elif targets or entry in roots:
            kept.append(entry)
            for slot in entry.outputs:
                needed[slot.base].discard(slot)
            for slot in entry.inputs:
                needed[slot.base].add(slot)
                if slot in refills:
                    reused.add(refills[slot])
        written_later.update(slot.base for slot in entry.written)
    if reused:  # one input cannot be both the labels before they were refilled and those after
        return sliced(entries, wanted, {*roots, *reused}, cut)
    outside = {
        slot: slot.ref() if slot.initial is None else slot.initial for group in needed.values() for slot in group
    }
    return Slice(kept[::-1], outside | inputs)


def is_innocent(entry: Entry, values: dict[Slot, Tensor]) -> bool:
    """Whether no bad value was born in the making of `values`. Leaving that out is what keeps a long rollout short."""
    if not entry.is_old and entry.kind != "selection":
        if not all(tensor.dim() for tensor in values.values()):  # a lone number is no batch
            return False
        if entry.name in _CASTS and not all(tensor.is_floating_point() for tensor in values.values()):
            return False  # an index that was made of a NaN looks finite
    return only_fetches(entry) or not any(exact.find(list(values.values())))


def only_fetches(entry: Entry) -> bool:
    """Whether it takes rows that the tape did not make, or converts an array that nothing holds any more.

    A bad value in its result is then an input, since no entry made it.
    """
    if entry.kind == "selection":
        return entry.inputs[0].initial is not None and not entry.inputs[0].is_written
    return bool(entry.inputs) and all(isinstance(s.initial, np.ndarray) and s.ref() is None for s in entry.inputs)


def _at_hand(slots: set[Slot], written_later: set[Slot]) -> dict[Slot, Tensor] | None:
    """The values of all these slots, or None if one is gone or has changed since."""
    values = {slot: t for slot in slots if slot.base not in written_later and (t := slot.at_hand()) is not None}
    return values if len(values) == len(slots) else None
