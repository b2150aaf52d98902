"""What a step refers to besides its arguments: its closure and its globals. It only reads."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_MOST_ENTRIES = 1000
"""How far into a list or a dict names are looked for."""


def surroundings(step: Callable[..., Any]) -> dict[str, Any]:
    """Give each of them by the name that the step knows it by."""
    found: dict[str, Any] = {}
    if isinstance(step, functools.partial):
        found |= {f"args.{index}": value for index, value in enumerate(step.args)} | step.keywords
    step = _function(step)
    found |= {f"self.{name}": value for name, value in attributes(getattr(step, "__self__", step)).items()}
    with contextlib.suppress(TypeError, ValueError):  # not a function, or one whose closure is not filled yet
        variables = inspect.getclosurevars(step)
        found |= {**variables.globals, **variables.nonlocals}
    return found


def attributes(value: Any) -> Mapping[str, Any]:
    """Give the attributes of an instance."""
    return {} if inspect.ismodule(value) or inspect.isclass(value) else getattr(value, "__dict__", {})


def tensors_near(name: str, value: Any, depth: int = 2) -> Iterator[tuple[str, Tensor]]:
    """Give `value` if it is a tensor, or else the tensors that it holds directly, with their names.

    An object with a `__getattr__`, as a batch of graphs is, has its attributes in private ones, up to `depth` deep.
    """
    entries: Any = attributes(value).items()
    if isinstance(value, Tensor):
        yield name, value
        return
    if isinstance(value, nn.Module):
        entries = itertools.chain(value.named_parameters(), value.named_buffers(), entries)
    elif isinstance(value, dict | list | tuple):
        entries = itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_ENTRIES)
    elif depth and hasattr(type(value), "__getattr__"):
        for key, store in entries:
            if key.startswith("_") and not isinstance(store, Tensor | nn.Module):
                yield from tensors_near(name, store, depth - 1)
    yield from ((f"{name}.{key}", entry) for key, entry in entries if isinstance(entry, Tensor))


def scaler_among(near: Iterable[Any]) -> torch.amp.GradScaler | None:
    """Find the one scaler that is among `near` or their attributes."""
    things = [thing for value in near for thing in (value, *attributes(value).values())]
    scalers = {thing for thing in things if isinstance(thing, torch.amp.GradScaler) and thing.is_enabled()}
    return scalers.pop() if len(scalers) == 1 else None


def _function(step: Callable[..., Any]) -> Callable[..., Any]:
    step = step.func if isinstance(step, functools.partial) else step
    return step if inspect.ismethod(step) else inspect.unwrap(step)
