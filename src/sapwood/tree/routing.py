"""Routing a batch to the arguments of a call, from a spec that fits in a config file."""

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path, get, kind, quoted

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Route(enum.Enum):
    """The specs that name no path."""

    NO_ARGS = "pass nothing"
    AS_KWARGS = "pass each entry of the batch by name"


NO_ARGS = Route.NO_ARGS
AS_KWARGS = Route.AS_KWARGS


def extractor(spec: Any) -> Callable[[Any], Arguments]:
    """A function from a batch to `(args, kwargs)`. It pickles.

    A path is a key, a sequence of keys, or None for the whole batch. `spec` is None, one key, a list of paths
    (positional), a dict of paths (keyword), a pair of such a list and dict, NO_ARGS or AS_KWARGS.

    >>> batch = {"image": "I", "target": {"boxes": "B"}}
    >>> extractor("image")(batch)
    (('I',), {})
    >>> extractor([["image"], {"boxes": ["target", "boxes"]}])(batch)
    (('I',), {'boxes': 'B'})
    """
    if spec is AS_KWARGS:
        return _as_kwargs
    positional, keyword = _split(spec)
    for name in keyword:
        if not isinstance(name, str):
            raise TypeError(f"expected strings as the argument names in a spec, found {quoted([name])}")
    return _Extractor(
        tuple(_path(path, f"argument {index}") for index, path in enumerate(positional)),
        tuple((name, _path(path, f"argument {name!r}")) for name, path in keyword.items()),
    )


@dataclass(frozen=True)
class _Extractor:
    args: tuple[Path, ...]
    kwargs: tuple[tuple[str, Path], ...]

    def __call__(self, batch: Any) -> Arguments:
        return tuple(get(batch, *path) for path in self.args), {name: get(batch, *path) for name, path in self.kwargs}


def _as_kwargs(batch: Any) -> Arguments:
    node = None if batch is None else open_node(batch)
    if node is None or isinstance(node.keys, range):
        raise TypeError(f"AS_KWARGS expected a batch with named entries, such as a dict, found {kind(type(batch))}")
    if unnamed := [key for key in node.keys if not isinstance(key, str)]:
        raise TypeError(f"AS_KWARGS expected strings as the keys of the batch, found {quoted(unnamed)}")
    return (), dict(zip(node.keys, node.children, strict=True))


def _is_sequence(spec: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(spec, Sequence) and not isinstance(spec, str | bytes)


def _split(spec: Any) -> tuple[Sequence[Any], Mapping[Any, Any]]:
    if spec is NO_ARGS:
        return (), {}
    if isinstance(spec, Mapping):
        return (), spec
    if not _is_sequence(spec):
        return (spec,), {}
    if len(spec) == 2 and _is_sequence(spec[0]) and isinstance(spec[1], Mapping):
        return spec[0], spec[1]
    return spec, {}


def _path(path: Any, argument: str) -> Path:
    keys = () if path is None else tuple(path) if _is_sequence(path) else (path,)
    if any(not isinstance(key, Hashable) or isinstance(key, Mapping | Route) for key in keys):
        raise TypeError(f"expected a key, a sequence of keys or None as the path of {argument}, found {quoted([path])}")
    return keys
