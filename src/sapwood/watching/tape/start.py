"""Where the replay of a step starts: from its data, as far back as that has the rows of the model's argument."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sapwood._finite import exact
from sapwood._tensors import floating_values
from sapwood.watching.tape.entries import Entry, Slot
from sapwood.watching.tape.slicing import Cut, Slice, is_innocent, only_fetches, sliced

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
    batches, has_rows = _assembled(step, argument)
    if batches:
        step = sliced(entries, wanted, roots, lambda entry, values: values.keys() <= batches or cut(entry, values))
    return step, has_rows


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


def _assembled(step: Slice, argument: Slot) -> tuple[set[Slot], bool]:
    """The first tensors with the rows of `argument` that were put together from pieces, such as single samples.

    One whose bad values were born in its making is left out. The replay then starts from the pieces, which gives False.
    """
    batches: set[Slot] = set()
    has_rows = True
    rows = _shape(argument.at_hand())[:1]
    last_made = {slot: position for position, entry in enumerate(step.entries) for slot in entry.made}
    for slot, position in sorted(last_made.items(), key=lambda item: item[1]):
        if (tensor := slot.at_hand()) is None or _shape(tensor)[:1] != rows:
            continue
        making, sources = sliced(step.entries[: position + 1], [slot], (), lambda _, values: values.keys() <= batches)
        sources = {source: step.inputs.get(source, value) for source, value in sources.items()}
        if _has_rows(tensor, making, sources):
            continue
        bad = _count_bad(tensor)
        if not bad or (not any(map(_reads_a_buffer, making)) and bad <= sum(map(_count_bad, sources.values()))):
            batches.add(slot)
        elif slot is argument or not exact.find([tensor])[0].could_be_mask:
            has_rows = False
    return batches, has_rows


def _reads_a_buffer(entry: Entry) -> bool:
    """Whether it takes a minibatch from a rollout, whose bad value is named at the line that stored it."""
    return entry.kind == "selection" and entry.name == "__getitem__" and not only_fetches(entry)


def _has_rows(batch: Tensor, making: Sequence[Entry], sources: dict[Slot, Any]) -> bool:
    """Whether the samples of `batch` are the rows of one of the values that it was made from."""
    size, shapes = len(batch), [shape for shape in map(_shape, sources.values()) if shape]
    if size == 1 or any(slot.rows for slot in sources):
        return True
    if size > 2 and any(entry.joins == size for entry in making):
        return False  # a piece may happen to be as long as the batch
    wide = [shape[0] for shape in shapes if len(shape) >= batch.ndim > 1 and shape[0] > 1]  # flattened, or time first
    is_rearranged = any(not size % rows or rows == batch.shape[1] for rows in wide)
    return not shapes or is_rearranged or any(shape[0] == size for shape in shapes)


def _shape(value: Any) -> tuple[int, ...]:
    return () if value is None or getattr(value, "is_nested", False) else tuple(value.shape)


def _count_bad(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return int(np.count_nonzero(~np.isfinite(value)))
    values = None if value is None else floating_values(value)
    return 0 if values is None else int(exact.non_finite(values).sum())
