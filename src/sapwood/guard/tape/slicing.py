"""The entries of a tape that some values, and its effects, depend on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _torch
from sapwood._finite import exact
from sapwood.guard.tape.entries import Entry, Slot


class Slice(NamedTuple):
    entries: list[Entry]
    inputs: dict[Slot, Any]
    """The values that they start from: tensors from outside, and those whose making was left out."""


def sliced(
    entries: Sequence[Entry],
    wanted: Iterable[Slot],
    is_root: Callable[[Entry], bool],
    may_cut: Callable[[Entry], bool] = lambda entry: False,
) -> Slice:
    """The roots, and all that they and the `wanted` slots need.

    Where an entry `may_cut` and what it made is finite and still at hand, that value becomes an input. Finite values
    are nobody's origin, so this is what keeps a long rollout short.
    """
    needed: dict[Slot, set[Slot]] = defaultdict(set)  # by base, since a write to one view is a write to all
    for slot in wanted:
        needed[slot.base].add(slot)
    kept, inputs = [], {}
    written_later: set[Slot] = set()
    for entry in reversed(entries):
        targets = {slot for slot in entry.outputs if slot is not None and slot in needed.get(slot.base, ())}
        for slot in entry.written:
            targets.update(needed.get(slot.base, ()))
        root = is_root(entry)
        values = None
        if targets and not root and may_cut(entry) and written_later.isdisjoint(slot.base for slot in targets):
            values = _at_hand(targets, entry)
        if values is not None:
            inputs.update(values)
            for slot in targets:
                needed[slot.base].discard(slot)
        elif targets or root:
            kept.append(entry)
            for output in filter(None, entry.outputs):
                needed[output.base].discard(output)
            for slot in entry.inputs:
                needed[slot.base].add(slot)
        written_later.update(slot.base for slot in entry.written)
    outside = {
        slot: slot.ref() if slot.initial is None else slot.initial for group in needed.values() for slot in group
    }
    return Slice(kept[::-1], outside | inputs)


def starts_from_rows(entries: Sequence[Entry]) -> bool:
    """Whether the batch that the first model is given has the rows of a value that `entries` start from."""
    calls = [entry.args[1] for entry in entries if len(entry.args) > 1 and isinstance(entry.args[0], nn.Module)]
    if not (calls and isinstance(calls[0], Slot) and (batch := calls[0].pin) is not None and batch.ndim > 1):
        return True
    sources = sliced(entries, calls[:1], lambda entry: False).inputs
    shapes = [value.shape for value in sources.values() if getattr(value, "ndim", 0) and len(value)]
    if len(batch) == 1 or not shapes or any(slot.rows for slot in sources):
        return True
    wide = [shape[0] for shape in shapes if len(shape) >= batch.ndim]  # which may be flattened, or put time first
    return any(shape[0] == len(batch) for shape in shapes) or any(
        not len(batch) % n or n == batch.shape[1] for n in wide
    )


def _at_hand(slots: set[Slot], entry: Entry) -> dict[Slot, Tensor] | None:
    values = {}
    for slot in slots:
        tensor = slot.ref() if slot.pin is None else slot.pin
        if tensor is None or slot.has_graph or slot.role != "data" or _torch.version(tensor) != slot.base.version:
            return None
        if not (tensor.dim() or entry.is_old or entry.kind == "selection"):  # a lone number is no batch
            return None
        if not tensor.is_floating_point() and not entry.is_old and entry.kind != "selection" and _is_cast(entry):
            return None  # which may have made an index of a NaN
        values[slot] = tensor
    return values if only_fetches(entry) or not any(exact.find(list(values.values()))) else None


def _is_cast(entry: Entry) -> bool:
    return getattr(entry.function, "__name__", None) in ("long", "int", "to", "type", "type_as")


def only_fetches(entry: Entry) -> bool:
    """Whether it takes or stacks rows that the tape did not make, or converts an array that nothing holds any more.

    A bad value in its result is then an input, since no entry made it.
    """
    if entry.kind == "selection" and entry.function is torch.stack:
        return all(slot.base.initial is not None and not slot.base.parents for slot in entry.inputs)
    if entry.kind == "selection":
        return entry.inputs[0].initial is not None and not entry.inputs[0].parents
    return bool(entry.inputs) and all(isinstance(s.initial, np.ndarray) and s.ref() is None for s in entry.inputs)
