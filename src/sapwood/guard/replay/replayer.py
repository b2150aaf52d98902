"""Rewinds to where a step began, runs it under any observers, and puts everything back."""

import contextlib
import copy
import functools
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._loop.index import ModelIndex, gradients_of
from sapwood._loop.listeners import paused
from sapwood._loop.training import Training
from sapwood._observe.calls import Observer
from sapwood._observe.mode import OperatorMode
from sapwood._ranks import Group, on_any
from sapwood._signals import signals_held
from sapwood._state.attributes import attributes_kept
from sapwood._state.mismatch import is_torchs_own
from sapwood._tensors import dense_values
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.replay.limits import CheckBeforeLaunch
from sapwood.guard.replay.lockstep import Abandoned, Lockstep
from sapwood.guard.replay.undo import CopyOnWrite, Others
from sapwood.guard.replay.updates import Extent, ReplayGate, Stop
from sapwood.guard.step import damage
from sapwood.guard.step.damage import Damage, DamagedTensors, OnPurpose
from sapwood.guard.step.inputs import Arguments, Inputs, Rerun
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.results import Results
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.guard.step.verdict import Fault, Overflow

_LOW_SCALE = 2.0**-16
"""A loss scale at which no gradient overflows. What is NaN even here, no scale cures."""

_ONE_AT_A_TIME = threading.RLock()
"""A replay changes what all threads share: the random state, and the filters of warnings."""
_NOTHING = contextlib.nullcontext()


class _Replaying(threading.local):
    now = False


_replaying = _Replaying()


def is_replaying() -> bool:
    """Tell whether this thread is inside a replay, where a guard only passes its step through."""
    return _replaying.now


@dataclass
class Outcome:
    """How a replay ended."""

    damaged: DamagedTensors = field(default_factory=dict)
    error: BaseException | None = None
    compiled: bool = False
    """Whether a part of the step was given to `torch.compile`."""
    threaded: bool = False
    """Whether a part of the forward pass ran where no observer sees, as it does in another thread."""
    layouts: Layouts = field(default_factory=Layouts)
    written: set[int] = field(default_factory=set)
    """The ids of the parameters that the step changed by itself. It is known once the replay has been undone."""

    @property
    def is_out_of_memory(self) -> bool:
        return self.error is not None and _torch.is_out_of_memory(self.error)

    def like(self, live: Sequence[Damage] | None) -> DamagedTensors:
        """Give the damage that is also among `live`."""
        if live is None:
            return self.damaged
        known = {(each.kind, each.name) for each in live}
        has_gradient = any(kind == "gradient" for kind, _ in known)
        alike: DamagedTensors = {}
        for each, tensor in self.damaged.items():
            # A gradient with no name, which only a scaler has seen, may be any.
            may_be_any = each.kind == "gradient" and has_gradient and (not each.name or ("gradient", "") in known)
            if may_be_any or (each.kind, each.name) in known:
                alike[each] = tensor
            elif (each.kind, each.name) == ("result", "loss") and ("loss", "") in known and not alike:
                alike[Damage("loss", "", each.nan)] = tensor  # no backward pass began from it
        return alike


@dataclass(kw_only=True)
class Replayer:
    """Runs `rerun` from `start`. Between runs the live state is in place, so a signal's handler sees only that.

    Ranks of a `group` may each run as many replays as they need, and then must `assist`.
    """

    training: Training
    rerun: Rerun
    results: Results
    on_purpose: OnPurpose
    start: StartState
    gradients: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    hold: bool = True
    """Whether the weights are those that the live step ended with, so that the replay's updates are left out."""
    stop_at: int | None = None
    """See `Extent`, also for `reads_each_backward` and `ends_at_backward`."""
    overflowed: bool = False
    """Whether the loss scale is lowered out of the way."""
    reads_each_backward: bool = False
    ends_at_backward: bool = False
    group: Group | None = None
    needs_others: bool = True
    """Until a replay is seen to make no collective."""
    live_error: BaseException | None = None
    """Its frames hold the live step's activations. They are kept for a debugger unless a replay lacks their memory."""

    @classmethod
    def of(cls, record: StepRecord) -> "Replayer":
        verdict = record.verdict
        fault = verdict if isinstance(verdict, Fault) else Fault()
        overflowed = isinstance(verdict, Overflow) or getattr(verdict, "overflowed", False)
        is_survived = fault.survival is not None
        stop_at = None
        has_bad_gradients = any(each.kind == "gradient" for each in fault.damage)
        if fault.stopped or (is_survived and has_bad_gradients and not record.updates):
            stop_at = record.reached or None
        elif fault.error is not None:
            stop_at = record.reached + 1
        is_by_hand = fault.stopped and not record.reached
        return cls(
            training=record.training,
            rerun=record.source.rerun(),
            results=record.results,
            on_purpose=record.on_purpose,
            start=record.start,
            gradients=record.gradients,
            hold=record.snapshot is None,
            stop_at=stop_at,
            overflowed=overflowed,
            reads_each_backward=has_bad_gradients and (is_survived or is_by_hand) and not overflowed,
            group=record.group,
            live_error=fault.error,
        )

    def arguments(self, other: Arguments | None = None) -> Arguments:
        """Make copies of the step's arguments, or of `other` ones, for one run."""
        index = self.training.index()
        return (self.rerun.inputs if other is None else Inputs(other, index)).fresh(index)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[ModelIndex]:
        """Make all as it was when the step began, for the length of a block."""
        with _ONE_AT_A_TIME, signals_held(), contextlib.ExitStack() as stack:
            index = self.training.index()
            stack.callback(torch.clear_autocast_cache)
            kept = [parameter for parameter, _ in self.start.parameters]
            stack.callback(StartState(self.training, index, kept, copy.copy(self.start.budget)).restore)
            stack.enter_context(attributes_kept(index.modules))
            stack.callback(index.drop_gradients())
            self.start.restore()
            for parameter, gradient in self.gradients:
                parameter.grad = gradient.clone()
            torch.clear_autocast_cache()  # under an outer autocast, the casts of the weights would not run again
            yield self.training.index()

    @contextlib.contextmanager
    def run(
        self,
        observers: Sequence[Observer] = (),
        arguments: Arguments | None = None,
        around: AbstractContextManager[Any] = _NOTHING,
        *,
        compiled: bool = False,
        along: bool = False,
    ) -> Iterator[Outcome]:
        """Replay inside `around`, and give the outcome while its tensors are as the replay left them.

        With `compiled` the step runs as it did live, and no observer sees it. Other ranks are asked to take part,
        unless this one only runs `along` with them.
        """
        if not along:
            on_any(self.group, True)
        training, lockstep, outcome = self.training, Lockstep(self.group), Outcome()
        with contextlib.ExitStack() as undoing:
            undoing.callback(lockstep.end)
            args, kwargs = arguments = arguments or self.arguments()
            index = undoing.enter_context(self.rewound())
            scratch = [tensor for record in index.sharded for tensor in _torch.gathered_tensors(record)]
            writes = CopyOnWrite(scratch, self._others.gradients(), index.parameters)
            # Compiled code, and another package's optimizer, may write where `writes` does not see it.
            writes_unseen = compiled or not (self.hold or all(map(is_torchs_own, training.optimizers)))
            weights = WeightSnapshot(index.parameters, training.optimizers, values=writes_unseen)
            gate = ReplayGate(training, index, writes, self._extent())
            undoing.enter_context(self._others.kept(gate.optimizers))
            undoing.callback(_undo, index, writes, weights, outcome)
            if self.overflowed and training.scaler is not None:
                training.scaler.load_state_dict(training.scaler.state_dict() | {"scale": _LOW_SCALE})

            # `lockstep` comes last: once it has promised a collective, no other observer may fail before it.
            watching = [CheckBeforeLaunch(), gate.observer, writes, *observers, lockstep]
            watcher = OperatorMode(watching, training.roots, sys._getframe())
            undoing.callback(watcher.locator.close)
            result = None
            try:
                seeing = _NOTHING if compiled else watcher
                grad_mode = torch.set_grad_enabled(self.start.is_grad_enabled)
                with grad_mode, paused(), _isolated(index, outcome, compiled), gate.installed(), around, seeing:
                    result = self.rerun.step(*args, **kwargs)
            except Stop:
                _torch.recover_fsdp(index.modules)
            except (Exception, SystemExit, Abandoned) as error:
                _torch.recover_fsdp(index.modules)
                outcome.error = error
                _release_frames(self.live_error if outcome.is_out_of_memory else None)
            lockstep.end()
            self.needs_others &= lockstep.saw_collective or outcome.error is not None or compiled
            outcome.compiled = watcher.locator.compiled
            outcome.threaded |= watcher.locator.has_unseen_forward
            outcome.layouts.backward_passes = len(gate.losses)
            outcome.damaged = self._damage(gate, result, arguments)
            del result, gate.losses
            try:
                yield outcome
            finally:
                outcome.damaged = dict.fromkeys(outcome.damaged)
                _release_frames(outcome.error)

    def _extent(self) -> Extent:
        return Extent(
            holds_updates=self.hold,
            stop_at=self.stop_at,
            is_scaled=self.overflowed,
            reads_each_backward=self.reads_each_backward,
            ends_at_backward=self.ends_at_backward,
        )

    @functools.cached_property
    def _others(self) -> Others:
        return Others()

    def _damage(self, gate: ReplayGate, result: Any, arguments: Arguments) -> DamagedTensors:
        training, index = self.training, gate.index
        gradients = gradients_of(index.parameters) + index.unreduced_gradients()
        # An argument may have come with a graph. Its copy stands in for the parameters that lay behind it.
        copies = [leaf for leaf in tree.leaves(arguments) if isinstance(leaf, Tensor) and leaf.is_leaf]
        found = gate.damaged or damage.in_gradients(training, gradients)
        found = found or damage.in_gradients(training, gradients_of(copies))
        found |= damage.in_losses(gate.losses) | damage.in_result(self.results.items(result))
        found |= damage.in_buffers(training, self.start, self.on_purpose)
        found |= damage.in_parameters(training, self.on_purpose)
        if gate.reached:
            found |= damage.in_optimizer_state(training, self.on_purpose)
        return found


def assist(group: Group | None, replayer: Replayer | None) -> None:
    """Replay this rank's own step for as long as any other rank is replaying."""
    while on_any(group, False)[0]:
        if replayer is not None and replayer.needs_others:
            with contextlib.suppress(Exception), replayer.run(along=True):
                pass
        else:
            Lockstep(group).end()


def _release_frames(error: BaseException | None) -> None:
    """Free the tensors that the finished frames of an exception, and of those behind it, keep alive."""
    seen = set()
    while error is not None and error not in seen:
        seen.add(error)
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _undo(index: ModelIndex, writes: CopyOnWrite, weights: WeightSnapshot, outcome: Outcome) -> None:
    changed = writes.undo()
    outcome.written = {id(parameter) for parameter in weights.restore()}
    stored = [(p, dense_values(p.detach())) for p in index.parameters if not nn.parameter.is_lazy(p)]
    outcome.written |= {id(p) for p, values in stored if values is not None and values.untyped_storage() in changed}
    writes.put_versions_back()
    writes.put_gradients_back()


@contextlib.contextmanager
def _isolated(index: ModelIndex, outcome: Outcome, compiled: bool) -> Iterator[None]:
    """Keep a replay from warning, since the live step has, and from any collective of DDP's."""
    thread, known = threading.get_ident(), {id(module) for module in index.modules}

    def see(module: nn.Module, args: tuple[Any, ...]) -> None:
        outcome.threaded |= threading.get_ident() != thread and (id(module) in known or hasattr(module, "_is_replica"))
        outcome.layouts.note(module, args)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _replaying, "now", is_replaying())
        _replaying.now = True
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for module in index.modules:  # a global hook would be traced by `torch.compile`, in other threads too
            if not isinstance(module, torch.jit.ScriptModule) and not compiled:
                stack.enter_context(module.register_forward_pre_hook(see))
        for ddp in index.replicated:
            stack.enter_context(_torch.without_sync(ddp))
        yield
