"""Tells the explainers of everyday errors what a watch's tape has seen."""

import re
import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sapwood._observe.sites import Site
from sapwood.guard.driver import Driver
from sapwood.guard.explain.evidence.names import Name, names_in_frames, names_in_models, users_frames
from sapwood.guard.explain.evidence.witness import BatchTensor, Retake, Start, Witness
from sapwood.guard.step.inputs import Inputs, Rerun
from sapwood.tree.paths import Path, dotted
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.gaps import gaps_in
from sapwood.watching.tape.inputs import named
from sapwood.watching.tape.player import Player
from sapwood.watching.tape.slicing import sliced
from sapwood.watching.tape.slots import Slot
from sapwood.watching.tape.tape import Tape

_MADE_UP_NAME = re.compile(r"(tensor|batch)(_\d+)*")


class TapeWitness(Witness):
    def __init__(self, tape: Tape, driver: Driver) -> None:
        super().__init__()
        self._tape = tape
        self._driver = weakref.proxy(driver)
        self._steps: weakref.WeakKeyDictionary[Optimizer, dict[Site, None]] = weakref.WeakKeyDictionary()
        self._backward_passes: dict[Site, None] = {}

    def batches(self) -> list[list[BatchTensor]]:
        """Give what the latest call of a model from each line was given, unless that came from another model.

        The first also has the loader's latest batch, which the loop may have reshaped before a model saw it.
        """
        failed = [self._tape.failed[0]] if self._tape.failed else []
        latest: dict[Site, list[BatchTensor]] = {}
        for entry in reversed([*self._tape.entries, *failed]):
            if entry.is_old or entry.called is None or next(entry.called.parameters(), None) is None:
                continue
            site = _site_of(entry)
            if site not in latest and (batch := _batch_of(entry, site)):
                latest[site] = batch
        first, *others = list(latest.values()) or [[]]
        return [batch for batch in ([*_loaded_in([*self._tape.entries, *failed]), *first], *others) if batch]

    def retake(self, error: BaseException) -> Retake | None:
        """Give the calls that lead to the one that raised.

        The search for a NaN starts from the latest finite data. A wrong shape or dtype is often older than that, so
        this goes back to the rows that were taken from a dataset, and to what earlier steps have left.
        """
        tape = self._tape
        if tape.failed is None or tape.failed[1] not in map(id, (error, error.__cause__, error.__context__)):
            return None
        failed = tape.failed[0]
        entries = [*tape.entries, failed]
        index = self._driver.training.index()
        state_ids = {id(tensor) for tensor in (*index.parameters, *index.buffers())}
        gaps = gaps_in(entries, state_ids).entries
        roots = {entry for entry in entries if _shapes_the_step(entry)} - gaps

        def is_start(entry: Entry, _: object) -> bool:
            return entry.is_old or entry.kind == "selection" or entry in gaps

        kept = sliced(entries, [], {failed, *roots}, is_start)
        if not gaps.isdisjoint(kept.entries):
            return None
        state = {slot: slot.ref() for slot in kept.inputs if id(slot.ref()) in state_ids}
        values = {slot: value for slot, value in kept.inputs.items() if slot not in state and value is not None}
        inputs = named(values, kept.entries, users_frames(error))
        player = Player(
            entries=kept.entries, paths=inputs.paths, lone=None, state=state, result={}, ending=None, remainder=None
        )
        makers = {slot: entry for entry in entries for slot in entry.outputs if entry.kind != "selection"}
        known = names_in_frames(users_frames(error)) | names_in_models(self._driver.training)
        starts: dict[Path, Start] = {}
        for slot, path in inputs.paths.items():
            name = known.get(id(slot.ref()))
            if name is None and not _MADE_UP_NAME.fullmatch(dotted(path)):
                name = Name(dotted(path))
            starts[(1, *path)] = Start(
                name=name,
                site=_site_of(makers[slot]) if slot in makers else None,
                node=slot.node and slot.node[0],
                is_loaded=slot.rows is not None,
            )
        rerun = Rerun(player.run, Inputs(((), inputs.values), index), fixed_shapes=True)
        old_results = [slot for entry in kept.entries if entry.is_old for slot in entry.outputs]
        return Retake(rerun, starts, spans_steps=any(slot.has_graph for slot in old_results))

    def note_healthy_step(self) -> None:
        for entry in self._tape.entries:
            if entry.kind != "effect" or entry.is_old:
                continue
            if entry.name == "backward":
                self._backward_passes[_site_of(entry)] = None
            elif entry.name in ("step", "wrapper"):  # the optimizer's own, or a scaler's
                for optimizer in entry.args:
                    if isinstance(optimizer, Optimizer):
                        self._steps.setdefault(optimizer, {})[_site_of(entry)] = None

    def escapes(self) -> list[Site]:
        from_graph = set()
        for entry in self._tape.entries:
            if not entry.is_old and any(slot.has_graph or slot in from_graph for slot in entry.inputs):
                from_graph.update(entry.outputs)
        escapes = [each for each in self._tape.escapes if not isinstance(each.value, bool) and not each.slot.is_old]
        places = [each.place for each in escapes if each.slot.has_graph or each.slot in from_graph]
        return [Site("forward", "", place.code.co_filename, place.line) for place in places]

    def steps_of(self, optimizer: Optimizer) -> list[Site]:
        return list(self._steps.get(optimizer, ()))

    def backward_passes(self) -> list[Site]:
        return list(self._backward_passes)


def _shapes_the_step(entry: Entry) -> bool:
    """Tell whether an entry is an effect of this step that a forward or a backward pass may depend on.

    One that only changes gradients or a weight's `.data` is not. Lightning makes those after an exception, when it
    moves the model to the CPU, and they would be replayed before the call that raised.
    """
    if entry.kind != "effect" or entry.is_old or any(slot.role == "gradient" for slot in entry.written):
        return False
    return entry.name != "__set__" or entry.function.__self__.__name__ == "requires_grad"  # type: ignore[attr-defined]


def _site_of(entry: Entry) -> Site:
    name = entry.name.strip("_") if entry.called is None else type(entry.called).__name__
    return Site("forward", name, entry.place.code.co_filename, entry.place.line)


def _batch_of(entry: Entry, site: Site) -> list[BatchTensor]:
    batch = []
    for position, slot in enumerate(entry.inputs):
        tensor = _present_value(slot)
        if isinstance(tensor, Tensor) and not slot.has_graph:
            keys = (site, position), (id(entry.called), position)  # validation calls the model from a new line
            batch.append(BatchTensor(keys, tensor, slot.rows.batch.indices() if slot.rows else ()))
    return batch


def _loaded_in(entries: list[Entry]) -> list[BatchTensor]:
    """Give the tensors of the latest batch of a loader's that this step has used."""
    fields: dict[int, BatchTensor] = {}
    latest = None
    for entry in entries:
        for slot in entry.inputs:
            tensor = _present_value(slot)
            if entry.is_old or slot.rows is None or not isinstance(tensor, Tensor):
                continue
            if slot.rows.batch is not latest:
                fields, latest = {}, slot.rows.batch
            if slot.rows.position not in fields:
                keys = ((_site_of(entry), "loaded", slot.rows.position),)
                fields[slot.rows.position] = BatchTensor(keys, tensor, slot.rows.batch.indices())
    return list(fields.values())


def _present_value(slot: Slot) -> Any:
    value = slot.ref()
    return slot.held if value is None else value
