"""Paths: naming a place in a tree, reading it and replacing it."""

from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.tree.containers import Node
from sapwood.tree.nodes import open_node
from sapwood.tree.text import printable

Path = tuple[Any, ...]


def dotted(path: Path) -> str:
    """
    >>> dotted(("a", 0, "b"))
    'a.0.b'
    """
    return ".".join(map(str, path))


def where(path: Path) -> str:
    """`path` for an error message."""
    return f"'{printable(dotted(path), 200)}'" if path else "the root"


def listed(keys: Sequence[Any], limit: int = 8) -> str:
    """The first few `keys`, for an error message."""
    more = f" and {len(keys) - limit} more" if len(keys) > limit else ""
    return ", ".join(printable(repr(key), 60) for key in keys[:limit]) + more


def get(tree: Any, *keys: Any) -> Any:
    """The part of `tree` that the keys, indices and attribute names lead to."""
    for depth, key in enumerate(keys):
        if type(tree) is dict and key in tree:
            tree = tree[key]
            continue
        node = open_node(tree)
        index = _index(tree, node, key) if node else None
        tree = node.children[index] if node and index is not None else getattr(tree, key)
    return tree


def replace(tree: Any, value: Any, *keys: Any) -> Any:
    """A new tree with `value` at the end of `keys`."""
    if not keys:
        return value
    node = open_node(tree)
    assert node is not None
    index = _index(tree, node, keys[0])
    if index is None:
        return node.build([*node.keys, keys[0]], [*node.children, value])
    children = list(node.children)
    children[index] = replace(children[index], value, *keys[1:])
    return node.build(node.keys, children)


def _index(tree: Any, node: Node, key: Any) -> int | None:
    if isinstance(key, int) and not isinstance(tree, Mapping):
        return key
    return node.keys.index(key) if key in node.keys else None
