"""Paths: naming a place in a tree, reading it and replacing it."""

import contextlib
import inspect
from collections import UserList, deque
from collections.abc import Mapping, Sequence
from types import MemberDescriptorType, NoneType, SimpleNamespace
from typing import Any

import torch

from sapwood._text import listed, printable
from sapwood.tree.containers import OpenContainer, allocator, build_instance, state_of
from sapwood.tree.nodes import open_node

Path = tuple[Any, ...]

_SEQUENCES = (list, tuple, deque, UserList)


def dotted(path: Path) -> str:
    """The keys of `path`, joined by dots.

    >>> dotted(("a", 0, "b"))
    'a.0.b'
    """
    return ".".join(map(str, path))


def where(path: Path) -> str:
    """`path`, for an error message."""
    return f"'{printable(dotted(path), 200)}'" if path else "the root"


def kind(cls: type) -> str:
    """A type, for an error message."""
    return "None" if cls is NoneType else f"{'an' if cls.__name__[0] in 'AEIOaeio' else 'a'} {cls.__name__}"


def quoted(keys: Sequence[Any], most: int = 8) -> str:
    """The first few `keys`, for an error message."""
    return listed(keys, most, lambda key: printable(repr(key), 60))


def get(tree: Any, *keys: Any) -> Any:
    """The part of `tree` that keys, indices and attribute names lead to.

    >>> get({"pairs": [(1, 2), (3, 4j)]}, "pairs", -1, 1, "imag")
    4.0
    """
    for depth, key in enumerate(keys):
        tree = _child(tree, key, keys[:depth])
    return tree


def replace(tree: Any, value: Any, *keys: Any) -> Any:
    """A new tree with `value` where `keys` lead; the last key may be new. What is off the path is shared.

    >>> replace({"pair": (1, 2)}, 20, "pair", 1)
    {'pair': (1, 20)}
    >>> replace({"a": 1}, 2, "b")
    {'a': 1, 'b': 2}
    """
    parents = [tree]
    for depth, key in enumerate(keys[:-1]):
        parents.append(_child(parents[-1], key, keys[:depth]))
    for depth in reversed(range(len(keys))):
        value = _with_child(parents[depth], keys[depth], value, keys[:depth])
    return value


def rebuild(cls: type, path: Path, build: Any, keys: Sequence[Any], children: Sequence[Any]) -> Any:
    """`build(keys, children)`, for the container of class `cls` at `path`."""
    try:
        return build(keys, children)
    except Exception as error:
        raise TypeError(f"cannot rebuild the {cls.__name__} at {where(path)}: {error}") from error


def _position(tree: Any, node: OpenContainer, key: Any) -> int | None:
    if key in node.keys:
        return node.keys.index(key)
    indexed = isinstance(tree, _SEQUENCES) or isinstance(node.keys, range) or _is_model_output(tree)
    with contextlib.suppress(IndexError, TypeError):
        return range(len(node.keys))[key] if indexed and not isinstance(key, slice) else None
    return None


def _is_model_output(tree: Any) -> bool:
    return isinstance(tree, dict) and hasattr(type(tree), "to_tuple")


def _child(tree: Any, key: Any, path: Path) -> Any:
    if type(tree) is dict:
        with contextlib.suppress(KeyError, TypeError):
            return tree[key]
    node = open_node(tree)
    if node is not None and (position := _position(tree, node, key)) is not None:
        return node.children[position]
    # A mapping's `__getattr__` may answer to any name, or add it as a key.
    if isinstance(key, str) and not (isinstance(tree, Mapping) and inspect.getattr_static(tree, key, tree) is tree):
        with contextlib.suppress(AttributeError):
            attribute = getattr(tree, key)
            if node is None or not inspect.isroutine(attribute):  # a dict without the key "values" has such a method
                return attribute
    # Asking a mapping for a key that it lacks could add that key.
    with contextlib.suppress(LookupError, TypeError, ValueError, RuntimeError):
        if key in tree if isinstance(tree, Mapping) else not isinstance(tree, str | bytes):
            return tree[key]
    raise _missing(tree, node, key, path)


def _with_child(tree: Any, key: Any, value: Any, path: Path) -> Any:
    node = open_node(tree)
    if node is not None and (position := _position(tree, node, key)) is not None:
        children = [*node.children[:position], value, *node.children[position + 1 :]]
        return rebuild(type(tree), path, node.build, node.keys, children)
    if node is not None and isinstance(tree, Mapping | SimpleNamespace):
        grown = rebuild(type(tree), path, node.build, [*node.keys, key], [*node.children, value])
        if (reopened := open_node(grown)) and key in reopened.keys:  # a registered type may have fixed keys
            return grown
    elif isinstance(key, str) and _stores_attribute(tree, key, may_add=node is None):
        return build_instance(type(tree), {**state_of(tree), key: value})
    if node is None:
        raise TypeError(
            f"cannot replace {quoted([key])} inside the {type(tree).__name__} at {where(path)}, "
            "which is not a container; replace it whole"
        )
    raise _missing(tree, node, key, path)


def _stores_attribute(tree: Any, name: str, may_add: bool) -> bool:
    """Whether `tree` is a plain object, all in its attributes, in a copy of which `name` can be set."""
    cls: type = type(tree)
    if isinstance(tree, torch.nn.Module) or allocator(cls) is not object.__new__:
        return False
    declared = inspect.getattr_static(cls, name, None)
    if inspect.isdatadescriptor(declared):
        return isinstance(declared, MemberDescriptorType)
    return hasattr(tree, "__dict__") and (
        may_add or name in vars(tree) or name in getattr(cls, "__dataclass_fields__", ())
    )


def _missing(tree: Any, node: OpenContainer | None, key: Any, path: Path) -> Exception:
    start = f"nothing at {where((*path, key))}: "
    place = f"the {type(tree).__name__} at {where(path)}"
    if tree is None:
        return TypeError(f"{start}{where(path)} is None")
    if node is not None and isinstance(tree, Mapping):
        return KeyError(f"{start}{place} has no key {quoted([key])}; its keys are {quoted(node.keys) or 'none'}")
    if not isinstance(key, str):
        holds = f"has {len(node.keys)} items" if node and isinstance(tree, _SEQUENCES) else "has no such index"
        return IndexError(f"{start}{place} {holds}")
    if node is not None and isinstance(node.keys, range):
        return TypeError(f"{start}{place} takes an integer index, found {quoted([key])}")
    fields = f"; its fields are {quoted(node.keys)}" if node and node.keys else ""
    return AttributeError(f"{start}{place} has no attribute {quoted([key])}{fields}")
