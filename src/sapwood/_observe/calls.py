"""One operator call, and the interface of what observes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._observe.sites import Site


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
        return Call(self.index, self.operator, self.schema, args, kwargs, self.site)

    def seeds_backward(self) -> bool:
        """Whether this call begins a backward pass. Its argument is then the loss."""
        return self.schema.name == "ones_like" and self.site.phase == "backward" and _torch.running_node() is None

    def written(self) -> list[Tensor]:
        """The tensors that the call writes in place, whether it says so or not."""
        if not self.schema.written:
            return []
        named = self.named()
        if "running_mean" in named and named.get("training") is False:
            return []
        return list(tensors_in([named.get(name) for name in self.schema.written]))


class Observer:
    """Sees each call before it runs, and after it has run or raised. Operators that it runs itself are not seen."""

    def before(self, call: Call) -> None:
        pass

    def after(self, call: Call, result: Any) -> None:
        pass

    def raised(self, call: Call, error: Exception) -> None:
        pass


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors of an operator's arguments or results, which nest in lists and tuples only."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def substituted(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """An operator's argument, with each tensor in it replaced."""
    if type(value) in (list, tuple):
        return type(value)(substituted(item, replace) for item in value)
    if isinstance(value, dict):
        return {key: substituted(item, replace) for key, item in value.items()}
    return replace(value) if isinstance(value, Tensor) else value
