"""`sw.check`: tells the checks what a run does, and gathers what they find."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

from torch import nn

from sapwood.checks import ranks
from sapwood.checks.batches import order, repeats, validation
from sapwood.checks.evidence import stack
from sapwood.checks.forward import attention, discarded, leaks, losses, tokens
from sapwood.checks.listener import CheckListener
from sapwood.checks.meeting import Meeting
from sapwood.checks.problem import Report
from sapwood.checks.reporting import Reporter
from sapwood.checks.run import Run
from sapwood.checks.state import evaluation, loading, memory, modes
from sapwood.checks.updates import clearing, clipping, dead, gradients, optimizers, precision, schedules

CHECKS = (
    dead.NoUpdate,
    dead.WeightsNotFinite,
    optimizers.OptimizerParams,
    gradients.NoGradient,
    clearing.ZeroGradCheck,
    dead.AllGradientsZero,
    clipping.BadClipping,
    optimizers.LrZero,
    schedules.SchedulerRate,
    losses.LossInput,
    losses.LossBroadcast,
    discarded.ResultDiscarded,
    attention.SoftmaxAxis,
    leaks.BatchMixing,
    leaks.FutureLeak,
    tokens.LabelShift,
    tokens.PaddingInLoss,
    evaluation.TrainModeInEval,
    modes.EvalModeInTraining,
    validation.ValidationOverlap,
    validation.EvalInputScale,
    loading.WeightsLost,
    loading.SelfCopy,
    precision.UpdateRounded,
    precision.PositionsRounded,
    repeats.RepeatedData,
    order.SameOrder,
    memory.GraphKept,
    ranks.RanksDiverge,
    ranks.RanksRepeat,
)
KINDS = [cls.kind for cls in CHECKS]
_GRACE = 2.0
"""The seconds to wait for a rank to show that it is in the block too (test_a_block_on_one_rank_alone)."""


@contextlib.contextmanager
def check(model: nn.Module | None = None, *, ignore: Iterable[str] = ()) -> Iterator[Report]:
    """Look for silent bugs in the training steps that the block runs, and print the report when it ends.

    `model` is the root for names. `ignore` takes kinds, and names of parameters or modules, with * for any text.
    """
    meeting = Meeting(f"line {stack.here().line}", _GRACE)
    with checking(model, ignore, meeting) as report:
        yield report
    if not meeting.is_reported_by_first:
        print(report, file=sys.stderr)


@contextlib.contextmanager
def checking(
    model: nn.Module | None, ignore: Iterable[str], meeting: Meeting, steps: int | None = None
) -> Iterator[Report]:
    """As `check`, without printing. After `steps` updates, it raises `Enough` through the training loop."""
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"check: model must be an nn.Module or None, not a {type(model).__name__}")
    ignored = [ignore] if isinstance(ignore, str) else list(ignore)
    for word in ignored:
        if not isinstance(word, str):
            raise TypeError(f"check: ignore takes kinds and names as text, not a {type(word).__name__}")
        if "-" in word and "." not in word and word not in KINDS:
            raise ValueError(f"cannot ignore {word!r}, which is no kind of problem; choose from {', '.join(KINDS)}")
    run, report = Run(model), Report()
    listener = CheckListener(run, [cls(run) for cls in CHECKS if cls.kind not in ignored], steps, meeting)
    has_failed = False
    try:
        with listener.watching():
            yield report
    except BaseException as error:
        has_failed = not isinstance(error, SystemExit) or error.code not in (None, 0)
        raise
    finally:
        Reporter(listener, KINDS, ignored).fill(report, meeting, has_failed=has_failed)
