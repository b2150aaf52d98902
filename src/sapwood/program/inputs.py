"""The names of a step's inputs, in a finding and in a program."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from sapwood import tree
from sapwood.tree.paths import Path, dotted

Arguments = tuple[Sequence[Any], Mapping[str, Any]]


class Input(NamedTuple):
    name: str
    leaf: Any
    in_list: bool


def leaf_name(path: Path, arguments: Arguments, parameters: Sequence[str] | None = None) -> str:
    """The dotted name of the leaf at `path` in `(args, kwargs)`. Within a lone argument it starts from that argument.

    A finding numbers the positional arguments. A program calls them by the step's `parameters`, and leaves the name
    out only for a lone positional argument with named parts.

    >>> pair = ([1, 2], 3), {}
    >>> leaf_name((0, 0, 1), pair), leaf_name((0, 0, 1), pair, ["batch"]), leaf_name((0, 1), pair, ["batch"])
    ('0.1', 'batch.1', 'args.1')
    """
    (args, kwargs), (by_keyword, key, *inside) = arguments, path
    lone = len(args) + len(kwargs) == 1
    if parameters is not None and not by_keyword:
        key = parameters[key] if key < len(parameters) else "input" if lone else f"args.{key}"
    if by_keyword and len(inside) == 1 and isinstance(inside[0], int):  # a bare number would pass for an argument
        lone = False
    if lone and inside and (parameters is None or (not by_keyword and isinstance(inside[0], str))):
        return dotted(tuple(inside))
    return dotted((key, *inside))


def named_inputs(arguments: Arguments, parameters: Sequence[str] | None = None) -> list[Input]:
    """Each leaf with its name, in the order of the call, which is also the order of a program's inputs."""
    args, kwargs = arguments
    starts: dict[Path, Any] = {(0, index): value for index, value in enumerate(args)}
    starts |= {(1, name): value for name, value in kwargs.items()}
    return [
        Input(leaf_name((*start, *path), arguments, parameters), leaf, bool(path) and not isinstance(path[-1], str))
        for start, value in starts.items()
        for path, leaf in tree.items(value)
    ]


def parameter_names(function: Any) -> tuple[str, ...]:
    """The names of a function's or a module's positional parameters."""
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):  # a built-in, or no function at all
        return ()
    return tuple(
        p.name for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    )
