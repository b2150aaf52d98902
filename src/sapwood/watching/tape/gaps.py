"""Finds the entries that cannot be replayed, since something that they were given is gone.

A tape holds little of what the script has dropped. After `x = normalise(raw); del raw`, the call of `normalise` may
lack its argument. A replay can still start from `x`, if that is in memory. If it is not, then all that was computed
from `x` is lost too, up to its backward pass, and the step's other micro-batches are replayed without that one.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood.watching.tape.arguments import Whole, leaves_given
from sapwood.watching.tape.borrowed import Borrowed
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.slots import Slot


class Gaps(NamedTuple):
    entries: set[Entry]
    """Those that cannot run."""
    slots: set[Slot]
    """Those that can neither be made again nor be found in memory."""


def gaps_in(entries: Sequence[Entry], state: Collection[int]) -> Gaps:
    """Find what a tape has lost. `state` has the ids of the tensors that a replay puts back by itself."""
    inputs = {slot for entry in entries for slot in entry.inputs if slot.is_input}
    gaps = Gaps(entries=set(), slots={slot for slot in inputs if id(slot.ref()) not in state and is_lost(slot)})
    last_write = {slot.base: position for position, entry in enumerate(entries) for slot in entry.written}
    for position, entry in enumerate(entries):
        if gaps.slots.isdisjoint(entry.inputs) and not lacks_an_object(entry):
            continue
        gaps.entries.add(entry)
        for slot in entry.made:
            is_final = last_write.get(slot.base, position) <= position
            if is_final and slot.at_hand() is not None:
                gaps.slots.discard(slot)
            else:
                gaps.slots.add(slot)
    return gaps


def is_lost(slot: Slot) -> bool:
    """Whether an input is gone, or has no copy and has been written to so that it would look bad from the start."""
    value = slot.first_value()
    if value is None:
        return True
    if slot.is_copied or not isinstance(value, Tensor):
        return False
    has_changed = slot.is_written or (value is slot.ref() and _torch.version(value) != slot.version)
    return has_changed and bool(exact.find([value])[0])


def lacks_an_object(entry: Entry) -> bool:
    """Whether a model, an optimizer, a parameter or a large object that `entry` was given is gone."""
    for leaf in leaves_given(entry):
        if isinstance(leaf, Borrowed) and leaf() is None:
            return True
        if isinstance(leaf, Whole) and leaf.slot.first_value() is None:
            return True
    return False
