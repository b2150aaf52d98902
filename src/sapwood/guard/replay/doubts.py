"""A replay for a step that may be healthy, where the live step's numbers cannot tell."""

from sapwood._ranks import on_any
from sapwood._signals import errors_ignored
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.step.iterators import may_draw
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.results import is_named_loss
from sapwood.guard.step.verdict import Overflow, Unclear


def is_really_fault(record: StepRecord) -> bool | None:
    """Tell whether a replay, at a low scale if need be, shows a bad loss or gradient, or spoils the same buffer.

    A bad result that is named as a loss counts as one, unless the replay gives it again beside finite losses. None
    for a step that is not replayed, since that might take a batch from a healthy run.
    """
    verdict = record.verdict
    is_unclear = isinstance(verdict, Unclear) and not verdict.overflowed
    suspects = [d for d in record.damaged if is_unclear and d.kind == "result" and is_named_loss(d.name)]
    buffers = [d for d in record.damaged if d.kind == "buffer"]
    replayer, found, draws = None, bool(suspects), False
    with errors_ignored():
        replayer = Replayer.of(record)
        draws = may_draw(replayer.rerun) and not (isinstance(verdict, Overflow) and verdict.scale <= 1)
    if on_any(record.group, draws)[0]:
        return on_any(record.group, found)[0] or None
    if replayer is not None:
        replayer.hold = True
        if replayer.overflowed and len(record.training.optimizers) == 1:
            replayer.stop_at = 0
        with errors_ignored(), replayer.run() as outcome:
            found = any(d.kind in ("gradient", "loss") for d in outcome.damaged)
            found |= bool(buffers and outcome.like(buffers))
            found |= bool(suspects) and not (outcome.layouts.backward_passes and outcome.like(suspects))
    assist(record.group, replayer)
    return on_any(record.group, found)[0]
