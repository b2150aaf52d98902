"""Applying a function to the leaves of a tree."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from sapwood._text import printable
from sapwood.tree.containers import is_plain_namedtuple, open_tuple
from sapwood.tree.nodes import opener_of
from sapwood.tree.paths import Path, rebuild, where
from sapwood.tree.walk import MAX_DEPTH, IsLeaf, Spec, TooDeep, flatten, sorted_keys

T = TypeVar("T")


def leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`. A plain dict's come in sorted key order, and `None` is no leaf.

    >>> leaves({"b": 1, "a": [2, None]})
    [2, 1]
    """
    return flatten(tree)[0]


def items(tree: Any) -> list[tuple[Path, Any]]:
    """Each leaf with its path, in the order of `leaves`.

    >>> items({"b": 1, "a": [2, None]})
    [(('a', 0), 2), (('b',), 1)]
    """
    found, spec = flatten(tree)
    return list(zip(spec.paths(), found, strict=True))


def map(fn: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf | None = None) -> Any:
    """A tree like `tree` that holds `fn(leaf, *others)`, where `others` are what `rest` hold at the same path.

    >>> map(lambda a, b: a + b, {"x": 1, "y": [2]}, {"y": [20], "x": 10})
    {'x': 11, 'y': [22]}
    """
    if is_leaf is None and not rest:
        return map_once(fn, tree)
    found, spec = flatten(tree, is_leaf=is_leaf)
    others = [spec.align(other, ("tree 0", f"tree {number}")) for number, other in enumerate(rest, 1)]
    return spec.unflatten(call_each(fn, spec, found, *others))


def map_tensors(fn: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """As `map`, for the tensors of `tree` only. Its other leaves pass through.

    >>> map_tensors(torch.neg, {"x": torch.tensor(1), "id": "cat"})
    {'x': tensor(-1), 'id': 'cat'}
    """
    return map(lambda leaf, *others: fn(leaf, *others) if isinstance(leaf, torch.Tensor) else leaf, tree, *rest)


def unique(fn: Callable[[Any], T], tree: Any, *, is_leaf: IsLeaf | None = None, check: bool = True) -> T:
    """The one value that `fn` gives for every leaf. With `check=False`, only the first leaf is asked.

    >>> unique(len, {"x": torch.zeros(4, 3), "y": torch.zeros(4)})
    4
    """
    found, spec = flatten(tree, is_leaf=is_leaf)
    if not found:
        raise ValueError("expected a tree with at least one leaf, found none")
    values: list[T] = call_each(fn, spec, found if check else found[:1])
    for index, value in enumerate(values[1:], 1):
        if not _same(values[0], value):
            paths = spec.paths()
            first, other = (f"{where(paths[i])} gives {printable(repr(values[i]), 80)}" for i in (0, index))
            raise ValueError(f"expected one value from all leaves, but {first} and {other}")
    return values[0]


def _same(a: Any, b: Any) -> bool:
    """`a == b`, where arrays are compared whole and NaN is one value too."""
    if not (isinstance(a, torch.Tensor | np.ndarray) or isinstance(b, torch.Tensor | np.ndarray)):
        return a is b or bool(a == b or (a != a and b != b))
    if a is b or np.shape(a) != np.shape(b):
        return a is b
    return bool(((a == b) | ((a != a) & (b != b)) if type(a) is type(b) else a == b).all())


def call_each(fn: Callable[..., Any], spec: Spec, *columns: list[Any]) -> list[Any]:
    """`fn` on each row of `columns`, which hold a value for each leaf of `spec`. An error gets the leaf's path."""
    results = []
    try:
        for arguments in zip(*columns, strict=True):
            results.append(fn(*arguments))
    except Exception as error:
        _note(error, spec.paths()[len(results)])
        raise
    return results


def map_once(fn: Callable[[Any], Any], tree: Any, closed: type | tuple[type, ...] = (), *, sort: bool = True) -> Any:
    """`map` for one tree, in one pass and so twice as fast. Containers of the `closed` classes go to `fn` whole.

    Where the order of the calls does not matter, `sort=False` saves sorting the keys of each dict.
    """
    openers = _Openers(closed)
    if openers[type(tree)] is None:
        return call_each(fn, Spec(None, 1, ""), [tree])[0]
    try:
        return _map(fn, tree, (), openers, sort)
    except TooDeep as error:
        raise error.explain(tree) from None


class _Openers(dict[type, Any]):
    """`opener_of` each class that one walk has met."""

    def __init__(self, closed: type | tuple[type, ...]) -> None:
        self.closed = closed

    def __missing__(self, cls: type) -> Any:
        return self.setdefault(cls, None if issubclass(cls, self.closed) else opener_of(cls))


def _map(fn: Callable[[Any], Any], container: Any, path: Path, openers: _Openers, sort: bool) -> Any:
    """The commonest containers are copied and written over; any other is opened into a list, and rebuilt."""
    cls: Any = type(container)
    node = None
    places: Any
    names: Any = None  # the key at each place, where the two differ
    is_tuple = cls is tuple
    if cls is dict or cls is defaultdict:
        result, places = container.copy(), sorted_keys(container) if sort else container
    elif cls is list or is_tuple:
        result, places = list(container), range(len(container))
    elif cls is OrderedDict and not vars(container):
        result, places = container.copy(), container
    elif openers[cls] is open_tuple and is_plain_namedtuple(cls) and len(container) == len(cls._fields):
        result, places, names, is_tuple = list(container), range(len(container)), cls._fields, True
    else:
        node = openers[cls](container)
        result, places, names = list(node.children), range(len(node.children)), node.keys
    if len(path) >= MAX_DEPTH and places:
        raise TooDeep(path)
    for place in places:
        child = result[place]
        if openers[type(child)] is None:
            try:
                result[place] = fn(child)
            except Exception as error:
                _note(error, (*path, place if names is None else names[place]))
                raise
        elif child is not None:
            result[place] = _map(fn, child, (*path, place if names is None else names[place]), openers, sort)
    if node is not None:
        return rebuild(cls, path, node.build, node.keys, result)
    return tuple.__new__(cls, result) if is_tuple else result


def _note(error: Exception, path: Path) -> None:
    error.add_note(f"raised for the leaf at {where(path)}")
