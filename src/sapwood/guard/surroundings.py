"""What a step refers to besides its arguments: its closure, its globals, and the object that it is a method of."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_PLAIN = (int, float, bool)
_MOST_ENTRIES = 1000
"""How far into a list or a dict names are looked for."""


def surroundings(step: Callable[..., Any]) -> dict[str, Any]:
    """Each of them by the name that the step knows it by."""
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
    """The attributes of an instance."""
    return {} if inspect.ismodule(value) or inspect.isclass(value) else getattr(value, "__dict__", {})


def tensors_near(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """`value` if it is a tensor, or else the tensors that it holds directly, with their names."""
    entries: Any = attributes(value).items()
    if isinstance(value, Tensor):
        yield name, value
        return
    if isinstance(value, nn.Module):
        entries = itertools.chain(value.named_parameters(), value.named_buffers(), entries)
    elif isinstance(value, dict | list | tuple):
        entries = itertools.islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_ENTRIES)
    yield from ((f"{name}.{key}", entry) for key, entry in entries if isinstance(entry, Tensor))


@contextlib.contextmanager
def keeping_tallies(step: Callable[..., Any]) -> Iterator[None]:
    """Take back what the block does to the step's counters, and what it appends to the step's lists."""
    step, near = _function(step), surroundings(step)
    cells = [cell for cell in getattr(step, "__closure__", None) or () if cell != type(cell)()]
    numbers = [(cell, cell.cell_contents) for cell in cells if type(cell.cell_contents) in _PLAIN]
    owners = [*near.values(), getattr(step, "__self__", None)]
    tables: list[Any] = [value if isinstance(value, dict) else attributes(value) for value in owners]
    entries = [(table, key, table[key]) for table in tables for key in table]
    entries += [
        (step.__globals__, name, near[name])
        for name in near
        if name in getattr(step, "__globals__", ()) and step.__globals__[name] is near[name]
    ]
    lists = [(value, value[:]) for value in (*owners, *(entry[2] for entry in entries)) if type(value) is list]
    try:
        yield
    finally:
        for cell, number in numbers:
            cell.cell_contents = number
        for table, key, value in entries:
            if type(value) in _PLAIN and table.get(key) is not value:
                table[key] = value
        for live, saved in lists:
            live[:] = saved


def _function(step: Callable[..., Any]) -> Callable[..., Any]:
    step = step.func if isinstance(step, functools.partial) else step
    return step if inspect.ismethod(step) else inspect.unwrap(step)
