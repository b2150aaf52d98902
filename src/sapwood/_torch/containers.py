"""The containers that are registered with torch."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils import _pytree

Flatten = Callable[[Any], tuple[list[Any], Any]]
Unflatten = Callable[[Iterable[Any], Any], Any]


def pytree_node(cls: type) -> tuple[Flatten, Unflatten, Callable[[Any], list[Any] | None]] | None:
    """How torch opens `cls`, if it is registered there: flatten, unflatten, and the children's keys if it has any."""
    node = _pytree.SUPPORTED_NODES.get(cls)
    if node is None:
        return None

    def keys(container: Any) -> list[Any] | None:
        if node.flatten_with_keys_fn is None:
            return None
        entries = [entry for entry, _ in node.flatten_with_keys_fn(container)[0]]
        return [next((getattr(e, a) for a in ("key", "name", "idx") if hasattr(e, a)), e) for e in entries]

    return node.flatten_fn, node.unflatten_fn, keys
