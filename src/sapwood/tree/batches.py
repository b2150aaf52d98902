"""From many like trees to one tree, and back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from sapwood.tree.containers import OpenContainer
from sapwood.tree.maps import call_each
from sapwood.tree.nodes import open_node
from sapwood.tree.paths import Path, kind, quoted, where
from sapwood.tree.tensordicts import batch_dims
from sapwood.tree.walk import IsLeaf, Spec, flatten, mismatch


def transpose(trees: Any, fn: Callable[[Any], Any] | None = None, *, is_leaf: IsLeaf | None = None) -> Any:
    """Turn a list, tuple or dict of like trees into one tree of such containers, and apply `fn` to each.

    None may stand in one tree where another has a leaf. Where all have None, the result has None.

    >>> transpose([{"a": 1, "b": 2}, {"b": 4, "a": 3}])
    {'a': [1, 3], 'b': [2, 4]}
    >>> transpose({"train": (1, 2), "test": (3, 4)}, lambda split: split["test"] - split["train"])
    (2, 2)
    """
    outer = _open_outer(trees)
    spec, columns = _columns(outer, lambda part: part is None or bool(is_leaf and is_leaf(part)))

    def gather(column: tuple[Any, ...]) -> Any:
        if all(leaf is None for leaf in column) and not (is_leaf and is_leaf(None)):
            return None
        built = outer.build(outer.keys, column)
        return built if fn is None else fn(built)

    return spec.unflatten(call_each(gather, spec, columns))


def stack(trees: Any, dim: int = 0) -> Any:
    """One tree from a list of like trees: tensors are stacked along `dim`, and other leaves are put in lists.

    >>> stack([{"x": torch.tensor(1), "id": "a"}, {"x": torch.tensor(2), "id": "b"}])
    {'x': tensor([1, 2]), 'id': ['a', 'b']}
    """

    def stacks_itself(part: Any) -> bool:
        return (dims := batch_dims(part)) is not None and 0 <= dim <= dims

    outer = _open_outer(trees)
    spec, columns = _columns(outer, lambda part: part is None or stacks_itself(part))
    stacked: list[Any] = []
    for path, column in zip(spec.paths(), columns, strict=True):
        if any(isinstance(leaf, torch.Tensor) or stacks_itself(leaf) for leaf in column):
            stacked.append(_stack_tensors(column, dim, path, outer.keys))
        else:
            stacked.append(None if all(leaf is None for leaf in column) else list(column))
    return spec.unflatten(stacked)


def unstack(tree: Any, dim: int = 0) -> list[Any]:
    """The inverse of `stack`: tensors and arrays are split along `dim`, and lists of other leaves item by item.

    A leaf that is in no such list is repeated in every tree.

    >>> unstack({"x": torch.tensor([1, 2]), "id": ["a", "b"]})
    [{'x': tensor(1), 'id': 'a'}, {'x': tensor(2), 'id': 'b'}]
    """

    def splits_itself(part: Any) -> bool:
        return (dims := batch_dims(part)) is not None and 0 <= dim < dims

    leaves, spec = flatten(tree, is_leaf=lambda part: _is_column(part) or splits_itself(part))
    paths = spec.paths()
    columns: dict[int, Sequence[Any]] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor | np.ndarray) or splits_itself(leaf):
            columns[index] = _split(leaf, dim, paths[index])
        elif _is_column(leaf):
            columns[index] = leaf
    if not columns:
        raise ValueError("expected a tensor or a list of leaves to unstack, found none in the tree")
    first = min(columns)
    for index, column in columns.items():
        if len(column) != len(columns[first]):
            raise ValueError(
                f"expected one size along dimension {dim}, but {where(paths[first])} has {len(columns[first])} "
                f"and {where(paths[index])} has {len(column)}"
            )
    filled = [columns.get(index, [leaf] * len(columns[first])) for index, leaf in enumerate(leaves)]
    return [spec.unflatten(row) for row in zip(*filled, strict=True)]


def _open_outer(trees: Any) -> OpenContainer:
    outer = open_node(trees)
    if outer is None or trees is None:
        raise TypeError(f"expected a list, tuple or dict of trees, found {kind(type(trees))}")
    if not outer.keys:
        raise ValueError(f"expected at least one tree, found an empty {type(trees).__name__}")
    return outer


def _columns(outer: OpenContainer, is_leaf: IsLeaf) -> tuple[Spec, list[tuple[Any, ...]]]:
    """The structure that the trees in `outer` share, and what they hold at each of its leaves."""
    first, spec = flatten(outer.children[0], is_leaf=is_leaf)
    rows, first_name = [first], _name(outer.keys[0])
    for key, tree in zip(outer.keys[1:], outer.children[1:], strict=True):
        names = first_name, _name(key)
        rows.append(spec.align(tree, names))
        for index, part in enumerate(rows[-1]):
            if open_node(part) is not None and not is_leaf(part):
                raise mismatch(spec.paths()[index], names, (kind(type(first[index])), kind(type(part))))
    return spec, list(zip(*rows, strict=True))


def _name(key: Any) -> str:
    return f"tree {quoted([key])}"


def _stack_tensors(column: tuple[Any, ...], dim: int, path: Path, keys: Sequence[Any]) -> Any:
    def form(leaf: Any) -> str:
        shaped = isinstance(leaf, torch.Tensor) or batch_dims(leaf) is not None
        return f"shape {tuple(leaf.shape)}" if shaped else kind(type(leaf))

    try:
        return torch.stack(column, dim)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        odd = next((index for index, leaf in enumerate(column) if form(leaf) != form(column[0])), None)
        reason = str(error)
        if odd is not None:
            reason = " and ".join(f"{_name(keys[index])} has {form(column[index])}" for index in (0, odd))
        raise ValueError(f"cannot stack the leaves at {where(path)}: {reason}") from None


def _is_column(part: Any) -> bool:
    """Whether `part` is what `stack` makes of leaves that are no tensors, or what a DataLoader makes of strings."""
    if type(part) is tuple:
        return bool(part) and all(isinstance(item, str | bytes) for item in part)
    if type(part) is not list:
        return False
    filled = [item for item in part if item is not None]
    return bool(filled) and not any(isinstance(item, torch.Tensor) or open_node(item) for item in filled)


def _split(leaf: Any, dim: int, path: Path) -> Sequence[Any]:
    if not -leaf.ndim <= dim < leaf.ndim:
        raise ValueError(f"cannot unstack the leaf at {where(path)}: shape {tuple(leaf.shape)} has no dimension {dim}")
    return list(np.moveaxis(leaf, dim, 0) if isinstance(leaf, np.ndarray) else leaf.unbind(dim))
