"""Replays of a step on parts of its batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sapwood.guard.blame import raised
from sapwood.guard.blame.taint import Origin
from sapwood.guard.blame.trace import Trace, find_origin
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.samples.batch import Batch
from sapwood.guard.step.damage import Damage
from sapwood.guard.step.inputs import Arguments, Inputs

_PARTS = (2, 8, 32)
"""Into how many parts a batch is cut, in turn, when its replay does not fit in memory."""


@dataclass(frozen=True)
class Trials:
    """The live step did `damage` from `origin`, or raised `error`. With `rivals`, other ranks fail by themselves."""

    replayer: Replayer
    damage: Sequence[Damage]
    origin: Origin | None
    error: BaseException | None
    rivals: bool

    def fails(self, part: Arguments, exactly: bool) -> bool | None:
        """Whether the step fails on `part`: in any like way, or `exactly` as it did. None if it cannot run on it."""
        replayer, error, origin = self.replayer, self.error, self.origin
        if error is not None or not (exactly or self.rivals):
            with replayer.run(arguments=replayer.arguments(part)) as outcome:
                if error is not None and raised.is_alike(outcome.error, error):
                    return True
                return None if outcome.error else error is None and bool(outcome.like(self.damage or None))
        trace = find_origin(replayer, self.damage or None, part)
        if trace.failure or trace.link is None or origin is None:
            return None if trace.failure else bool(trace.damage)
        found = trace.link.origin  # in a list of samples, an input's path changes with its place
        return (found.phase, found.site) == (origin.phase, origin.site)


class Narrowed(NamedTuple):
    """A replayer of some `rows` of a batch, and its trace."""

    replayer: Replayer
    trace: Trace
    batch: Batch
    rows: range


def narrowed(replayer: Replayer, damage: Sequence[Damage], layouts: Layouts, *, record: bool) -> Narrowed | None:
    """The first part of the batch that fits in memory and fails as the whole did."""
    if replayer.rerun.fixed_shapes or replayer.group is not None:
        return None
    for batch in Batch.readings(replayer.rerun.inputs.kept(), layouts)[:1]:
        for length in dict.fromkeys(max(2, -(-batch.size // count)) for count in _PARTS):
            for start in range(0, batch.size if length < batch.size else 0, length):
                rows = range(min(start, batch.size - length), min(start + length, batch.size))
                inputs = Inputs(batch.take(rows), replayer.training.index())
                part = replace(replayer, rerun=replayer.rerun._replace(inputs=inputs))
                trace = find_origin(part, damage or None, record=record)
                if trace.link is not None:
                    return Narrowed(part, trace, batch, rows)
                if trace.is_out_of_memory:
                    break
            else:
                return None
    return None
