"""Running a step again from where it began, and leaving no trace of that."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from sapwood import _torch, tree
from sapwood._observe.calls import Call, Observer
from sapwood._observe.mode import Watcher
from sapwood._observe.sites import Site
from sapwood.guard import damage
from sapwood.guard.attempt import Attempt, Stop
from sapwood.guard.blame import Blame
from sapwood.guard.damage import Damage
from sapwood.guard.inputs import Arguments, Inputs
from sapwood.guard.moment import Moment
from sapwood.guard.snapshot import Snapshot
from sapwood.guard.subject import Subject
from sapwood.guard.surroundings import surroundings, tensors_near
from sapwood.guard.taint import Hop
from sapwood.program.inputs import leaf_name
from sapwood.program.record import Record
from sapwood.program.tracing.recorder import Recorder

Step = Callable[..., Any]

_LOW_SCALE = 2.0**-16
"""A loss scale at which no gradient overflows. What is NaN even here, no scale cures."""


@dataclass
class Outcome:
    """How a run ended. `damage` is this rank's, and `way` has the positions in `program` that `hop` went through."""

    failed: bool = False
    damage: list[Damage] = field(default_factory=list)
    hop: Hop | None = None
    hidden: dict[Site, Site] = field(default_factory=dict)
    program: Record | None = None
    way: list[int] = field(default_factory=list)
    error: str | None = None
    compiled: bool = False
    wrote_weights: bool = False
    """Whether the step changed parameters by itself, with no optimizer of the guard's."""


class Tracer:
    """The observers that explain a run: blame, and if asked for, the record of its program."""

    def __init__(self, subject: Subject, step: Step, arguments: Arguments, *, record: bool) -> None:
        inputs = [(leaf_name(path, arguments), leaf) for path, leaf in tree.items(arguments)]
        objects = [(name, leaf) for name, leaf in inputs if not isinstance(leaf, Tensor | torch.nn.Module)]
        inputs += [pair for name, leaf in objects for pair in tensors_near(name, leaf)]
        self.blame = Blame(inputs, _named_state(subject, step))
        self.recorder = Recorder(subject.models, *arguments, step) if record else None
        self.observers: list[Observer] = [self.blame, *filter(None, [self.recorder])]

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.close()

    def outcome(self, attempt: Attempt, like: list[Damage] | None = None) -> Outcome:
        """The end of `attempt`. With `like`, only the same damage counts."""
        wounds = _shared(attempt, like)
        outcome = Outcome(attempt.failed, list(wounds), self.blame.origin_of(wounds), self.blame.hidden)
        if self.recorder is not None:
            outcome.program = self.recorder.program()
            positions = [self.recorder.position(hop.call) for hop in outcome.hop.trail()] if outcome.hop else []
            outcome.way = list(dict.fromkeys(position for position in positions if position is not None))
        return outcome


@dataclass
class Stage:
    """A context for replays of `step`, each from `entry`. On leaving it, all is as it was on entering.

    With `hold`, the weights are those that the live step ended with, so the replay's updates are left out.
    `stop_at` is the update before which a replay ends. `overflowed` lowers the loss scale out of the way.
    """

    subject: Subject
    step: Step
    inputs: Inputs
    entry: Moment
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    hold: bool = True
    stop_at: int | None = None
    overflowed: bool = False

    def __enter__(self) -> Self:
        self._now = Moment(self.subject, self.subject.census(), whole=True)
        self._put_gradients_back = self.subject.drop_gradients()
        return self

    def __exit__(self, *_: object) -> None:
        self._now.restore()
        self._put_gradients_back()
        torch.clear_autocast_cache()

    def rewind(self) -> None:
        """Make everything as it was when the step began."""
        if self._now.state.keys() != self.entry.state.keys():
            self._now.restore()
        self.entry.restore()
        self.subject.drop_gradients()
        for parameter, gradient in self.gradients:
            parameter.grad = gradient.clone()
        torch.clear_autocast_cache()  # under an outer autocast, the casts of the weights would not run again

    def replay(
        self,
        like: list[Damage] | None = None,
        *,
        arguments: Arguments | None = None,
        blame: bool = True,
        record: bool = False,
        compiled: bool = False,
        gradients_only: bool = False,
        catch: bool = True,
    ) -> Outcome:
        """Run the step on its inputs, or on other `arguments`. With `compiled` it runs as it did live, unwatched."""
        subject = self.subject
        self.rewind()
        if self.overflowed and subject.scaler is not None:
            subject.scaler.load_state_dict(subject.scaler.state_dict() | {"scale": _LOW_SCALE})
        census = subject.census()
        args, kwargs = arguments = (Inputs(arguments, census) if arguments else self.inputs).fresh(census)
        snapshot = Snapshot(subject, census, lazy=not compiled)
        undo = snapshot.restore if self.hold else None
        attempt = Attempt(subject, census, self.entry, not compiled, not self.hold, stop_at=self.stop_at, undo=undo)
        tracer = Tracer(subject, self.step, arguments, record=record) if blame and not compiled else None
        observers: list[Observer] = [snapshot, *(tracer.observers if tracer else ())]
        if self.overflowed:
            observers.insert(0, _Unscaling(attempt, gradients_only))
        watcher = Watcher(observers, subject.models)
        result = error = None
        try:
            try:
                with warnings.catch_warnings(), contextlib.nullcontext() if compiled else watcher, attempt:
                    warnings.simplefilter("ignore")  # the live step has given its warnings
                    result = self.step(*args, **kwargs)
            except Exception as raised:
                _torch.recover_fsdp(census.modules)
                if not catch:
                    raise
                error = f"{type(raised).__name__}: {raised}"
            attempt.finish(result, low_scale=self.overflowed)
            if not attempt.wounds and (like or not damage.gradients_of(census.parameters)):
                # An argument may have come with a graph. Its copy stands in for the parameters that lay behind it.
                copies = [leaf for leaf in tree.leaves(arguments) if isinstance(leaf, Tensor) and leaf.is_leaf]
                attempt.wounds = attempt.read_gradients(damage.gradients_of(copies))
                attempt.failed |= bool(attempt.wounds) and not attempt.shared
            outcome = tracer.outcome(attempt, like) if tracer else Outcome(attempt.failed, list(_shared(attempt, like)))
        finally:
            snapshot.restore()
            if tracer is not None:
                tracer.close()
        outcome.error, outcome.compiled = error, watcher.locator.compiled
        outcome.wrote_weights = snapshot.changed_weights and not attempt.updated
        return outcome


class _Unscaling:
    """Reads the gradients when a scaler does, since it would keep bad ones from the optimizer's hook.

    A replay about `gradients_only` ends here, and so repeats nothing that follows, such as a scheduler's step.
    """

    def __init__(self, attempt: Attempt, gradients_only: bool) -> None:
        self.attempt, self.gradients_only = attempt, gradients_only

    def before(self, call: Call) -> None:
        if call.site.op != "amp_foreach_non_finite_check_and_unscale":
            return
        attempt = self.attempt
        wounds = attempt.read_gradients(damage.gradients_of(attempt.census.parameters))
        if attempt.agree(bool(wounds))[0]:
            attempt.stop(wounds)
        if self.gradients_only and len(attempt.subject.optimizers) == 1:
            raise Stop(attempt)

    def after(self, call: Call, result: Any) -> None:
        pass


def _shared(attempt: Attempt, like: list[Damage] | None) -> damage.Wounds:
    if like is None:
        return attempt.wounds
    known = {(d.kind, d.name) for d in like}

    def is_shared(wound: Damage) -> bool:  # a gradient with no name may be any
        if wound.kind == "gradient" and (("gradient", "") in known or not wound.name):
            return any(d.kind == "gradient" for d in like)
        return (wound.kind, wound.name) in known

    return {wound: tensor for wound, tensor in attempt.wounds.items() if is_shared(wound)}


def _named_state(subject: Subject, step: Step) -> Iterator[tuple[str, Tensor]]:
    """Every tensor from before the step that has a name."""
    yield from subject.named_parameters()
    yield from subject.named_buffers()
    yield from subject.named_attributes()
    yield from subject.named_optimizer_state()
    yield from ((f"{name}.grad", p.grad) for name, p in subject.named_parameters() if p.grad is not None)
    for name, value in (subject.state | surroundings(step)).items():
        yield from tensors_near(name, value)
