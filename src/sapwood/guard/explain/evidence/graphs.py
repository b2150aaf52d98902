"""Reads autograd graphs: those of a backward pass that raised, and what their nodes have saved."""

import traceback
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._observe.calls import tensors_in


def roots_of(error: BaseException) -> list[Tensor]:
    """Give the tensors from which the backward pass that raised `error` began, or none if it is from no such pass."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is _torch.ENGINE_CODE:
            return list(tensors_in(_torch.roots_in_engine(frame)))
    return []


def nodes_behind(starts: Iterable[Node | None], seen: set[Node] | None = None) -> Iterator[Node]:
    """Yield these nodes and all that lead to them, except those in `seen`, to which each is added."""
    seen = set() if seen is None else seen
    pending = list(starts)
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [earlier for earlier, _ in node.next_functions]


def stale_node(roots: Iterable[Tensor]) -> Node | None:
    """Find the node at which a backward pass from `roots` first meets a tensor that was written after it was saved."""
    nodes = nodes_behind(root.grad_fn for root in roots)
    stale = [node for node in nodes if "stale" in _torch.saved_by(node)[1]]
    return max(stale, key=_torch.node_number, default=None)


def is_freed(node: Node) -> bool:
    """Tell whether a backward pass has freed any part of the graph that ends in `node`."""
    return any("freed" in _torch.saved_by(each)[1] for each in nodes_behind([node]))


def weights_of(node: Node) -> Iterator[Tensor]:
    """Yield the leaves that a node's call was given, as they are or through views such as a transpose."""
    for earlier, _ in node.next_functions:
        while earlier is not None and _torch.is_view_node(earlier):
            earlier = earlier.next_functions[0][0]
        if (leaf := getattr(earlier, "variable", None)) is not None:
            yield leaf
