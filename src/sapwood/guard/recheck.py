"""Runs a step on what a core holds, to tell whether a fix works."""

from typing import Any

from torch.optim import Optimizer

from sapwood import _ranks
from sapwood.guard import report
from sapwood.guard.core import Core, arguments_for, restore_into, setting
from sapwood.guard.finding import Finding
from sapwood.guard.inputs import Inputs
from sapwood.guard.moment import Moment
from sapwood.guard.replay import Stage, Step
from sapwood.guard.snapshot import Snapshot
from sapwood.guard.subject import Subject

_SCHEDULED = ("lr", "momentum", "betas")


def recheck(subject: Subject, core: Core, step: Step) -> Finding | None:
    """The finding of `step` on the core's inputs and state; None if it is finite. The live state is put back."""
    census = subject.census()
    inputs = Inputs(arguments_for(core, subject), census)
    weights, now = Snapshot(subject, census), Moment(subject, census, whole=True)
    try:
        changed = _changed_settings(subject, core)
        restore_into(core, subject)
        for optimizer, index, settings in changed:
            optimizer.param_groups[index].update(settings)
        named = dict(subject.named_parameters())
        gradients = [(named[n], g.to(named[n].device)) for n, g in setting(core, "gradients").items() if n in named]
        hold = core.finding.weights == "updated"
        entry = Moment(subject, census)
        with Stage(subject, step, inputs, entry, gradients, hold, overflowed=setting(core, "overflowed")) as stage:
            outcome = stage.replay(catch=False)
    finally:
        weights.restore()
        now.restore()
    if not outcome.failed:
        return None
    number = core.finding.step
    title = report.headline(number, outcome.damage, "intact", stopped=False, undone=False, rank=None)
    finding = Finding(number, _ranks.rank(), reproduced=True, headline=title, then=report.reached(outcome.damage))
    if outcome.hop is None or outcome.hop.origin.phase == "remote":
        return finding
    return report.with_origin(finding, outcome.hop, outcome.hidden, outcome.damage)


def _changed_settings(subject: Subject, core: Core) -> list[tuple[Optimizer, int, dict[str, Any]]]:
    """For each group, the settings that are part of a fix, such as a larger eps: those that the user has changed.

    A scheduler changes some too, so those count only if the optimizer is built with another value.
    """
    changed = []
    for optimizer, defaults in zip(subject.optimizers, setting(core, "defaults"), strict=False):
        numbers = {name: value for name, value in defaults.items() if isinstance(value, float | int | tuple)}
        for index, group in enumerate(optimizer.param_groups):
            now = {name: (optimizer.defaults if name in _SCHEDULED else group).get(name) for name in numbers}
            changed.append((optimizer, index, {k: v for k, v in now.items() if v is not None and v != numbers[k]}))
    return changed
