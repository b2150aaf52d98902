"""Where the replay of a step starts: from its data, as far back as that has the rows of the model's argument."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sapwood._finite import exact
from sapwood._tensors import floating_values
from sapwood.guard.tape.entries import Entry, Slot
from sapwood.guard.tape.slicing import Cut, Slice, is_innocent, only_fetches, sliced

_SHORT = 256
"""A step of more entries than this starts from the latest finite values."""
LONG = 2000
"""One of more than this is replayed only for its origin."""


def step_in(entries: Sequence[Entry], wanted: Collection[Slot], roots: Collection[Entry]) -> tuple[Slice, bool]:
    """The step, and whether the rows of its inputs are its samples."""
    cut = _at_data(entries)
    step = sliced(entries, wanted, roots, cut)
    if len(step.entries) > _SHORT:
        step = sliced(entries, wanted, roots, cut := is_innocent)
    if (argument := _first_argument(step.entries)) is None or len(step.entries) > LONG:
        return step, True
    batches, in_pieces = _assembled(step, argument)
    if batches:
        step = sliced(entries, wanted, roots, lambda entry, values: values.keys() <= batches or cut(entry, values))
    return step, argument not in in_pieces


def _at_data(entries: Sequence[Entry]) -> Cut:
    """A step's data is what is old, what is taken from a dataset, and what is made from nothing."""
    from_outside = {slot.base for entry in entries for slot in entry.inputs if slot.initial is not None}
    for entry in entries:
        if any(slot.base in from_outside for slot in entry.inputs):
            from_outside.update(slot.base for slot in entry.made)

    def cut(entry: Entry, values: dict[Slot, Tensor]) -> bool:
        is_made_up = all(slot.base not in from_outside for slot in entry.inputs)
        is_data = entry.is_old or entry.kind == "selection" or is_made_up or only_fetches(entry)
        return is_data and is_innocent(entry, values)

    return cut


def _first_argument(entries: Sequence[Entry]) -> Slot | None:
    """The first batch that is given to a module or, in a loop that has none, meets a weight."""
    calls = (entry for entry in entries if entry.called is not None or any(slot.has_graph for slot in entry.inputs))
    return next((slot for entry in calls for slot in entry.inputs if len(_shape(slot.at_hand())) > 1), None)


def _assembled(step: Slice, argument: Slot) -> tuple[set[Slot], set[Slot]]:
    """The first tensors with the rows of `argument` that were put together from pieces, such as single samples.

    A replay can start from those in the first set. Those in the second hold bad values that were born in their making.
    """
    batches: set[Slot] = set()
    in_pieces: set[Slot] = set()
    rows = _shape(argument.at_hand())[:1]
    last_made = {slot: position for position, entry in enumerate(step.entries) for slot in entry.made}
    for slot, position in sorted(last_made.items(), key=lambda item: item[1]):
        if (tensor := slot.at_hand()) is None or _shape(tensor)[:1] != rows:
            continue
        making, sources = sliced(step.entries[: position + 1], [slot], (), lambda _, values: values.keys() <= batches)
        sources = {source: step.inputs.get(source, value) for source, value in sources.items()}
        if _has_rows(tensor, making, sources):
            continue
        is_rollout = any(entry.kind == "selection" for entry in making)  # whose bad value is named where it was stored
        bad = _count_bad(tensor)
        is_passed_on = not bad or (not is_rollout and bad <= sum(map(_count_bad, sources.values())))
        (batches if is_passed_on else in_pieces).add(slot)
    return batches, in_pieces


def _has_rows(batch: Tensor, making: Sequence[Entry], sources: dict[Slot, Any]) -> bool:
    """Whether the samples of `batch` are the rows of one of the values that it was made from."""
    size, shapes = len(batch), [shape for shape in map(_shape, sources.values()) if shape]
    if size == 1 or not shapes or any(slot.rows for slot in sources):
        return True
    if size > 2 and any(entry.joins == size for entry in making):
        return False  # a piece may happen to be as long as the batch
    wide = [shape[0] for shape in shapes if len(shape) >= batch.ndim > 1 and shape[0] > 1]  # flattened, or time first
    return any(shape[0] == size for shape in shapes) or any(not size % n or n == batch.shape[1] for n in wide)


def _shape(value: Any) -> tuple[int, ...]:
    return () if value is None or getattr(value, "is_nested", False) else tuple(value.shape)


def _count_bad(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(np.count_nonzero(~np.isfinite(value)))
    values = None if value is None else floating_values(value)
    return 0 if values is None else int(exact.non_finite(values).sum())
