"""One run under blame, and what it showed."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from sapwood import _torch
from sapwood._loop.training import Training
from sapwood._observe.calls import Observer
from sapwood._observe.sites import Site
from sapwood.guard.blame.healing import Healer, healed_arguments
from sapwood.guard.blame.taint import Link, Origin, OriginCall
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.replay.limits import Refusal
from sapwood.guard.replay.replayer import Outcome, Replayer
from sapwood.guard.step.damage import Damage, DamagedTensors
from sapwood.guard.step.discovery import surroundings, tensors_near
from sapwood.guard.step.inputs import Arguments, Step
from sapwood.program.inputs import named_inputs
from sapwood.program.record import Record
from sapwood.program.tracing.recorder import Recorder

_MOST_GUESSES = 3
"""How many origins are tested as the cause of what a kernel wrote. Each costs a replay."""


@dataclass
class Trace:
    """What one run showed.

    `link` leads from the origin to `damage`, and `way` has the positions in `program` that it went through.
    """

    damage: list[Damage] = field(default_factory=list)
    link: Link | None = None
    refusal: Refusal | None = None
    """For a step that raised, and not for a NaN or Inf: the call that did."""
    hidden: dict[Site, Site] = field(default_factory=dict)
    program: Record | None = None
    way: list[int] = field(default_factory=list)
    outcome: Outcome = field(default_factory=Outcome)
    failure: str | None = None
    """Why the replay did not come to its end."""
    is_rough: bool = False
    """Whether elements were not followed, for lack of memory."""
    is_out_of_memory: bool = False
    """Whether that was still too much."""

    @property
    def origin(self) -> Origin | None:
        return self.link and self.link.origin


class Tracing:
    """The observers that explain a run: blame, and if asked for, the record of its program."""

    def __init__(self, training: Training, step: Step, arguments: Arguments, blame: Blame, *, record: bool) -> None:
        inputs = [(name, leaf) for name, leaf, _ in named_inputs(arguments)]
        objects = [(name, leaf) for name, leaf in inputs if not isinstance(leaf, Tensor | nn.Module)]
        inputs += [pair for name, leaf in objects for pair in tensors_near(name, leaf)]
        blame.know(inputs, _named_state(training, step))
        self.blame = blame
        self.observers: list[Observer] = [blame]
        self.recorder: Recorder | None = None
        if record and blame.follows:
            self.recorder = Recorder(training.roots, *arguments, step)
            self.observers.append(self.recorder)

    def close(self) -> None:
        if self.recorder is not None:
            self.recorder.close()

    def trace(self, damaged: DamagedTensors) -> Trace:
        """The way to `damaged`."""
        link = self.blame.origin_of(damaged)
        trace = Trace(list(damaged), link, hidden=self.blame.hidden, is_rough=not self.blame.follows)
        if self.recorder is not None:
            trace.program = self.recorder.program()
        if link is not None:
            trace.way = self.way(each.call for each in link.trail())
        return trace

    def way(self, calls: Iterable[int]) -> list[int]:
        """The positions in the program of the calls with these indices."""
        if self.recorder is None:
            return []
        positions = map(self.recorder.position, calls)
        return list(dict.fromkeys(position for position in positions if position is not None))


@contextlib.contextmanager
def traced(
    replayer: Replayer,
    blame: Blame,
    others: Sequence[Observer] = (),
    arguments: Arguments | None = None,
    *,
    record: bool = False,
) -> Iterator[tuple[Tracing, Outcome]]:
    """Replay under `blame`, which sees each call after the `others`. Inside the block its tensors are still there."""
    arguments = replayer.arguments(arguments)
    tracing = Tracing(replayer.training, replayer.rerun.step, arguments, blame, record=record)
    with contextlib.closing(tracing), replayer.run([*others, *tracing.observers], arguments) as outcome:
        yield tracing, outcome


def find_origin(
    replayer: Replayer, like: Sequence[Damage] | None, arguments: Arguments | None = None, *, record: bool = False
) -> Trace:
    """Replay, and follow the damage that is `like` the live step's. Short of memory, try again with less."""
    search = _Search(replayer, like, arguments, record)
    trace = search.attempt(Blame())
    if trace.is_out_of_memory:
        return search.attempt(Blame(follows=False))
    return search.with_guess_tested(trace)


@dataclass
class _Search:
    """The replays of one `find_origin`."""

    replayer: Replayer
    like: Sequence[Damage] | None
    arguments: Arguments | None
    record: bool

    def attempt(self, blame: Blame, healed: Sequence[Origin] = ()) -> Trace:
        """Replay once under `blame`, with the values of the origins `healed` made harmless."""
        try:
            arguments = self.arguments
            healers = []
            if healed:
                arguments = healed_arguments(self.replayer.arguments(arguments), healed, from_rows=True)
                healers.append(Healer(healed, limit=math.inf, from_rows=True))
            with traced(self.replayer, blame, healers, arguments, record=self.record) as (tracing, outcome):
                trace = tracing.trace(outcome.like(self.like))
            trace.outcome = outcome
            error = outcome.error
        except Exception as ours:  # a defect of ours must not hide the fault
            trace = Trace()
            error = ours.with_traceback(None)
        if error is not None:
            trace.failure = f"{type(error).__name__}: {error}".partition("\n")[0]
            trace.is_out_of_memory = _torch.is_out_of_memory(error)
        return trace

    def with_guess_tested(self, first: Trace) -> Trace:
        """`first`, or a better trace if that one wrongly takes a kernel to have passed its origin's values on.

        The origin is healed. If the same kernel still gives bad values, it makes them itself or has them from another.
        """
        if first.link is None or first.link.origin.phase in ("state", "remote"):  # which have no birth to heal
            return first
        kernels = {link.site for link in first.link.trail() if link.is_guess}
        if not kernels:
            return first

        origins = [first.link.origin]
        rival = None
        while len(origins) <= _MOST_GUESSES:
            other = self.attempt(Blame(), healed=origins)
            if other.failure or other.link is None or not any(link.site in kernels for link in other.link.trail()):
                break
            if any(_is_same(other.link.origin, origin) for origin in origins):
                break
            if other.link.origin.unseen is not None and other.link.origin.site in kernels:
                return other
            origins.append(other.link.origin)
            rival = other
        if rival is None:
            return first

        # Both may be faults, as a division by zero is and its backward too. The first then keeps the blame.
        without_rival = self.attempt(Blame(), healed=origins[-1:])
        return first if without_rival.failure or without_rival.damage else rival


def _is_same(first: Origin, second: Origin) -> bool:
    """Whether the origins of two runs are one."""
    return (first.phase, first.site, first.leaf) == (second.phase, second.site, second.leaf)


def origin_call(replayer: Replayer, origin: Origin) -> OriginCall | None:
    """The call of an origin whose inputs were too large to keep while the step went on, by a replay as far as it."""
    if origin.call is not None or not origin.is_large:
        return origin.call
    blame = Blame(until=origin.order)
    with traced(replayer, blame):
        found = blame.last_origin
    if found is None or found.site != origin.site:
        return None
    return found.call


def _named_state(training: Training, step: Step) -> Iterator[tuple[str, Tensor]]:
    """Every tensor from before the step that has a name."""
    yield from training.named_parameters()
    yield from training.named_buffers()
    yield from training.named_attributes()
    yield from training.named_optimizer_state()
    for name, parameter in training.named_parameters():
        if parameter.grad is not None:
            yield f"{name}.grad", parameter.grad
    for name, value in (training.state | surroundings(step)).items():
        yield from tensors_near(name, value)
