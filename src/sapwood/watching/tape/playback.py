"""A tape as a step that can be replayed."""

import contextlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sapwood import _random, _torch, tree
from sapwood._finite import exact
from sapwood._loop.training import Training
from sapwood._observe.calls import tensors_in
from sapwood.guard.step.inputs import Arguments, Inputs, Rerun
from sapwood.tree.paths import Path
from sapwood.watching.tape import inputs as naming
from sapwood.watching.tape.conditions import Ending, conditions_behind
from sapwood.watching.tape.entries import Entry, Slot, Source, decoded, tensors_of
from sapwood.watching.tape.start import LONG, step_in
from sapwood.watching.tape.tape import Tape

_MOST_PARTS = 8


@dataclass
class TapeSource:
    """Makes the step from the tape only when a replay is wanted."""

    tape: Tape
    training: Training
    error: BaseException | None = None
    _rerun: Rerun | None = None

    def explains(self, error: BaseException) -> bool:
        """Take `error` as the end of the step. False if the tape has nothing to do with it."""
        self.error = error
        return self._failed_entry() is not None or bool(conditions_behind(error, self.tape))

    def rerun(self) -> Rerun:
        self._rerun = self._rerun or self._build()
        return self._rerun

    def _failed_entry(self) -> Entry | None:
        entry, error = self.tape.failed or (None, None)
        causes = (self.error, self.error.__cause__, self.error.__context__) if self.error else ()
        return entry if any(id(cause) == error for cause in causes) else None

    def _build(self) -> Rerun:
        tape, error, last = self.tape, self.error, self._failed_entry()
        conditions = conditions_behind(error, tape) if error is not None and last is None else []
        entries = [*tape.entries, *filter(None, [last])]
        wanted = [each.slot for each in conditions] + [slot for slots in tape.result.values() for slot in slots]
        roots = {e for e in entries if e is last or (e.kind in ("effect", "forward") and not e.is_old)}
        (kept, inputs), has_rows = step_in(entries, wanted, roots)
        index = self.training.index()
        own = {id(tensor) for tensor in (*index.parameters, *index.buffers())}
        live = {slot: slot.ref() for slot in inputs if id(slot.ref()) in own}
        inputs = {slot: value for slot, value in inputs.items() if slot not in live}
        values, paths, indices, caption = naming.named(inputs, kept, _frames(error))
        ending = Ending.of(error, conditions) if error is not None and (conditions or last is not None) else None
        # A lone batch whose parts have names is passed by position, as it is to a step function.
        lone = next(iter(values)) if len(values) == 1 and isinstance(next(iter(values.values())), Mapping) else None
        arguments: Arguments = ((), values) if lone is None else ((values[lone],), {})
        step = _Playback(kept, paths, lone, live, tape.result, ending)
        is_whole = not any(_is_lost(slot, value) for slot, value in inputs.items())
        # A batch that was taken from a buffer which the tape filled, piece by piece, is not among the inputs.
        is_rollout = len(values) > _MOST_PARTS and any(entry.kind == "selection" for entry in kept)
        return Rerun(
            step.run if is_whole else _refuse,
            Inputs(arguments, index),
            caption,
            fixed_shapes=True,
            indices=indices,
            is_long=is_rollout or len(kept) > LONG,
            micro_batches="batches" if "batches" in values else None,
            has_rows=has_rows,
        )


@dataclass
class _Playback:
    entries: list[Entry]
    paths: dict[Slot, Path]
    lone: str | None
    live: dict[Slot, Tensor]
    result: dict[str, list[Slot]]
    ending: Ending | None

    def run(self, /, *batch: Any, **inputs: Any) -> dict[str, Any]:
        inputs = inputs if self.lone is None else {self.lone: batch[0]}
        values = self.live | {slot: tree.get(inputs, *path) for slot, path in self.paths.items()}
        last_uses = {slot: entry for entry in self.entries for slot in (*entry.outputs, *entry.inputs)}
        conditions = self.ending.conditions if self.ending else []
        for slot in (*(s for slots in self.result.values() for s in slots), *(each.slot for each in conditions)):
            last_uses.pop(slot, None)
        for entry in self.entries:
            try:
                _play(entry, values)
            except Exception as error:
                if self.ending is not None:
                    self.ending.raise_in_place_of(error)
                raise
            for each in (*entry.outputs, *entry.inputs):
                if last_uses.get(each) is entry:
                    values.pop(each, None)
        if self.ending is not None and conditions:
            self.ending.raise_if_met([values[each.slot] for each in conditions])
        found = {name: [values[slot] for slot in slots] for name, slots in self.result.items()}
        if "loss" in found:
            return found | {"loss": sum(loss.detach().reshape(()) for loss in found["loss"]) / len(found["loss"])}
        return found


def _play(entry: Entry, values: dict[Slot, Any]) -> None:
    if entry.random is not None:
        with _torch.unwatched():
            _random.restore(entry.random)
    with _under(entry), _Catcher(entry.unreturned, values) if entry.unreturned else contextlib.nullcontext():
        result = entry.place.call(entry.module, entry.function, *decoded((entry.args, entry.kwargs), values))
    values.update(zip(entry.outputs, tensors_of(result), strict=False))


class _Catcher(TorchFunctionMode):
    """Gives the `wanted` slots their values as a call makes them."""

    def __init__(self, wanted: dict[Source, Slot], values: dict[Slot, Any]) -> None:
        super().__init__()
        self._wanted, self._values, self._first_node = wanted, values, _torch.next_node_number()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in tensors_in((args, result)):  # what a custom Function returns is seen only when it is used
            if (source := Source.of(tensor, self._first_node)) in self._wanted:
                self._values[self._wanted[source]] = tensor
        return result


def _is_lost(slot: Slot, value: Any) -> bool:
    """Whether an input has no copy, and has been written to in a way that would make it look bad from the start."""
    if not isinstance(value, Tensor) or value is not slot.initial or value is not slot.ref():
        return value is None
    return (slot.is_written or _torch.version(value) != slot.version) and bool(exact.find([value])[0])


def _refuse(*batch: Any, **inputs: Any) -> None:
    raise LookupError("a tensor that the step began with has been overwritten")


@contextlib.contextmanager
def _under(entry: Entry) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
        for device, _ in _torch.autocast_state():
            stack.enter_context(torch.autocast(device, enabled=False))
        for device, dtype in entry.autocast:
            stack.enter_context(torch.autocast(device, dtype))
        yield


def _frames(error: BaseException | None) -> list[FrameType]:
    """The frames of the loop, innermost first."""
    raising = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error is not None else []
    return [*reversed(raising), *(frame for frame, _ in traceback.walk_stack(sys._getframe()))]
