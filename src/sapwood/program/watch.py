"""The one dispatch mode. It shows each operator of a run, with its site, to any number of observers."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from sapwood import _torch
from sapwood.program.sites import Locator, Site


@dataclass(slots=True)
class Call:
    """One operator call. `index` counts the calls of a run from 0. An observer must not keep it: it holds tensors."""

    index: int
    operator: Any
    schema: _torch.Schema
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site

    def named(self) -> dict[str, Any]:
        """The arguments by their names in the schema; by position where the operator has none."""
        names = self.schema.arguments or [f"arg{i}" for i in range(len(self.args))]
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def written(self) -> list[Tensor]:
        """The tensors that the call writes in place, whether it says so or not."""
        if not self.schema.written:
            return []
        named = self.named()
        if "running_mean" in named and named.get("training") is False:
            return []
        return list(tensors_in([named.get(name) for name in self.schema.written]))


class Observer(Protocol):
    """Sees each call before and after it runs. Operators that an observer runs itself are not seen."""

    def before(self, call: Call) -> None: ...

    def after(self, call: Call, result: Any) -> None: ...


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors of an operator's arguments or results, which nest in lists and tuples only."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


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
