"""Runs a step on what a core holds, to tell whether a fix works."""

import contextlib
import logging
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _ranks
from sapwood._loop.training import Training
from sapwood._signals import signals_held
from sapwood._state import objects as states
from sapwood._text import printable
from sapwood.guard.blame.trace import find_origin, origin_call
from sapwood.guard.core import contents, restore
from sapwood.guard.core.read import Core
from sapwood.guard.finding import Finding
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.report import wording
from sapwood.guard.step.damage import OnPurpose
from sapwood.guard.step.inputs import Arguments, Inputs, Rerun, Step
from sapwood.guard.step.results import Results
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.tree.paths import dotted
from sapwood.tree.walk import flatten

log = logging.getLogger("sapwood")

_SCHEDULED = ("lr", "momentum", "betas")


def verify(training: Training, results: Results, on_purpose: OnPurpose, core: Core, step: Step) -> Finding | None:
    """The finding of `step` on the core's inputs and state; None if it is finite. The live state is put back."""
    index = training.index()
    rerun = Rerun(step, Inputs(_arguments_for(core, training), index))
    others = {name: value for name, value in training.state.items() if isinstance(value, nn.Module | Optimizer)}
    with signals_held(), contextlib.ExitStack() as undoing:
        undoing.callback(states.restore, others, states.capture(others, copy=True))
        undoing.callback(StartState(training, index).restore)
        undoing.callback(WeightSnapshot(index.parameters, training.optimizers).restore)
        changed = _changed_settings(training, core)
        restore.restore_into(training, core.contents, printable(core.path))
        for optimizer, position, settings in changed:
            optimizer.param_groups[position].update(settings)
        named = dict(training.named_parameters())
        gradients = [(named[n], g.to(named[n].device)) for n, g in core.contents["gradients"].items() if n in named]
        group = training.group(index)
        replayer = Replayer(
            training=training,
            rerun=rerun,
            results=results,
            on_purpose=on_purpose,
            start=StartState(training, index),
            gradients=gradients,
            hold=core.finding.weights == "updated",
            overflowed=core.contents["overflowed"],
            reads_each_backward=core.finding.survived and not core.contents["overflowed"],
            group=group,
        )
        undoing.callback(assist, group, replayer)
        trace = find_origin(replayer, None)
        call = trace.link and origin_call(replayer, trace.link.origin)
    if trace.outcome.error is not None:
        raise trace.outcome.error
    if trace.failure is not None:
        raise RuntimeError(f"the replay of {core.path} failed with {trace.failure}")
    # Beside a finite loss, a NaN in the result counts only if it was the fault.
    was_result = "a result" in core.finding.headline
    if not any(d.kind != "result" or was_result or not d.name or "loss" in d.name for d in trace.damage):
        for old, new in restore.moves(core.contents, index).items():
            if restore.kind(old) != restore.kind(new):
                doubt = "the step is finite on %s, but it failed on %s, whose kernels and random numbers differ"
                log.warning(doubt, new, printable(old))
        return None
    number = core.finding.step
    title, then = wording.headline(number, wording.made(trace.damage), "intact"), wording.reached(trace.damage)
    finding = Finding(number, _ranks.rank(), reproduced=True, headline=title, then=then)
    if trace.link is None or trace.link.origin.phase == "remote":
        return finding
    return wording.with_origin(finding, trace, call, then)[0]


def _arguments_for(core: Core, training: Training) -> Arguments:
    """The step's arguments where the model now is, with the objects of `training` where such were passed."""
    live = {contents.stand_in(name): value for name, value in contents.stateful_objects(training).items()}
    leaves, spec = flatten((core.args, core.kwargs), sort=False)
    moves = restore.moves(core.contents, training.index())
    for index, path in enumerate(spec.paths()):
        leaf = leaves[index]
        if isinstance(leaf, Tensor):
            leaves[index] = leaf.to(moves.get(core.contents["devices"].get(dotted(path)), leaf.device))
        elif isinstance(leaf, str) and leaf in core.contents["stand_ins"]:
            if leaf not in live:
                raise ValueError(
                    f"{printable(core.path)} lacks the argument {printable(dotted(path[1:]))}, which is {leaf}; "
                    "call core.restore(model, optimizer), then the step itself with that argument filled in"
                )
            leaves[index] = live[leaf]
    arguments: Arguments = spec.unflatten(leaves)
    return arguments


def _changed_settings(training: Training, core: Core) -> list[tuple[Optimizer, int, dict[str, Any]]]:
    """For each group, the settings that are part of a fix, such as a larger eps: those that the user has changed.

    A scheduler changes some too, so those count only if the optimizer is built with another value.
    """
    changed = []
    for optimizer, defaults in zip(training.optimizers, core.contents["defaults"], strict=False):
        numbers = {name: value for name, value in defaults.items() if isinstance(value, float | int | tuple)}
        for index, group in enumerate(optimizer.param_groups):
            now = {name: (optimizer.defaults if name in _SCHEDULED else group).get(name) for name in numbers}
            changed.append((optimizer, index, {k: v for k, v in now.items() if v is not None and v != numbers[k]}))
    return changed
