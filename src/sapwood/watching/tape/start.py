"""Chooses where the replay of a step starts: from its data, as far back as that has the rows of the model's argument.

Starting further back finds more origins, and starting from a batch names its samples. So a replay of

    x = torch.stack([table[i] for i in rows])
    model(x.log())

starts from `x`: not from the pieces, whose positions are no rows, and not from the logarithm, which may be the origin.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sapwood._finite import exact
from sapwood._tensors import floating_values
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.slicing import Cut, Slice, can_be_input, only_fetches, sliced
from sapwood.watching.tape.slots import Slot

_SHORT = 256
"""A longer step starts from the latest finite values (`test_a_nan_reward_that_hurts_only_a_later_minibatch`)."""
LONG = 2000
"""A longer one is replayed only for its origin, since the search for samples takes tens of replays."""


def step_in(
    entries: Sequence[Entry], wanted: Collection[Slot], roots: Collection[Entry], broken: Collection[Entry]
) -> tuple[Slice, bool]:
    """Give the step, and whether the rows of its inputs are its samples. It starts after the `broken` entries."""

    def step_from(cut: Cut, batches: Collection[Slot] = ()) -> Slice:
        def is_start(entry: Entry, values: dict[Slot, Tensor]) -> bool:
            if entry in broken or all(slot in batches for slot in values):
                return True
            return cut(entry, values)

        return sliced(entries, wanted, roots, is_start)

    cut = _at_data(entries)
    step = step_from(cut)
    if len(step.entries) > _SHORT:
        cut = can_be_input
        step = step_from(cut)
    argument = first_argument(step.entries)
    if argument is None or len(step.entries) > LONG:
        return step, True
    batches, has_rows = _assembled(step, argument)
    if batches:
        step = step_from(cut, batches)
    return step, has_rows


def first_argument(entries: Sequence[Entry]) -> Slot | None:
    """Find the first batch that is given to a module or, in a loop that has none, meets a weight."""
    for entry in entries:
        if entry.called is None and not any(slot.has_graph for slot in entry.inputs):
            continue
        for slot in entry.inputs:
            if len(shape_of(slot.at_hand())) > 1:
                return slot
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    """Give the shape of a tensor or an array, and an empty one for None or a nested tensor."""
    if value is None or getattr(value, "is_nested", False):
        return ()
    return tuple(value.shape)


def _at_data(entries: Sequence[Entry]) -> Cut:
    """Start from earlier steps' tensors, rows of a dataset, and the results of factories such as `randn`."""
    from_outside = {slot.base for entry in entries for slot in entry.inputs if slot.is_input}
    for entry in entries:
        if any(slot.base in from_outside for slot in entry.inputs):
            from_outside.update(slot.base for slot in entry.made)

    def cut(entry: Entry, values: dict[Slot, Tensor]) -> bool:
        is_made_up = all(slot.base not in from_outside for slot in entry.inputs)
        is_data = entry.is_old or entry.kind == "selection" or is_made_up or only_fetches(entry)
        return is_data and can_be_input(entry, values)

    return cut


def _assembled(step: Slice, argument: Slot) -> tuple[set[Slot], bool]:
    """Find the first tensors with the rows of `argument` that were put together from pieces, such as single samples.

    One whose bad values were born in its making is left out. The replay then starts from the pieces, which gives False
    (`test_a_nan_that_is_born_in_a_piece_keeps_its_line_and_its_position_is_no_row`).
    """
    batches: set[Slot] = set()
    has_rows = True
    rows = shape_of(argument.at_hand())[:1]
    last_made = {slot: position for position, entry in enumerate(step.entries) for slot in entry.made}

    def is_batch(_: Entry, values: dict[Slot, Tensor]) -> bool:
        return values.keys() <= batches

    for slot, position in sorted(last_made.items(), key=lambda item: item[1]):
        tensor = slot.at_hand()
        if tensor is None or shape_of(tensor)[:1] != rows:
            continue
        making = sliced(step.entries[: position + 1], [slot], (), is_batch)
        sources = {source: step.inputs.get(source, value) for source, value in making.inputs.items()}
        if _has_rows(tensor, making.entries, sources):
            continue
        if not _has_new_bad_values(tensor, making.entries, sources):
            batches.add(slot)
        elif slot is argument or not exact.find([tensor])[0].could_be_mask:
            has_rows = False
    return batches, has_rows


def _has_new_bad_values(batch: Tensor, making: Sequence[Entry], sources: dict[Slot, Any]) -> bool:
    bad = _count_bad(batch)
    if not bad:
        return False
    return any(map(_reads_a_buffer, making)) or bad > sum(map(_count_bad, sources.values()))


def _reads_a_buffer(entry: Entry) -> bool:
    """Whether it takes a minibatch from a rollout, whose bad value is named at the line that stored it."""
    return entry.kind == "selection" and entry.name == "__getitem__" and not only_fetches(entry)


def _has_rows(batch: Tensor, making: Sequence[Entry], sources: dict[Slot, Any]) -> bool:
    """Whether the samples of `batch` are the rows of one of the values that it was made from."""
    size = len(batch)
    if size == 1 or any(slot.rows for slot in sources):
        return True
    # A piece may happen to be as long as the batch (`test_inputs_and_targets_that_are_stacked`).
    if size > 2 and any(entry.joins == size for entry in making):
        return False
    shapes = [shape for shape in map(shape_of, sources.values()) if shape]
    if not shapes:
        return True
    return any(shape[0] == size or _is_rearranged(batch, shape) for shape in shapes)


def _is_rearranged(batch: Tensor, source: tuple[int, ...]) -> bool:
    """Whether `batch` may be a tensor of the shape `source` that was flattened, or turned to have time first."""
    if batch.ndim <= 1 or len(source) < batch.ndim or source[0] <= 1:
        return False
    return len(batch) % source[0] == 0 or source[0] == batch.shape[1]


def _count_bad(value: Any) -> int:
    if value is None:
        return 0
    if isinstance(value, np.ndarray):
        return int(np.count_nonzero(~np.isfinite(value)))
    values = floating_values(value)
    return 0 if values is None else int(exact.non_finite(values).sum())
