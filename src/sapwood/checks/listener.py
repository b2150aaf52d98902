"""Passes the loop's events, and its operators, on to the checks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _signals, _torch
from sapwood._loop import events
from sapwood._loop.by_hand import graph_of, leaves_of
from sapwood._loop.events import Event, Listener
from sapwood._loop.listeners import listening
from sapwood._loop.tracker import Phase, Tracker, current
from sapwood._observe.calls import Call, Observer
from sapwood._observe.mode import OperatorMode
from sapwood._patches import replaced
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.probe import Probe
from sapwood.checks.meeting import Meeting
from sapwood.checks.run import BackwardPass, Check, Run, StateLoad, WeightUpdate

_MOST_PROBES = 16
_PASSES_IN_AN_UPDATE = 2048
"""A script that has made so many backward passes without an update is stopped as well."""


class Enough(BaseException):
    """Ends a script that has been seen for long enough. It passes through `except Exception`."""


def describe(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"the check failed with {type(error).__name__}: {first_line}"


class CheckListener(Listener):
    """Keeps `run` up to date, and calls `checks`. One that raises moves to `failures`, and the loop never sees that."""

    wants = frozenset(
        {
            events.Batch,
            events.LoadState,
            events.SchedulerStep,
            events.Forward,
            events.InnerForward,
            events.Backward,
            events.Clip,
            events.ZeroGrad,
            events.OptimizerStep,
            events.Update,
        }
    )

    def __init__(self, run: Run, checks: list[Check], steps: int | None, meeting: Meeting) -> None:
        self.run, self.checks, self._steps, self._meeting = run, checks, steps, meeting
        self._hearers: dict[str, list[Check]] = {}
        """For each method, the checks that override it."""
        self.failures: dict[str, str] = {}
        self.tracker: Tracker | None = None
        self._passes: list[tuple[Event, BackwardPass]] = []
        self._passes_at_call = 0
        self._passes_at_update = 0
        self._updated: set[object] = set()
        """The optimizers that have stepped since the last backward pass."""
        self._backward_place = stack.Place()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with listening(self) as tracker, replaced(nn.Parameter, "__new__", self._reporting_parameters):
            self.tracker = tracker
            try:
                with OperatorMode([_Operators(self)]):
                    yield
                tracker.find_update_by_hand()
            finally:
                self.tracker = None  # a wrapper that outlives the block is idle

    def wants_updates_by_hand(self) -> bool:
        return True

    def is_on(self) -> bool:
        """Tell whether what runs now is the loop: not a forked worker, a guard's own work, or a model being traced."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        return self.tracker is not None and current.tracker is self.tracker

    def tell(self, method: str, *what: Any) -> None:
        if method not in self._hearers:
            idle = getattr(Check, method)
            self._hearers[method] = [check for check in self.checks if getattr(type(check), method) is not idle]
        for check in self._hearers[method]:
            try:
                getattr(check, method)(*what)
            except Exception as error:
                if _signals.came_from_a_handler(error):
                    raise
                self._drop([check], error)

    def failed(self, error: Exception) -> None:
        """Drop all checks. They have missed something, so none can be trusted."""
        self._drop(self.checks, error)

    def _drop(self, checks: list[Check], error: Exception) -> None:
        self.failures |= {check.kind: describe(error) for check in checks}
        self.checks = [check for check in self.checks if check not in checks]
        self._hearers = {}

    def before(self, event: Event) -> None:
        with _torch.unwatched():
            match event:
                case events.Forward() | events.InnerForward() if _is_call(event):
                    self._before_call(event)
                case events.Backward():
                    self._before_backward(event)
                case events.Clip():
                    self.tell("before_clip", event, stack.here())
                case events.OptimizerStep():
                    self.run.stepping = event.optimizer
                case events.Update(outer=None, is_repeat=False):
                    self._update(event)

    def after(self, event: Event, result: Any) -> None:
        with _torch.unwatched():
            match event:
                case events.Forward() | events.InnerForward() if _is_call(event):
                    self._after_call(event, result)
                case events.Backward() if self._passes and self._passes[-1][0] is event:
                    self.tell("after_backward", self._passes.pop()[1])
                case events.Clip():
                    self.tell("after_clip", event, event.norm(result))
                case events.Batch():
                    self.run.passes.note_batch(event.iterator, result, stack.here(), self.run.updates)
                case events.LoadState(state=Mapping()):
                    missing, unexpected = list(result.missing_keys), list(result.unexpected_keys)
                    self.tell("loaded", StateLoad(event.module, event.state, missing, unexpected, stack.here()))
                case events.SchedulerStep():
                    self.tell("scheduled", event.scheduler, stack.here())
                case events.ZeroGrad():
                    self.tell("cleared", stack.here())
                case events.OptimizerStep():
                    self.run.stepping = None
                    self._stop_if_enough()

    def raised(self, event: Event, error: BaseException | None) -> None:
        match event:
            case events.Forward() | events.InnerForward() if self.run.running[-1:] == [event.module]:
                self.run.running.pop()
            case events.Backward() if self._passes and self._passes[-1][0] is event:
                self._passes.pop()
            case events.Batch() if isinstance(error, StopIteration):
                self.run.passes.note_end(event.iterator)
            case events.OptimizerStep():
                self.run.stepping = None

    def _before_call(self, event: events.Forward | events.InnerForward) -> None:
        run, module = self.run, event.module
        is_outermost = not run.running
        run.running.append(module)
        if is_outermost:
            self._passes_at_call = run.backwards
            if id(module) not in run.called and next(module.parameters(), None) is not None:
                run.called[id(module)] = module
                run.register(module, event.call.frame)
        run.owners |= {id(p): (module, name) for name, p in _torch.members(module)[1].items() if p is not None}

    def _after_call(self, event: events.Forward | events.InnerForward, result: Any) -> None:
        run, arguments = self.run, (event.call.args[1:], event.call.kwargs)
        run.running.pop()
        self.tell("returned", event.module, arguments, result)
        if not run.running and not event.module.training and not torch.is_grad_enabled() and run.trains(event.module):
            run.passes.note_evaluation()
        is_whole_step = run.backwards != self._passes_at_call
        if not run.running and not is_whole_step:
            self._keep_probe(event.module, *arguments)

    def _keep_probe(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run = self.run
        is_training = torch.is_grad_enabled() and _torch.running_node() is None
        is_wanted = run.updates < 2 if id(module) in run.probes else len(run.probes) < _MOST_PROBES
        if is_training and is_wanted and any(parameter.requires_grad for parameter in module.parameters()):
            with _signals.errors_ignored():  # arguments that cannot be copied cost this model's probe, and no more
                run.probes[id(module)] = Probe(module, args, kwargs, stack.here())

    def _reporting_parameters(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            parameter = original(*args, **kwargs)
            if self.is_on():
                with _torch.unwatched():
                    self.tell("created", parameter)
            return parameter

        return wrapper

    def _before_backward(self, event: events.Backward) -> None:
        nodes = graph_of(event.roots)
        _torch.hide_products(nodes)
        if event.trains:
            self._backward_place = stack.here()
            self._meeting.join()
        if not event.accumulates:  # `autograd.grad` leaves no `.grad` for a check to follow
            if event.trains:
                self._stop_if_enough()
                self._updated.clear()
            return
        if not event.is_nested:
            self._stop_if_enough()
            self.run.backwards += 1
            self._updated.clear()
        leaves = leaves_of(nodes)
        if chosen := set(map(id, event.inputs)):
            leaves = [leaf for leaf in leaves if id(leaf) in chosen]
        backward = BackwardPass(event.roots, nodes, leaves, stack.here())
        self._passes.append((event, backward))
        self.tell("before_backward", backward)

    def _update(self, event: events.Update) -> None:
        run = self.run
        if event.optimizer is None:
            update = WeightUpdate(None, run.in_order(event.parameters), self._backward_place)
        else:
            update = WeightUpdate(event.optimizer, event.parameters, stack.here())
            run.optimized |= {id(parameter): parameter for parameter in event.parameters}
        if not self._updated or update.optimizer in self._updated:  # several optimizers of one loss make one update
            run.updates += 1
            self._updated.clear()
        self._updated.add(update.optimizer)
        self._passes_at_update = run.backwards
        run.passes.note_update(update.optimizer, run.updates)
        self.tell("update", update)

    def _stop_if_enough(self) -> None:
        if self._steps is None:
            return
        if self.run.updates >= self._steps or self.run.backwards - self._passes_at_update >= _PASSES_IN_AN_UPDATE:
            self.run.is_cut_short = True
            raise Enough


def _is_call(event: events.Forward | events.InnerForward) -> bool:
    """Tell a plain call of a module from `functional_call`, which goes on to make one with other parameters."""
    return event.call.function.__name__ != "functional_call"


class _Operators(Observer):
    """Shows the checks each operator of the loop, and the tracker each write that may be an update by hand."""

    def __init__(self, listener: CheckListener) -> None:
        self._listener = listener

    def before(self, call: Call) -> None:
        listener = self._listener
        if not listener.is_on() or listener.tracker is None:
            return
        if listener.tracker.phase is Phase.GRADIENTS and call.schema.written:
            written: list[Tensor] = call.written()
            listener.tracker.note_any_write(written)
        listener.tell("before", call)

    def after(self, call: Call, result: Any) -> None:
        if self._listener.is_on():
            self._listener.tell("after", call, result)
