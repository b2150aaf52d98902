"""Makes of a tape a step that can be replayed. None of this runs before a replay is wanted."""

import sys
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

from sapwood._loop.training import Training
from sapwood._text import counted
from sapwood.guard.step.inputs import Arguments, Caption, Inputs, Rerun
from sapwood.watching.tape.conditions import Condition, Raising, conditions_behind
from sapwood.watching.tape.entries import Entry
from sapwood.watching.tape.gaps import gaps_in, is_lost
from sapwood.watching.tape.inputs import MICRO_BATCHES, named
from sapwood.watching.tape.player import Player, Remainder, refuse
from sapwood.watching.tape.slicing import Slice
from sapwood.watching.tape.slots import Slot
from sapwood.watching.tape.start import LONG, step_in
from sapwood.watching.tape.tape import Tape
from sapwood.watching.tape.texts import text_caption

_MOST_PARTS = 8
"""A step with more inputs than this, and a selection, has taken its batch from a buffer that was filled in pieces."""


@dataclass
class _TapedStep:
    """The part of a tape that is replayed."""

    kept: Slice
    has_rows: bool
    result: dict[str, list[Slot]]
    can_run: bool
    lost_passes: int
    """How many backward passes are left out, since their inputs are gone."""


@dataclass
class TapeSource:
    """Gives the driver the step that a tape has recorded."""

    tape: Tape
    training: Training
    error: BaseException | None = None

    def explains(self, error: BaseException) -> bool:
        """Take `error` as the end of the step. False if the tape has nothing to do with it."""
        self.error = error
        return self._failed_entry() is not None or bool(conditions_behind(error, self.tape))

    def _failed_entry(self) -> Entry | None:
        """Give the call that raised the error, or the exception that the loop raised the error from."""
        if self.tape.failed is None or self.error is None:
            return None
        entry, raised = self.tape.failed
        causes = self.error, self.error.__cause__, self.error.__context__
        return entry if raised in map(id, causes) else None

    def rerun(self) -> Rerun:
        failed = self._failed_entry()
        conditions: list[Condition] = []
        if self.error is not None and failed is None:
            conditions = conditions_behind(self.error, self.tape)
        ending = None
        if self.error is not None and (conditions or failed is not None):
            ending = Raising.of(self.error, conditions)

        index = self.training.index()
        state_ids = {id(tensor) for tensor in (*index.parameters, *index.buffers())}
        step = _step_of(self.tape, failed, [each.slot for each in conditions], state_ids)
        entries = step.kept.entries
        state = {slot: slot.ref() for slot in step.kept.inputs if id(slot.ref()) in state_ids}
        values = {slot: value for slot, value in step.kept.inputs.items() if slot not in state and value is not None}
        for slot in step.kept.cuts:
            if slot.base.is_written:  # the write, which is not replayed, may have moved its rows
                slot.rows = None
        frames = _frames(self.error)
        inputs = named(values, entries, frames)
        latest = self.tape.fields.latest
        if latest is not None and not any(slot.rows for slot in values) and (draw := latest.draw(fields=0)):
            inputs.draws = [draw]
        lone = _lone_batch(inputs.values)
        arguments: Arguments = (), inputs.values
        if lone is not None:
            arguments = (inputs.values[lone],), {}

        remainder = None
        if step.can_run and step.lost_passes and self.error is None:
            remainder = Remainder(_backward_passes(entries)[-1], index.parameters)
        has_micro_batches = MICRO_BATCHES in inputs.values
        caption = inputs.caption or text_caption(frames)
        missing_passes = step.lost_passes + self.tape.forgotten_passes
        if has_micro_batches and missing_passes:
            caption = _not_counting(missing_passes)
        player = Player(
            entries=entries,
            paths=inputs.paths,
            lone=lone,
            state=state,
            result=step.result,
            ending=ending,
            remainder=remainder,
        )
        is_rollout = len(inputs.values) > _MOST_PARTS and any(entry.kind == "selection" for entry in entries)
        return Rerun(
            step=player.run if step.can_run else refuse,
            inputs=Inputs(arguments, index),
            caption=caption,
            fixed_shapes=True,
            draws=inputs.draws,
            is_long=is_rollout or len(entries) > LONG,
            micro_batches=MICRO_BATCHES if has_micro_batches else None,
            has_rows=step.has_rows,
        )


def _step_of(tape: Tape, failed: Entry | None, deciding: list[Slot], state_ids: set[int]) -> _TapedStep:
    """Choose the entries for the step's effects, its result, the call that `failed` and the `deciding` slots."""
    entries = list(tape.entries)
    roots = {entry for entry in entries if entry.kind in ("effect", "forward") and not entry.is_old}
    if failed is not None:
        entries.append(failed)
    gaps = gaps_in(entries, state_ids)
    lost_passes = len(_backward_passes(roots & gaps.entries))
    roots -= gaps.entries
    if failed is not None:
        roots.add(failed)

    result = dict(tape.result)
    if lost_passes and "loss" in result:
        result["loss"] = [slot for slot in result["loss"] if slot not in gaps.slots]
    wanted = deciding + [slot for slots in result.values() for slot in slots]
    kept, has_rows = step_in(entries, wanted, roots, gaps.entries)

    outside = [slot for slot in kept.inputs if slot not in kept.cuts and id(slot.ref()) not in state_ids]
    can_run = gaps.entries.isdisjoint(kept.entries) and not any(map(is_lost, outside))
    has_ending = failed is not None or bool(deciding)
    if lost_passes and not (has_ending or _backward_passes(kept.entries)):
        can_run = False
    return _TapedStep(kept=kept, has_rows=has_rows, result=result, can_run=can_run, lost_passes=lost_passes)


def _backward_passes(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.name == "backward"]


def _not_counting(count: int) -> Caption:
    """Make a caption that says how the micro-batches are numbered."""
    text = f"not counting {counted(count, 'micro-batch', 'micro-batches')} that Sapwood did not keep in memory"
    return lambda arguments, row: text


def _lone_batch(values: dict[str, Any]) -> str | None:
    """Give the name of a lone batch whose parts have names. It is passed by position, as it is to a step function."""
    if len(values) != 1:
        return None
    ((name, value),) = values.items()
    return name if isinstance(value, Mapping) else None


def _frames(error: BaseException | None) -> list[FrameType]:
    """Give the frames of the loop, innermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if error is None:
        return frames
    raising = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return [*reversed(raising), *frames]
