"""Finds the updates of a loop that has no optimizer, such as `weight -= 0.1 * weight.grad`."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._loop.events import Backward


class _Weight(NamedTuple):
    """A tensor that a backward pass has reached, and what it was like then."""

    ref: "weakref.ref[Tensor]"
    version: int
    address: int


class WeightsByHand:
    """Remembers the weights of one backward pass, and tells later which of them have changed.

    It reads no values, since that would wait for the device. A write in place shows in the version, and
    `weight.data = ...` in the address. `weight.data.add_(...)` shows in neither, so it has to be reported.
    """

    def __init__(self, backward: Backward) -> None:
        leaves = backward.inputs or leaves_of(graph_of(backward.roots))
        self._weights = [_Weight(weakref.ref(leaf), _torch.version(leaf), _address(leaf)) for leaf in leaves]
        self._written: set[int] = set()

    def note_write(self, tensors: Iterable[Tensor]) -> None:
        self._written.update(map(_address, tensors))
        self._written.discard(0)

    def was_written(self) -> bool:
        """Tell whether a write to any of them was reported. The script may have deleted them since."""
        return any(weight.address in self._written for weight in self._weights)

    def changed(self) -> list[Tensor]:
        changed = []
        for weight in self._weights:
            tensor = weight.ref()
            if tensor is None:
                continue
            if weight.address and not _address(tensor):  # FSDP2 has freed a gathered parameter
                continue
            is_as_before = _torch.version(tensor) == weight.version and _address(tensor) == weight.address
            if weight.address in self._written or not is_as_before:
                changed.append(tensor)
        return changed


def graph_of(roots: list[Tensor]) -> list[Node]:
    """List the autograd nodes behind `roots`."""
    nodes = dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None)
    pending = list(nodes)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes[node] = None
                pending.append(node)
    return list(nodes)


def leaves_of(nodes: list[Node]) -> list[Tensor]:
    """List the tensors whose `.grad` these nodes add to."""
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _address(tensor: Tensor) -> int:
    """Give the address of the memory that a tensor shares with its views, or 0 if it has none of its own."""
    local = _torch.local(tensor)
    if type(local) not in (Tensor, nn.Parameter) or local.layout is not torch.strided or local.is_nested:
        return 0
    return local.untyped_storage().data_ptr()
