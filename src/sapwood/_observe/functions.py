"""Shows where the forward and the backward of each custom autograd Function begin and end.

A Triton or C++ kernel writes through pointers, so no dispatch mode sees it. Nearly all of them are launched by a custom
Function, whose arguments and results then tell what went in and what came out. While a block is `intercepted`, each
Function that is applied has its methods wrapped, and the last such block to end puts them back.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sapwood import _torch

Runner = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs a Function's method. It is given the Function's name, its `ctx`, the method and the method's arguments."""

CHECKPOINT = "CheckpointFunction"
"""The name, in torch and in DeepSpeed, of the Function that only passes on what the user's code computes."""

_METHODS = ("forward", "backward", "vjp")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self.ctx: Any = None
        """That of the Function whose `forward` is about to run. Beside a `setup_context`, it is no argument."""


class _Interception:
    """The wrappers, which all threads share. They do nothing in a thread that has no runner."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._undoing = contextlib.ExitStack()
        self._wrapped: set[type] = set()
        self._originals: dict[Any, Any] = {}
        self._thread = _Thread()

    @contextlib.contextmanager
    def block(self, runner: Runner) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undoing.enter_context(_torch.announcing_functions(self._announce))
            self._users += 1
        runners = self._thread.runners
        runners.append(runner)
        try:
            yield
        finally:
            runners.remove(runner)
            self._thread.ctx = None
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undoing.close()
                    self._wrapped.clear()
                    self._originals.clear()

    def _announce(self, function: type, ctx: Any) -> None:
        is_torchs = function.__module__.startswith("torch.")  # those run operators, which are seen
        if not self._thread.runners or is_torchs or function.__name__ == CHECKPOINT:
            return
        self._thread.ctx = ctx
        with self._lock:
            if function not in self._wrapped:
                self._wrapped.add(function)
                for name in _METHODS:
                    self._wrap(function, name)

    def _wrap(self, function: type, name: str) -> None:
        if getattr(function, name) is getattr(torch.autograd.Function, name):  # torch tests for this identity
            return
        declared = inspect.getattr_static(function, name)
        if name in vars(function):
            self._undoing.callback(setattr, function, name, declared)
        else:
            self._undoing.callback(delattr, function, name)
        declared = self._originals.get(declared, declared)  # it may be inherited from a class that is wrapped

        replacement: Any
        if isinstance(declared, classmethod):
            replacement = classmethod(self._wrapper(function, name, declared.__func__, ctx_position=1))
        else:
            method = declared.__get__(None, function)
            replacement = staticmethod(self._wrapper(function, name, method, ctx_position=0))
        self._originals[replacement] = declared
        setattr(function, name, replacement)

    def _wrapper(self, function: type, name: str, method: Callable[..., Any], ctx_position: int) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            ctx = None
            if name == "forward":
                ctx, self._thread.ctx = self._thread.ctx, None
            elif len(args) > ctx_position:
                ctx = args[ctx_position]
            is_applied = isinstance(ctx, torch.autograd.function.BackwardCFunction)  # not called as a plain function
            if not (is_applied and self._thread.runners):
                return method(*args, **kwargs)
            return self._thread.runners[-1](function.__name__.lower(), ctx, method, args, kwargs)

        return wrapper


intercepted = _Interception().block
"""A block in which a runner runs the `forward` and the `backward` of this thread's custom Functions."""
