"""Turns a running loop into the events that checks are told of: operators, backward passes and updates."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sapwood import _torch
from sapwood._loop.index import parameters_of
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.mode import Watcher
from sapwood._observe.sites import FrameKind, frame_kind
from sapwood.checks import stack
from sapwood.checks.marks import checksum
from sapwood.checks.probe import Probe
from sapwood.checks.run import Backward, Check, Run, Update
from sapwood.guard.driver import Driver
from sapwood.guard.replay.replayer import is_replaying
from sapwood.guard.step.closures import closure_in
from sapwood.watching.models import adopt_module
from sapwood.watching.wrappers import replaced

T = TypeVar("T")

_PROBES = 16
_PASSES_IN_AN_UPDATE = 2048
"""A script that has made so many backward passes without an update is stopped as well."""


class Enough(BaseException):
    """Ends a script that has been seen for long enough. It passes through `except Exception`."""


def describe(error: Exception) -> str:
    return f"the check failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"


class Events(Observer):
    """Keeps `run` up to date, and calls `checks`. One that raises moves to `failed`, and the loop never sees that."""

    def __init__(self, run: Run, checks: list[Check], steps: int | None) -> None:
        self.run, self.checks, self._steps = run, checks, steps
        self.failed: dict[str, str] = {}
        self._thread: tuple[int, int] | None = (os.getpid(), threading.get_ident())
        self._is_paused = False
        self._updated_at = 0
        self._updated: set[object] = set()  # the optimizers that have stepped since the last backward pass
        self._step: FrameType | None = None
        self._by_hand: list[tuple[Tensor, tuple[int, int]]] = []
        self._backward_place = stack.Place()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        handlers: list[tuple[Any, str, Callable[..., Any]]] = [
            (nn.Module, "__call__", self._call),
            (nn.Parameter, "__new__", self._new_parameter),
            (torch.autograd, _torch.RUN_ENGINE, self._backward),
            (Optimizer, "zero_grad", self._zero_grad),
            (nn.Module, "zero_grad", self._zero_grad),
            *((Driver, name, self._unseen) for name in ("begin", "end", "abort")),
        ]
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_thread", None)  # a wrapper that outlives the block is idle
            for owner, name, handler in handlers:
                undo.enter_context(replaced(owner, name, functools.partial(self._wrapped, handler)))
            undo.enter_context(register_optimizer_step_pre_hook(self._hook(self._before_step)))
            undo.enter_context(register_optimizer_step_post_hook(self._hook(self._after_step)))
            with Watcher([self]):
                yield
            self._hook(self._find_update_by_hand)()

    def before(self, call: Call) -> None:
        self._tell("before", call)

    def after(self, call: Call, result: Any) -> None:
        self._tell("after", call, result)

    def _tell(self, event: str, *what: Any) -> None:
        for check in self.checks if self._is_on() else ():
            try:
                getattr(check, event)(*what)
            except Exception as error:
                self._fail([check], error)

    def _fail(self, checks: list[Check], error: Exception) -> None:
        self.failed |= {check.kind: describe(error) for check in checks}
        self.checks = [check for check in self.checks if check not in checks]

    def _is_on(self) -> bool:
        """Not in a forked worker, which inherits the mode, nor while a guard works or a model is traced."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        return self._thread == (os.getpid(), threading.get_ident()) and not self._is_paused and not is_replaying()

    def _wrapped(self, handler: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs) if self._is_on() else original(*args, **kwargs)

        return wrapper

    def _hook(self, function: Callable[..., T]) -> Callable[..., T | None]:
        """`function`, unseen by the checks. If it raises they have missed something, and none can be trusted."""

        def hook(*args: Any) -> T | None:
            if self._is_on():
                try:
                    with _torch.unwatched():
                        return function(*args)
                except Exception as error:
                    self._fail(self.checks, error)
            return None

        return hook

    def _unseen(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._is_paused = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_paused = False

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        backwards = self.run.backwards
        self._hook(self._before_call)(module)
        self.run.running.append(module)
        try:
            result = original(module, *args, **kwargs)
        finally:
            self.run.running.pop()
        self._hook(self._tell)("returned", module, (args, kwargs), result)
        if not self.run.running and backwards == self.run.backwards:  # else the call is a whole step
            self._hook(self._keep_call)(module, args, kwargs)
        return result

    def _before_call(self, module: nn.Module) -> None:
        run = self.run
        if not run.running and id(module) not in run.called and next(module.parameters(), None) is not None:
            run.called[id(module)] = module
            adopt_module(run.training, module, sys._getframe())
        run.owners |= {id(p): (module, name) for name, p in _torch.members(module)[1].items() if p is not None}

    def _keep_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run = self.run
        is_training = torch.is_grad_enabled() and _torch.running_node() is None
        is_wanted = run.updates < 2 if id(module) in run.probes else len(run.probes) < _PROBES
        if is_training and is_wanted and any(parameter.requires_grad for parameter in module.parameters()):
            with contextlib.suppress(Exception):  # arguments that cannot be copied cost this model's probe, and no more
                run.probes[id(module)] = Probe(module, args, kwargs, stack.here())

    def _new_parameter(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._hook(self._tell)("created", parameter := original(*args, **kwargs))
        return parameter

    def _zero_grad(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._hook(lambda: self._tell("cleared", stack.here()))()

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        losses = list(tensors_in(roots))
        nodes = self._hook(_graph)(losses) or []
        _torch.hide_products(nodes)
        if not kwargs.get("accumulate_grad"):  # `autograd.grad`, which is no part of an update
            return original(roots, *args, **kwargs)
        backward = self._hook(self._before_backward)(losses, nodes, args[3])
        result = original(roots, *args, **kwargs)
        if backward is not None:
            self._hook(self._after_backward)(backward)
        return result

    def _before_backward(self, losses: list[Tensor], nodes: list[Node], only: Any) -> Backward:
        if _torch.running_node() is None:  # else it is a reentrant checkpoint's pass, inside another
            self._find_update_by_hand()
            self._stop_if_enough()
            self.run.backwards += 1
            self._updated.clear()
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        if chosen := set(map(id, tensors_in(only))):
            leaves = [leaf for leaf in leaves if id(leaf) in chosen]
        self._tell("before_backward", backward := Backward(losses, nodes, leaves, stack.here()))
        return backward

    def _after_backward(self, backward: Backward) -> None:
        self._tell("after_backward", backward)
        if not self.run.optimized:
            self._by_hand = [(leaf, _state(leaf)) for leaf in backward.leaves if leaf.grad is not None]
            self._backward_place = backward.place

    def _find_update_by_hand(self) -> None:
        """In a loop with no optimizer, weights that have changed since their gradients were made were updated."""
        changed = [weight for weight, was in self._by_hand if _state(weight) != was]
        self._by_hand = []
        if changed:
            self._update(Update(None, self.run.in_order(changed), self._backward_place))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._step not in set(stack.frames()):  # else it is a wrapper's inner optimizer, or a base class's step
            self._step = _step_frame()
            self.run.stepping = optimizer
            self._by_hand = []
            if closure_in(args, kwargs) is None:
                self._update(_update_of(optimizer))

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._step is _step_frame():
            self._step = self.run.stepping = None
            self._by_hand = []
            if closure_in(args, kwargs) is not None:  # which made the gradients
                self._update(_update_of(optimizer))
            self._stop_if_enough()

    def _update(self, update: Update) -> None:
        if not self._updated or update.optimizer in self._updated:  # several optimizers of one loss make one update
            self.run.updates += 1
            self._updated.clear()
        self._updated.add(update.optimizer)
        self._updated_at = self.run.backwards
        if update.optimizer is not None:
            self.run.optimized |= {id(parameter): parameter for parameter in update.parameters}
        self._tell("update", update)

    def _stop_if_enough(self) -> None:
        idle = self.run.backwards - self._updated_at
        if self._steps is not None and (self.run.updates >= self._steps or idle >= _PASSES_IN_AN_UPDATE):
            raise Enough


def _state(weight: Tensor) -> tuple[int, int]:
    """An update may round away, and one through `.data` leaves the version as it is."""
    return _torch.version(weight), checksum(weight)


def _step_frame() -> FrameType:
    return next(frame for frame in stack.frames() if frame_kind(frame.f_code) is FrameKind.STEP)


def _update_of(optimizer: Optimizer) -> Update:
    return Update(optimizer, list(parameters_of(optimizer)), stack.here())


def _graph(losses: list[Tensor]) -> list[Node]:
    nodes = dict.fromkeys(loss.grad_fn for loss in losses if loss.grad_fn is not None)
    pending = list(nodes)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                pending.append(node)
    return list(nodes)
