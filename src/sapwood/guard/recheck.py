"""Runs a step on what a core holds, to tell whether a fix works."""

from sapwood import _ranks
from sapwood.guard import report
from sapwood.guard.core import Core, arguments_for, restore_into, setting
from sapwood.guard.finding import Finding
from sapwood.guard.moment import Inputs, Moment
from sapwood.guard.replay import Stage, Step
from sapwood.guard.snapshot import Snapshot
from sapwood.guard.subject import Subject


def recheck(subject: Subject, core: Core, step: Step) -> Finding | None:
    """The finding of `step` on the core's inputs and state; None if it is finite. The live state is put back."""
    census = subject.census()
    inputs = Inputs.keep(arguments_for(core, subject), census)
    weights, now = Snapshot(subject, census), Moment(subject, census, whole=True)
    try:
        restore_into(core, subject)
        _keep_changed_settings(subject, core)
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


def _keep_changed_settings(subject: Subject, core: Core) -> None:
    """A setting that the optimizer is now built with, such as a larger eps, is part of the fix."""
    for optimizer, defaults in zip(subject.optimizers, setting(core, "defaults"), strict=False):
        for name, value in optimizer.defaults.items():
            if isinstance(value, float | int | tuple) and value != defaults.get(name, value):
                for group in optimizer.param_groups:
                    group[name] = value
