"""Which of a tape's values may still matter to a later step, and which are the present batch."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.slots import Slot


def mark_spent(entries: Sequence[Entry], roots: Iterable[Slot]) -> None:
    """Mark what a backward pass from `roots` has gone through, and so has freed the graph of."""
    pending = set(roots)
    for entry in reversed(entries):
        if not pending:
            break
        if pending.isdisjoint(entry.outputs) and pending.isdisjoint(entry.written):
            continue
        for slot in (*entry.outputs, *entry.written):  # all, since an RNN's state shares the graph of its outputs
            slot.is_spent = True
        pending.difference_update(entry.outputs)
        for slot in entry.inputs:
            if slot.has_graph:
                slot.is_spent = True
                pending.add(slot)


def in_use(entries: Sequence[Entry], slots: Iterable[Slot]) -> list[Slot]:
    """Find the `slots` that an entry has made or written, that are alive, and that no past step has used up.

    Whole numbers cannot carry a NaN from one step to the next, so only this step's count.
    """
    alive = []
    for slot in slots:
        if slot.is_spent or slot.role != "data" or (slot.is_input and not slot.is_written):
            continue
        tensor = slot.ref()
        if isinstance(tensor, Tensor) and (tensor.is_floating_point() or not slot.is_old):
            alive.append(slot)
    if not alive:
        return []
    _spread_spent(entries)
    return [slot for slot in alive if not slot.is_spent]


def _spread_spent(entries: Sequence[Entry]) -> None:
    """Mark what was computed from spent values, as a running loss is."""
    for entry in entries:
        for source in entry.inputs:
            if not source.is_spent:
                continue
            for slot in (*entry.outputs, *entry.written):
                if source.has_graph or not slot.has_graph:  # past a `detach`, a new graph begins
                    slot.is_spent = True


def batch_of(calls: Iterable[Entry], entries: Sequence[Entry]) -> set[Slot]:
    """Find the batch among what these `calls` of models were given.

    A call that is given a graph is a loss or a later stage. What an earlier model computed, as a teacher's logits
    were, is left out too, since a replay computes it again (`test_a_teachers_logits_are_freed`).
    """
    batch: set[Slot] = set()
    for call in calls:
        if not any(slot.has_graph for slot in call.inputs):
            batch.update(call.inputs, call.objects)
    if not batch:
        return batch
    computed: set[Slot] = set()
    for entry in entries:
        if entry.is_opaque or not computed.isdisjoint(entry.inputs):
            computed.update(entry.outputs)
    return {slot for slot in batch if slot.is_input or slot not in computed}
