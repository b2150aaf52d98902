"""The one dispatch mode. It shows each operator of a run, with its site, to any number of observers."""

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Self

import torch
from torch import nn

from sapwood import _torch
from sapwood._observe import functions
from sapwood._observe.calls import Call, FunctionCall, FunctionObserver, Observer, tensors_in
from sapwood._observe.sites import Locator, Models


class _Eager:
    """Keeps compiled code eager while any thread is watched. A function that met the mode would stay eager for good."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._stance = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_EAGER = _Eager()


class OperatorMode(_torch.DispatchMode):
    """A context in which `observers` see every operator. Compiled code runs eagerly in it, and stays compiled.

    What the stack holds from `top` outwards, such as an optimizer whose hook is running, is no part of the run.
    """

    supports_higher_order_operators = True

    def __init__(self, observers: Sequence[Observer], model: Models = None, top: FrameType | None = None) -> None:
        super().__init__()
        self.observers = observers
        self.locator = Locator(model, top)
        self._calls = 0
        self._settings = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._settings.enter_context(_EAGER)
        # Nodes are numbered by thread, and an accelerator would run the backward pass on a thread of its own.
        self._settings.enter_context(torch.autograd.set_multithreading_enabled(False))
        if self._function_observers():
            self._settings.enter_context(functions.intercepted(self._run_function))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._settings:
            super().__exit__(*error)

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(_torch.is_wrapper, tensors_in((args, tuple(kwargs.values()))))):
            return NotImplemented  # a DTensor, say: it comes back as operators on the tensors that it holds
        if _computes_nothing(operator, args):
            return operator(*args, **kwargs)

        schema = _torch.schema(operator)
        site = self.locator.locate(sys._getframe(1), schema)
        call = Call(index=self._calls, operator=operator, schema=schema, args=args, kwargs=kwargs, site=site)
        self._calls += 1
        try:
            for observer in self.observers:  # one may refuse the call, as the operator would
                observer.before(call)
            result = operator(*args, **kwargs)
        except Exception as error:
            for observer in self.observers:
                observer.raised(call, error)
            raise
        for observer in self.observers:
            observer.after(call, result)
        return result

    def _function_observers(self) -> list[FunctionObserver]:
        return [observer for observer in self.observers if isinstance(observer, FunctionObserver)]

    def _run_function(
        self, name: str, ctx: Any, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run the forward or the backward of a custom Function, and show it to the observers that ask for that."""
        is_seen = self in _torch.dispatch_modes()  # it is not, inside an operator
        if not is_seen or _torch.is_faking() or _torch.is_in_transform():
            return method(*args, **kwargs)

        site = self.locator.locate(sys._getframe(), _torch.Schema("function", name))
        call = FunctionCall(next_index=self._calls, ctx=ctx, arguments=(*args, *kwargs.values()), site=site)
        with _torch.past_all_modes():
            for observer in self._function_observers():
                observer.entered(call)
        result = None
        try:
            result = method(*args, **kwargs)
        finally:
            call.next_index = self._calls
            with _torch.past_all_modes():
                for observer in self._function_observers():
                    observer.left(call, result)
        return result


def _computes_nothing(operator: Any, args: tuple[Any, ...]) -> bool:
    """Whether a call is no part of the computation: it marks a range, asks for a size, or has no real tensor."""
    if operator.namespace in ("profiler", "prim") or _torch.is_faking():
        return True
    return bool(args) and nn.parameter.is_lazy(args[0])
