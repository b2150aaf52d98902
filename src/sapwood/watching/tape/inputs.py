"""Arranges and names the tensors that a replay starts from, as the loop has them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from sapwood import _torch, tree
from sapwood.guard.samples.draws import Draw
from sapwood.guard.step.discovery import tensors_near
from sapwood.guard.step.inputs import Arguments, Caption
from sapwood.program.inputs import parameter_names
from sapwood.tree.paths import Path, dotted
from sapwood.watching.tape.arguments import Whole
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.rows import Loaded
from sapwood.watching.tape.slots import Slot
from sapwood.watching.tape.variables import Sieve, variables_in

MICRO_BATCHES = "batches"
"""The name of the list of micro-batches among a core's `kwargs`."""


@dataclass
class NamedInputs:
    values: dict[str, Any] = field(default_factory=dict)
    paths: dict[Slot, Path] = field(default_factory=dict)
    """They lead from `values` to each slot's value."""
    draws: list[Draw] = field(default_factory=list)
    """For each micro-batch, what its loader drew."""
    caption: Caption | None = None

    def put(self, slot: Slot, value: Any, name: str | None, within: Path = ()) -> None:
        """Add a slot's value to the dict at `within`. A name that is missing or taken gets a number."""
        siblings = tree.get(self.values, *within)
        if name is None or name in siblings:
            numbered = (f"{name or 'tensor'}_{count}" for count in itertools.count())
            name = next(each for each in numbered if each not in siblings)
        siblings[name] = value
        self.paths[slot] = (*within, name)


def named(inputs: dict[Slot, Any], entries: Sequence[Entry], frames: Iterable[FrameType]) -> NamedInputs:
    """Name each input for the variable that holds it, where there is one.

    Any other is named for its place in a loader's batch, or for the parameter that it was passed as.
    """
    result = NamedInputs()
    unnamed = dict(inputs)
    passed_as = {value: name for name, value in _passed(entries) if isinstance(value, Slot)}
    in_order = [slot for entry in entries for slot in entry.inputs if slot in inputs] + list(inputs)
    batches = list({id(slot.rows.batch): slot.rows.batch for slot in in_order if slot.rows}.values())
    are_in_turn = _are_in_turn(batches, entries)

    if len(batches) > 1 and are_in_turn:  # the loop's variables have only the last of them
        _name_loaded_micro_batches(batches, unnamed, result)
    elif not batches:
        _name_other_micro_batches(entries, passed_as, unnamed, result)
    _name_by_variables(frames, Sieve.of(inputs, entries), unnamed, result)
    for slot, value in unnamed.items():
        result.put(slot, value, _name_in_batch(slot) or passed_as.get(slot))
    for name, passed in _passed(entries):
        # So that its tensors have names too (`test_a_batch_of_graphs_that_keeps_its_tensors_in_a_store`).
        if isinstance(passed, Whole) and any(tensors_near(name, passed.slot.first_value())):
            result.values.setdefault(name, passed.slot.first_value())

    draws = [draw for batch in batches if (draw := _draw_of(batch, inputs)) is not None]
    if not are_in_turn:
        result.caption = _caption(in_order, result.paths)
    elif len(draws) == len(batches):
        result.draws = draws
    return result


def _draw_of(batch: Loaded, inputs: Iterable[Slot]) -> Draw | None:
    return batch.draw(fields=len({slot.rows.position for slot in inputs if slot.rows and slot.rows.batch is batch}))


def _are_in_turn(batches: Sequence[Loaded], entries: Sequence[Entry]) -> bool:
    """Whether these are micro-batches, and not the batches of several loaders side by side."""
    if len({batch.loader for batch in batches}) == 1:
        return True
    return len(batches) <= sum(entry.name == "backward" for entry in entries)


def _name_loaded_micro_batches(batches: Sequence[Loaded], unnamed: dict[Slot, Any], result: NamedInputs) -> None:
    """List the batches as their loader gave them, with their ids and text."""
    result.values[MICRO_BATCHES] = []
    for number, batch in enumerate(batches):
        leaves = list(batch.leaves)
        paths = batch.spec.paths()
        slots = {slot.rows.position: slot for slot in unnamed if slot.rows and slot.rows.batch is batch}
        for position, slot in slots.items():
            leaves[position] = unnamed.pop(slot)
            result.paths[slot] = (MICRO_BATCHES, number, *paths[position])
        result.values[MICRO_BATCHES].append(batch.spec.unflatten(leaves))


def _name_other_micro_batches(
    entries: Sequence[Entry], passed_as: dict[Slot, str], unnamed: dict[Slot, Any], result: NamedInputs
) -> None:
    """List the micro-batches that the loop made itself (`test_a_micro_batch_that_was_made_by_hand`)."""
    for number, slots in enumerate(_micro_batches(entries, unnamed)):
        result.values.setdefault(MICRO_BATCHES, []).append({})
        for slot in slots:
            result.put(slot, unnamed.pop(slot), passed_as.get(slot), within=(MICRO_BATCHES, number))


def _micro_batches(entries: Sequence[Entry], inputs: dict[Slot, Any]) -> list[list[Slot]]:
    """Give for each of several backward passes the inputs that only it needs, if those are alike for all of them."""
    used: list[dict[Slot, None]] = [{}]
    for entry in entries:
        used[-1].update(dict.fromkeys(slot for slot in entry.inputs if slot in inputs))
        if entry.name == "backward":
            used.append({})
    uses = Counter(slot for slots in used for slot in slots)
    parts = [[slot for slot in slots if uses[slot] == 1] for slots in used[:-1]]
    kinds = {tuple((inputs[slot].dtype, inputs[slot].ndim) for slot in slots) for slots in parts}
    if len(parts) > 1 and len(kinds) == 1 and parts[0]:
        return parts
    return []


def _name_by_variables(
    frames: Iterable[FrameType], sieve: Sieve, unnamed: dict[Slot, Any], result: NamedInputs
) -> None:
    """Take the best variable, and then the best for the inputs that are left, until none holds any."""
    by_id = {id(original): slot for slot in unnamed if (original := slot.ref()) is not None}
    variables = [each for each in variables_in(frames) if any(id(leaf) in by_id for leaf in each.leaves)]
    while True:
        variables = [each for each in variables if each.name not in result.values and each.rank(by_id)[0]]
        if not variables:
            return
        best = max(variables, key=lambda each: each.rank(by_id))
        values = {}
        for leaf, path in zip(best.leaves, best.paths, strict=True):
            slot = by_id.pop(id(leaf), None)
            if slot is not None:
                values[id(leaf)] = unnamed.pop(slot)
                result.paths[slot] = (best.name, *path)
        result.values[best.name] = sieve.sifted(best.value, values)


def _name_in_batch(slot: Slot) -> str | None:
    if slot.rows is None:
        return None
    path = slot.rows.batch.spec.paths()[slot.rows.position]
    return "_".join(map(str, ("batch", *path)))


def _caption(slots: list[Slot], paths: dict[Slot, Path]) -> Caption:
    """Name a row by its index in each dataset, since any may be the guilty one (`test_two_loaders_side_by_side`)."""
    datasets: dict[int, tuple[str, Draw | None]] = {}
    for slot in slots:
        if slot.rows is not None and id(slot.rows.batch) not in datasets:
            datasets[id(slot.rows.batch)] = dotted(paths[slot]), _draw_of(slot.rows.batch, slots)

    def caption(arguments: Arguments, row: int) -> str | None:
        known = []
        for name, draw in sorted(datasets.values(), key=lambda pair: pair[0]):
            if draw is None or row >= len(draw.indices):
                continue
            if (index := draw.index_of(row, len(draw.indices), tree.leaves(arguments))) is not None:
                known.append(f"{index} for {name}")
        return f"dataset index {', '.join(known)}" if known else None

    return caption


def _passed(entries: Sequence[Entry]) -> Iterator[tuple[str, Any]]:
    """Yield what the modules were given, by the names of their parameters, the latest call first."""
    for entry in reversed(entries):
        module = entry.called
        if module is None:
            continue
        names = parameter_names(_torch.unwrap(module))
        passed = [*zip(names, entry.encoded_args[1:], strict=False), *entry.encoded_kwargs.items()]
        yield from passed
        for _, value in passed:
            if type(value) is dict:
                yield from ((str(key), item) for key, item in value.items())
