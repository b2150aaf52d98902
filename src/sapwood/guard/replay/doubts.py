"""A replay for a step that may be healthy, where the live step's numbers cannot tell."""

import contextlib

from sapwood._ranks import on_any
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.step.call import StepRecord


def is_really_fault(record: StepRecord) -> bool:
    """Whether a replay, at a low scale if need be, shows a bad loss or gradient."""
    replayer, found = None, False
    with contextlib.suppress(Exception):
        replayer = Replayer.of(record)
        replayer.hold = True
        if replayer.overflowed and len(record.training.optimizers) == 1:
            replayer.stop_at = 0
        with replayer.run() as outcome:
            found = any(d.kind in ("gradient", "loss") for d in outcome.damaged)
    assist(record.group, replayer)
    return on_any(record.group, found)[0]
