"""The one dispatch mode. It shows each operator of a run, with its site, to any number of observers."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import nn

from sapwood import _torch
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.sites import Locator


class Watcher(_torch.DispatchMode):
    """A context in which `observers` see every operator. Compiled code runs eagerly in it, and stays compiled."""

    supports_higher_order_operators = True

    def __init__(self, observers: Sequence[Observer], model: nn.Module | Sequence[nn.Module] | None = None) -> None:
        super().__init__()
        self.observers = observers
        self.locator = Locator(model)
        self._calls = 0
        self._stance = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        with self._stance:
            super().__exit__(*error)

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types and any(map(_torch.is_wrapper, tensors_in((args, tuple(kwargs.values()))))):
            return NotImplemented  # a DTensor: it comes back as operators on its local tensors
        if operator.namespace in ("profiler", "prim") or _torch.is_faking() or any(map(nn.parameter.is_lazy, args[:1])):
            return operator(*args, **kwargs)  # no part of the computation
        schema = _torch.schema(operator)
        call = Call(self._calls, operator, schema, args, kwargs, self.locator.locate(sys._getframe(1), schema))
        self._calls += 1
        for observer in self.observers:
            observer.before(call)
        result = operator(*args, **kwargs)
        for observer in self.observers:
            observer.after(call, result)
        return result
