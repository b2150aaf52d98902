"""One level of a tree: is this a container, what are its keys and children, and how is one like it built?"""

import dataclasses
import enum
import functools
import sys
from collections import UserList, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sapwood import _torch
from sapwood.tree import containers, tensordicts
from sapwood.tree.containers import OpenContainer, Opener

ATOMS = frozenset(
    {torch.Tensor, torch.nn.Parameter, torch.Size, np.ndarray, bool, int, float, complex, str, bytes, object}
    | set(np.sctypeDict.values())
)
"""Common types of leaf, which need no look-up."""

_ALWAYS_LEAVES = (torch.Tensor, torch.nn.Module, np.ndarray, str, bytes, enum.Enum)


def open_node(tree: Any, namespace: str = "") -> OpenContainer | None:
    """The keys and children of `tree` in its own order, or None if it is a leaf. `None` is a node with no children.

    >>> node = open_node({"b": 1, "a": 2})
    >>> node.keys, node.children, node.build(node.keys, [10, 20])
    (('b', 'a'), (1, 2), {'b': 10, 'a': 20})
    """
    opener = opener_of(type(tree), namespace)
    return opener(tree) if opener else None


def opener_of(cls: type, namespace: str = "") -> Opener | None:
    """What opens the instances of `cls`; None if they are leaves. Ask anew for each tree: classes get registered."""
    if cls in ATOMS:
        return None
    return containers.BUILT_IN.get(cls) or _from_optree(cls, namespace) or _from_torch(cls) or _by_ancestry(cls)


@functools.lru_cache(maxsize=1024)
def _by_ancestry(cls: type) -> Opener | None:
    if issubclass(cls, _ALWAYS_LEAVES):
        return None
    if tensordicts.is_tensordict(cls):
        return tensordicts.open_tensordict
    for base, opener in (
        (tuple, containers.open_tuple),
        (dict, containers.open_dict),
        (list | deque | UserList, containers.open_list),
        (Mapping, containers.open_mapping),
    ):
        if issubclass(cls, base):
            return opener
    return containers.open_record if dataclasses.is_dataclass(cls) or issubclass(cls, SimpleNamespace) else None


def imported_optree() -> Any:
    """Give the optree library, or None. Nothing is registered with it if nobody has imported it.

    A script may have a module of its own by that name, which does not count.
    """
    module = sys.modules.get("optree")
    return module if hasattr(module, "PyTreeSpec") else None


def _from_optree(cls: type, namespace: str) -> Opener | None:
    optree = imported_optree()
    entry = optree and optree.register_pytree_node.get(cls, namespace=namespace)
    if not entry or entry.type is not cls:  # optree answers for every namedtuple with one entry
        return None

    def opener(tree: Any) -> OpenContainer:
        found, context, *keys = entry.flatten_func(tree)
        children = tuple(found)
        build = functools.partial(_build_with_optree, cls, namespace, context)
        return OpenContainer(tuple(keys[0]) if keys and keys[0] is not None else range(len(children)), children, build)

    return opener


def _build_with_optree(cls: type, namespace: str, context: Any, keys: Any, children: Any) -> Any:
    entry = imported_optree().register_pytree_node.get(cls, namespace=namespace)
    return entry.unflatten_func(context, tuple(children))


def _from_torch(cls: type) -> Opener | None:
    functions = _torch.pytree_node(cls)
    if functions is None or _overrules_torch(cls):
        return None
    flatten, _, keys_of = functions

    def opener(tree: Any) -> OpenContainer:
        children, context = flatten(tree)
        keys = keys_of(tree)
        build = functools.partial(_build_with_torch, cls, context)
        return OpenContainer(range(len(children)) if keys is None else tuple(keys), tuple(children), build)

    return opener


def _build_with_torch(cls: type, context: Any, keys: Any, children: Any) -> Any:
    functions = _torch.pytree_node(cls)
    if functions is None:
        raise TypeError(f"{cls.__name__} is no longer registered with torch; register it again")
    return functions[1](list(children), context)


def _overrules_torch(cls: type) -> bool:
    """Whether `cls` is better served by its ancestry than by what a library has registered for it with torch.

    Hugging Face rebuilds a ModelOutput through `__post_init__`, which unpacks a first field that is no tensor.
    tensordict hides the entries that are no tensors, and rebuilds a TensorDict that holds a None as None.
    torch gives no names to the fields of its own results, such as `values` and `indices`.
    """
    is_model_output = issubclass(cls, dict) and dataclasses.is_dataclass(cls)
    is_named_result = hasattr(cls, "n_sequence_fields")
    return is_model_output or is_named_result or tensordicts.is_tensordict(cls) or issubclass(cls, torch.nn.Module)
