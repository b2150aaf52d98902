"""`sw.check`: tells the checks what a run does, and gathers what they find."""

import contextlib
import dataclasses
import fnmatch
import sys
from collections.abc import Iterable, Iterator

from torch import nn

from sapwood._text import listed
from sapwood.checks import clearing, clipping, data, evaluation, gradients, leaks, losses, memory, optimizers, precision
from sapwood.checks.listener import CheckListener, describe
from sapwood.checks.problem import Problem, Report
from sapwood.checks.run import NotMade, Run

CHECKS = (
    optimizers.OptimizerParams,
    gradients.NoGradient,
    clearing.ZeroGrad,
    clipping.BadClipping,
    optimizers.LrZero,
    losses.LossInput,
    losses.LossBroadcast,
    leaks.BatchMixing,
    leaks.FutureLeak,
    evaluation.TrainModeInEval,
    precision.UpdateRounded,
    precision.PositionsRounded,
    data.RepeatedData,
    memory.GraphKept,
)
KINDS = [cls.kind for cls in CHECKS]


@contextlib.contextmanager
def check(model: nn.Module | None = None, *, ignore: Iterable[str] = ()) -> Iterator[Report]:
    """Look for silent bugs in the training steps that the block runs, and print the report when it ends.

    `model` is the root for names. `ignore` takes kinds, and names of parameters or modules, with * for any text.
    """
    with checking(model, ignore) as report:
        yield report
    print(report, file=sys.stderr)


@contextlib.contextmanager
def checking(model: nn.Module | None, ignore: Iterable[str], steps: int | None = None) -> Iterator[Report]:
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
    listener = CheckListener(run, [cls(run) for cls in CHECKS if cls.kind not in ignored], steps)
    try:
        with listener.watching():
            yield report
    finally:
        report.updates = run.updates
        reasons = listener.failures | dict.fromkeys(ignored, "ignored")
        for each in listener.checks:
            try:
                report.problems += _merged(p for p in each.problems() if not _is_ignored(p.name, ignored))
            except Exception as error:
                reasons[each.kind] = str(error) if isinstance(error, NotMade) else describe(error)
        report.checked = [kind for kind in KINDS if kind not in reasons]
        report.not_checked = {kind: reasons[kind] for kind in KINDS if kind in reasons}


def _is_ignored(name: str | None, patterns: list[str]) -> bool:
    return name is not None and any(fnmatch.fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in patterns)


def _merged(problems: Iterable[Problem]) -> list[Problem]:
    """One problem for each line and fix, under the first name that it concerns."""
    groups: dict[object, list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.file, problem.line, problem.fix), []).append(problem)
    merged = []
    for first, *rest in groups.values():
        others = dict.fromkeys(other.name for other in rest if other.name not in (None, first.name))
        more = f" The same holds for {listed(others, 4)}." if others else ""
        merged.append(dataclasses.replace(first, message=first.message + more))
    return merged
