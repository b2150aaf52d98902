"""Turns a running loop into the events that checks are told of: operators, backward passes and updates."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from sapwood import _torch
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.mode import Watcher
from sapwood._observe.sites import FrameKind, frame_kind
from sapwood.checks import stack
from sapwood.checks.marks import checksum
from sapwood.checks.probe import Probe
from sapwood.checks.run import ENOUGH, Backward, Check, Run, Update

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
        self._thread = _thread()
        self._entered_at = 0  # the count of backward passes when the outermost module was called
        self._updated_at = 0
        self._updated: set[object] = set()  # the optimizers that have stepped since the last backward pass
        self._step: FrameType | None = None
        self._by_hand: list[tuple[Tensor, int]] = []
        self._backward_place = stack.Place()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for handle in (
                register_module_forward_pre_hook(self._hook(self._enter_module)),
                register_module_forward_hook(self._hook(self._leave_module), with_kwargs=True, always_call=True),
                register_optimizer_step_pre_hook(self._hook(self._before_step)),
                register_optimizer_step_post_hook(self._hook(self._after_step)),
            ):
                undo.callback(_torch.remove_hook, handle)
            undo.enter_context(_wrapped(torch.autograd, "backward", self._backward))
            undo.enter_context(_wrapped(Optimizer, "zero_grad", self._zero_grad))
            undo.enter_context(_wrapped(nn.Module, "zero_grad", self._zero_grad))
            with Watcher([self]):
                warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
                undo.callback(_forget_filter, warnings.filters[0])
                yield
            self._hook(self._find_update_by_hand)()

    def before(self, call: Call) -> None:
        self._tell("before", call)

    def after(self, call: Call, result: Any) -> None:
        self._tell("after", call, result)

    def _tell(self, event: str, *what: Any) -> None:
        for check in self.checks if _thread() == self._thread else ():  # a forked worker inherits the mode
            try:
                getattr(check, event)(*what)
            except Exception as error:
                self._fail([check], error)

    def _fail(self, checks: list[Check], error: Exception) -> None:
        self.failed |= {check.kind: describe(error) for check in checks}
        self.checks = [check for check in self.checks if check not in checks]

    def _hook(self, function: Callable[..., None]) -> Callable[..., None]:
        """`function`, unseen by the checks. If it raises they have missed something, and none can be trusted."""

        def hook(*args: Any) -> None:
            if _thread() == self._thread and not torch.compiler.is_compiling() and not torch.jit.is_tracing():
                try:
                    with _torch.unwatched():
                        function(*args)
                except Exception as error:
                    self._fail(self.checks, error)

        return hook

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        run = self.run
        if not run.running:
            self._entered_at = run.backwards
            if id(module) not in run.roots and next(module.parameters(), None) is not None:
                run.roots[id(module)] = _holder(module)
        run.running.append(module)
        if run.updates <= ENOUGH:
            run.owners |= {id(p): (module, name) for name, p in _torch.members(module)[1].items() if p is not None}

    def _leave_module(self, module: nn.Module, args: Any, *kwargs_and_result: Any) -> None:
        run = self.run
        if not run.running or run.running[-1] is not module:
            return
        run.running.pop()
        raised = len(kwargs_and_result) < 2
        training = torch.is_grad_enabled() and _torch.running_node() is None and self._entered_at == run.backwards
        wanted = run.updates < 2 if id(module) in run.probes else len(run.probes) < _PROBES
        if training and wanted and not raised and not run.running and any(p.requires_grad for p in module.parameters()):
            with contextlib.suppress(Exception):  # arguments that cannot be copied cost this model's probe, and no more
                run.probes[id(module)] = Probe(module, args, kwargs_and_result[0], stack.here())

    def _zero_grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._hook(lambda: self._tell("cleared", stack.here()))()

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> None:
        passes: list[Backward] = []  # a reentrant checkpoint makes a pass of its own, inside this one
        self._hook(self._before_backward)(list(tensors_in(tensors)), kwargs.get("inputs"), passes)
        original(tensors, *args, **kwargs)
        for backward in passes:
            self._hook(self._after_backward)(backward)

    def _before_backward(self, losses: list[Tensor], only: Any, passes: list[Backward]) -> None:
        if _torch.running_node() is None:
            self._find_update_by_hand()
            self._stop_if_enough()
            self.run.backwards += 1
            self._updated.clear()
        nodes = _graph(losses)
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        if chosen := set(map(id, tensors_in(only))):
            leaves = [leaf for leaf in leaves if id(leaf) in chosen]
        passes.append(Backward(losses, nodes, leaves, stack.here()))
        self._tell("before_backward", passes[0])

    def _after_backward(self, backward: Backward) -> None:
        self._tell("after_backward", backward)
        if not self.run.optimized:
            self._by_hand = [(leaf, checksum(leaf)) for leaf in backward.leaves if leaf.grad is not None]
            self._backward_place = backward.place

    def _find_update_by_hand(self) -> None:
        """In a loop with no optimizer, weights that have changed since their gradients were made were updated."""
        changed = [weight for weight, was in self._by_hand if checksum(weight) != was]
        self._by_hand = []
        if changed:
            self._update(Update(None, self.run.in_order(changed), self._backward_place))

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._step not in set(stack.frames()):  # else it is a wrapper's inner optimizer, or a base class's step
            self._step = _step_frame()
            self.run.stepping = True
            self._by_hand = []
            if not _has_closure(args, kwargs):
                self._update(_update_of(optimizer))

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._step is _step_frame():
            self._step = None
            self.run.stepping = False
            self._by_hand = []
            if _has_closure(args, kwargs):  # which made the gradients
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


def _thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _step_frame() -> FrameType:
    return next(frame for frame in stack.frames() if frame_kind(frame.f_code) is FrameKind.STEP)


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(callable, (*args[1:], *kwargs.values())))


def _update_of(optimizer: Optimizer) -> Update:
    return Update(optimizer, [p for group in optimizer.param_groups for p in group["params"]], stack.here())


def _holder(module: nn.Module) -> nn.Module:
    """The model whose method, such as `training_step`, is calling `module`; else `module` itself."""
    for frame in stack.user_frames():
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, nn.Module) and any(member is module for member in owner.modules()):
            module = owner
    return module


def _graph(losses: list[Tensor]) -> list[Node]:
    nodes = dict.fromkeys(loss.grad_fn for loss in losses if loss.grad_fn is not None)
    pending = list(nodes)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                pending.append(node)
    return list(nodes)


def _forget_filter(entry: Any) -> None:
    with contextlib.suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of `owner.name` to `wrapper`, after the original. A reference that outlives the block is plain."""
    original = getattr(owner, name)
    targets = [original, functools.partial(wrapper, original)]
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: targets[-1](*args, **kwargs)))
    try:
        yield
    finally:
        targets.pop()
        setattr(owner, name, original)
