"""One call of an operator or of a custom Function, and the interface of what observes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._observe.sites import Site
from sapwood._tensors import dense_values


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

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in((self.args, tuple(self.kwargs.values())))

    def with_tensors(self, replace: Callable[[Tensor], Tensor]) -> "Call":
        """The same call on other tensors. One that it takes twice is replaced once."""
        distinct = {id(tensor): tensor for tensor in self.tensors()}
        others = {key: replace(tensor) for key, tensor in distinct.items()}
        args, kwargs = substituted((self.args, self.kwargs), lambda tensor: others[id(tensor)])
        return Call(
            index=self.index, operator=self.operator, schema=self.schema, args=args, kwargs=kwargs, site=self.site
        )

    def seeds_backward(self) -> bool:
        """Whether this call begins a backward pass. Its argument is then the loss."""
        return self.schema.name == "ones_like" and self.site.phase == "backward" and _torch.running_node() is None

    def written(self) -> list[Tensor]:
        """The tensors that the call writes in place, whether it says so or not."""
        if not self.schema.written:
            return []
        named = self.named()
        if "running_mean" in named and named.get("training") is False:  # BatchNorm in eval mode only reads them
            return []
        return list(tensors_in([named.get(name) for name in self.schema.written]))

    def gives_new_values(self, result: Any) -> bool:
        """Whether the call has computed or copied its `result`, or brought it in from Python. A view has not.

        `to`, `reshape` and `contiguous` are declared as views, and may copy. They arrive under those names in inference
        mode, and from the dispatch of a wrapper such as torchao's float8 tensor.
        """
        if not self.schema.is_view or self.schema.name == "lift_fresh":
            return True
        if self.schema.written or not isinstance(result, Tensor) or not self.args:
            return False
        if result.layout is not torch.strided or self.args[0].layout is not torch.strided:
            return False
        source, values = dense_values(self.args[0]), dense_values(result)
        if source is None or values is None:
            return False
        return values.untyped_storage() is not source.untyped_storage()


@dataclass(slots=True)
class FunctionCall:
    """The forward or the backward of a custom autograd Function. `next_index` is that of the run's next operator."""

    next_index: int
    ctx: Any
    arguments: tuple[Any, ...]
    site: Site

    @property
    def is_backward(self) -> bool:
        return _torch.running_node() is self.ctx

    def inputs(self) -> list[Tensor]:
        return list(_tensors_held(self.arguments))

    def outputs(self, result: Any) -> list[Tensor]:
        """The tensors that it has returned, and those that a forward keeps for its backward."""
        if self.is_backward:
            return list(_tensors_held(result))
        return list(_tensors_held([result, _torch.kept_by(self.ctx)]))


class Observer:
    """Sees each call before it runs, and after it has run or raised. Operators that it runs itself are not seen."""

    def before(self, call: Call) -> None:
        pass

    def after(self, call: Call, result: Any) -> None:
        pass

    def raised(self, call: Call, error: Exception) -> None:
        pass


class FunctionObserver(Observer):
    """Also sees each custom Function begin and end, around the operators that it runs."""

    def entered(self, call: FunctionCall) -> None:
        pass

    def left(self, call: FunctionCall, result: Any) -> None:
        """`result` is None if the Function has raised."""


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors of an operator's arguments or results, which nest in lists and tuples only."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _tensors_held(value: Any) -> Iterator[Tensor]:
    """The tensors of a Function's arguments or results, which may also lie in dicts and in wrapper tensors."""
    if isinstance(value, dict):
        yield from _tensors_held(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_held(item)
    elif isinstance(value, Tensor) and _torch.is_wrapper(value):
        yield from _tensors_held(_torch.inner_tensors(value))
    elif isinstance(value, Tensor):
        yield value


def substituted(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """An operator's argument, with each tensor in it replaced."""
    if type(value) in (list, tuple):
        return type(value)(substituted(item, replace) for item in value)
    if isinstance(value, dict):
        return {key: substituted(item, replace) for key, item in value.items()}
    return replace(value) if isinstance(value, Tensor) else value
