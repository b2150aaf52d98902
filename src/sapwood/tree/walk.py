"""The walker: a tree's leaves, and the structure that holds them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sapwood._text import plural
from sapwood.tree.containers import Build, build_dict, build_list, build_tuple
from sapwood.tree.nodes import ATOMS, open_node
from sapwood.tree.paths import Path, kind, quoted, rebuild, where

MAX_DEPTH = 256
"""The most containers that may lie one inside another."""

IsLeaf = Callable[[Any], bool]


class TooDeep(Exception):
    """Carries the path at which a walk passed MAX_DEPTH up to where the root is known."""

    def explain(self, tree: Any, namespace: str = "") -> ValueError:
        path: Path = self.args[0]
        above = [tree]
        for depth, key in enumerate(path, 1):
            node = open_node(above[-1], namespace)
            if node is None or key not in node.keys:
                break
            child = node.children[node.keys.index(key)]
            for start, ancestor in enumerate(above):
                if child is ancestor:
                    return ValueError(
                        f"the tree has a cycle: {where(path[:depth])} is the {type(child).__name__} at "
                        f"{where(path[:start])} again; remove that reference"
                    )
            above.append(child)
        return ValueError(
            f"the tree is nested deeper than the limit of {MAX_DEPTH} levels, below {where(path[:8])}; make it flatter"
        )


@dataclass(slots=True)  # not frozen: that would triple the cost of making one
class Branch:
    """A container without its leaves. `keys` and `branches` are in the order of the walk; a leaf's branch is None."""

    path: Path
    cls: type
    keys: Sequence[Any]
    branches: "list[Branch | None]"
    build: Build
    own_keys: Sequence[Any] | None


class Spec(NamedTuple):
    """The structure of a tree at the time it was flattened. It keeps no leaf alive."""

    root: Branch | None
    size: int
    namespace: str

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """A tree of this structure that holds `leaves`."""
        leaves = leaves if isinstance(leaves, list) else list(leaves)
        if len(leaves) != self.size:
            raise ValueError(f"expected {self.size} leaves for this tree, found {len(leaves)}")
        return leaves[0] if self.root is None else _unflatten(self.root, iter(leaves))

    def paths(self) -> list[Path]:
        """The path of each leaf."""
        return [()] if self.root is None else _paths(self.root, [])

    def align(self, other: Any, names: tuple[str, str]) -> list[Any]:
        """What `other` holds at the path of each leaf. `names` are what an error calls this tree and the other."""
        return [other] if self.root is None else _align(self.root, other, self.namespace, names, [])


def flatten(
    tree: Any, *, is_leaf: IsLeaf | None = None, none_is_leaf: bool = False, namespace: str = "", sort: bool = True
) -> tuple[list[Any], Spec]:
    """The leaves of `tree`, and the spec that puts them back. With `sort=False`, dicts keep their own order.

    >>> leaves, spec = flatten({"b": 1, "a": (2, None)})
    >>> leaves, spec.paths()
    ([2, 1], [('a', 0), ('b',)])
    >>> spec.unflatten(["two", "one"])
    {'b': 'one', 'a': ('two', None)}
    """
    leaves: list[Any] = []
    try:
        root = _flatten(tree, (), leaves, is_leaf, none_is_leaf, namespace, sort)
    except TooDeep as error:
        raise error.explain(tree, namespace) from None
    return leaves, Spec(root, len(leaves), namespace)


def sorted_keys(keys: Iterable[Any]) -> list[Any]:
    """`keys` as optree orders them: sorted, or else grouped by type and sorted, or else as they come."""
    try:
        return sorted(keys)
    except TypeError:
        with contextlib.suppress(TypeError):
            return sorted(keys, key=lambda key: (f"{type(key).__module__}.{type(key).__qualname__}", key))
        return list(keys)


def _flatten(
    tree: Any, path: Path, leaves: list[Any], is_leaf: IsLeaf | None, none_is_leaf: bool, namespace: str, sort: bool
) -> Branch | None:
    cls = type(tree)
    keys: Any
    build: Build
    if (is_leaf is not None and is_leaf(tree)) or (none_is_leaf and tree is None):
        leaves.append(tree)
        return None
    if cls is tuple or cls is list:
        keys, children, build = range(len(tree)), tree, build_tuple if cls is tuple else build_list
    elif cls is dict:
        keys, children, build = tuple(tree), tree.values(), build_dict
    elif node := open_node(tree, namespace):
        keys, children, build = node
    else:
        leaves.append(tree)
        return None
    if len(path) >= MAX_DEPTH and keys:
        raise TooDeep(path)
    own_keys = None
    if sort and (cls is dict or cls is defaultdict) and len(keys) > 1:
        own_keys, keys = keys, sorted_keys(keys)
        children = map(tree.__getitem__, keys)
    branches: list[Branch | None] = []
    for child in children:
        if is_leaf is None and type(child) in ATOMS:
            leaves.append(child)
            branches.append(None)
        else:
            below = (*path, keys[len(branches)])
            branches.append(_flatten(child, below, leaves, is_leaf, none_is_leaf, namespace, sort))
    return Branch(path, cls, keys, branches, build, own_keys)


def _unflatten(branch: Branch, leaves: Iterator[Any]) -> Any:
    children = []
    for below in branch.branches:
        children.append(next(leaves) if below is None else _unflatten(below, leaves))
    keys = branch.keys
    if branch.own_keys is not None:
        items = dict.fromkeys(branch.own_keys)
        items.update(zip(keys, children))  # noqa: B905
        if branch.cls is dict:
            return items
        keys, children = branch.own_keys, list(items.values())
    return rebuild(branch.cls, branch.path, branch.build, keys, children)


def _paths(branch: Branch, found: list[Path]) -> list[Path]:
    for key, below in zip(branch.keys, branch.branches, strict=True):
        if below is None:
            found.append((*branch.path, key))
        else:
            _paths(below, found)
    return found


def _align(branch: Branch, other: Any, namespace: str, names: tuple[str, str], found: list[Any]) -> list[Any]:
    for below, child in zip(branch.branches, _children_like(branch, other, namespace, names), strict=True):
        if below is None:
            found.append(child)
        else:
            _align(below, child, namespace, names, found)
    return found


def _children_like(branch: Branch, other: Any, namespace: str, names: tuple[str, str]) -> Sequence[Any]:
    """The children of `other`, paired by key. Any two mappings pair; other containers must be of one type."""
    alike = type(other) is branch.cls or (isinstance(other, Mapping) and issubclass(branch.cls, Mapping))
    node = open_node(other, namespace) if alike else None
    if node is None:
        facts = kind(branch.cls), kind(type(other))
    elif node.keys == branch.keys:
        return node.children
    elif isinstance(node.keys, range):
        facts = f"{len(branch.keys)} items", str(len(node.keys))
    else:
        items = build_dict(node.keys, node.children)
        missing = [key for key in branch.keys if key not in items]
        if not missing and len(items) == len(branch.keys):
            return [items[key] for key in branch.keys]
        expected = set(branch.keys)
        extra = [key for key in items if key not in expected]
        facts = _with_keys(missing), _with_keys(extra)
    raise mismatch(branch.path, names, facts)


def _with_keys(keys: Sequence[Any]) -> str:
    return f"the {plural(len(keys), 'key')} {quoted(keys)}" if keys else "no such key"


def mismatch(path: Path, names: tuple[str, str], facts: tuple[str, str]) -> ValueError:
    return ValueError(
        f"the trees differ at {where(path)}: {names[0]} has {facts[0]} where {names[1]} has {facts[1]}; "
        "give them the same structure"
    )
