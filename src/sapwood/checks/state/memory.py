"""Autograd graphs that outlive their step."""

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sapwood import _torch
from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Site, is_users
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import inputs, tensors_of
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import BackwardPass, Check, Run, WeightUpdate

_KEPT = 5
"""The graphs of fewer updates than this are a window, and no growth."""

_FIX = "Keep loss.item() or tensor.detach(), not the tensor with its graph."


class _Graph:
    """Held by the nodes of one update's graphs, and by nothing else: it lives as long as any of them does."""

    def __init__(self, place: Place) -> None:
        self.place = place


class GraphKept(Check):
    """Finds autograd graphs that outlive their step.

    For a running sum, the line is that of the sum. For a list it is that of the backward pass, since appending runs no
    operator.
    """

    kind = "graph-kept"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._graphs = weakref.WeakValueDictionary[int, _Graph]()
        self._kept: tuple[Place, str] | None = None
        self._sums: dict[int, tuple[int, int]] = {}  # by a sum's node: how many updates it joins, and the last of them
        self._joins: dict[Site, int] = {}

    def after(self, call: Call, result: Any) -> None:
        if call.site.op in ("add", "cat", "lerp") and call.site.phase == "forward" and torch.is_grad_enabled():
            nodes = [tensor.grad_fn for tensor in inputs(call) if tensor.requires_grad and tensor.grad_fn is not None]
            nodes += [parent for node in nodes for parent, _ in node.next_functions if parent]  # 0.9 * average + loss
            if nodes:
                count, last = max(self._sums.get(_torch.node_number(node), (0, -1)) for node in nodes)
                self._sums[_torch.next_node_number() - 1] = count + (last < self.run.updates), self.run.updates
                if last < self.run.updates and count + 1 >= _KEPT:
                    self._joins[call.site] = count + 1

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if not self.run.running and _torch.running_node() is None:
            self._mark([tensor.grad_fn for tensor in tensors_of(result)], stack.here())

    def before_backward(self, backward: BackwardPass) -> None:
        self._mark([node for node in backward.nodes if not hasattr(node, "variable")], backward.place)  # which may last

    def _mark(self, nodes: list[Any], place: Place) -> None:
        graph = self._graphs.setdefault(self.run.updates, _Graph(place))
        for node in filter(None, nodes):
            node.metadata.setdefault("sapwood.check", graph)

    def update(self, update: WeightUpdate) -> None:
        if self._is_growing() and self._kept is None:
            gc.collect()  # test_garbage_that_waits_for_the_collector
        self._kept = None
        if self._is_growing():
            message = f"After {self.run.updates} updates, {len(self._graphs)} of the graphs that begin here were still "
            self._kept = self._graphs[max(self._graphs)].place, f"{message}in memory: {_keeper()} one from each step."

    def _is_growing(self) -> bool:
        alive = set(self._graphs)
        # See test_a_window_of_losses.
        return len(alive) >= _KEPT and min(alive) <= 1 and len(alive) >= 0.45 * self.run.updates

    def problems(self) -> Iterator[Problem]:
        self.need_updates(_KEPT)
        for site, count in self._joins.items():
            message = f"This line has joined the graphs of {count} updates into one, which stays in memory and grows."
            yield self.problem(None, site, message, _FIX)
        if self._kept and not self._joins:
            yield self.problem(None, *self._kept, _FIX)


def _keeper() -> str:
    """The user's list that has many tensors with graphs, if one is in sight."""
    for frame in stack.frames():
        for name, value in variables_of(frame).items() if is_users(frame.f_code) else ():
            if type(value) is list and sum(t.grad_fn is not None for t in tensors_in(value[:64])) >= _KEPT - 1:
                return f"the list `{name}` holds"
    return "something stores"
