"""Autograd graphs that outlive their step."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from sapwood import _torch
from sapwood._observe.calls import Call
from sapwood._observe.sites import Site
from sapwood.checks.marks import inputs
from sapwood.checks.problem import Problem
from sapwood.checks.run import Backward, Check, Run, Update
from sapwood.checks.stack import Place

_KEPT = 5
"""The graphs of fewer updates than this are a window, and no growth."""

_FIX = "Keep loss.item() or tensor.detach(), not the tensor with its graph."


class _Graph:
    """Held by the nodes of one update's graphs, and by nothing else: it lives as long as any of them does."""

    def __init__(self, place: Place) -> None:
        self.place = place


class GraphKept(Check):
    kind = "graph-kept"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._graphs = weakref.WeakValueDictionary[int, _Graph]()
        self._kept: tuple[Place, int, int] | None = None
        self._sums: dict[Site, tuple[int, set[int]]] = {}  # a line's latest node, and the updates that lead up to it

    def after(self, call: Call, result: Any) -> None:
        if call.site.op in ("add", "cat", "lerp") and call.site.phase == "forward" and torch.is_grad_enabled():
            nodes = [_torch.node_number(t.grad_fn) for t in inputs(call) if t.requires_grad and t.grad_fn is not None]
            if nodes:
                latest, updates = self._sums.get(call.site, (-1, set()))
                nearby = [_torch.node_number(node) for node in _parents(call)]  # as in `0.9 * average + 0.1 * loss`
                updates = updates if latest in nodes + nearby else set()
                self._sums[call.site] = _torch.next_node_number() - 1, updates | {self.run.updates}

    def before_backward(self, backward: Backward) -> None:
        graph = self._graphs.setdefault(self.run.updates, _Graph(backward.place))
        for node in backward.nodes:
            if not hasattr(node, "variable"):  # a parameter's own node may last
                node.metadata.setdefault("sapwood.check", graph)  # type: ignore[attr-defined]

    def update(self, update: Update) -> None:
        if self._is_growing() and self._kept is None:
            gc.collect()
        growing = self._is_growing()
        self._kept = (self._graphs[max(self._graphs)].place, len(self._graphs), self.run.updates) if growing else None

    def _is_growing(self) -> bool:
        alive = set(self._graphs)
        return len(alive) >= _KEPT and min(alive) <= 1 and len(alive) >= 0.45 * self.run.updates

    def problems(self) -> Iterator[Problem]:
        self.need_updates(_KEPT)
        sums = [(site, len(updates)) for site, (_, updates) in self._sums.items() if len(updates) >= _KEPT]
        for site, count in sums:
            message = f"This line has joined the graphs of {count} updates into one, which stays in memory and grows."
            yield self.problem(None, site, message, _FIX)
        if self._kept and not sums:
            place, alive, updates = self._kept
            message = f"After {updates} updates, {alive} of the graphs of this backward pass were still in memory: "
            yield self.problem(None, place, message + "something stores a loss or an output from each step.", _FIX)


def _parents(call: Call) -> list[Any]:
    nodes = [t.grad_fn for t in inputs(call) if t.requires_grad and t.grad_fn is not None]
    return [parent for node in nodes for parent, _ in node.next_functions if parent is not None]
