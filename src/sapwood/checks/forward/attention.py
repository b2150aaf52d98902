"""Attention whose weights sum to 1 along one axis, and are summed against the values along another."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._observe.calls import Call, Observer
from sapwood._observe.sites import Site
from sapwood.checks.evidence.marks import Marks, inputs, storage
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run

_COPIES = ("clone", "to_copy", "unsafe_view")
_SOFTMAXES = ("softmax", "safe_softmax")


@dataclass(eq=False)
class _Weights:
    """The softmax of scores between `length` queries and as many keys."""

    site: Site
    axis: int
    length: int
    size: int
    tolerance: float
    wrong_sums: tuple[float, float] | None = None
    is_used_rightly: bool = False


class SoftmaxAxis(Check):
    """Calls each model again in eval mode, where no dropout disturbs the sums."""

    kind = "softmax-axis"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._models: set[int] = set()
        """The ids of those that have taken a softmax."""

    def after(self, call: Call, result: Any) -> None:
        if call.site.op in _SOFTMAXES and self.run.running:
            self._models.add(id(self.run.running[0]))

    def problems(self) -> Iterator[Problem]:
        found, has_attention = [], False
        for key in self._models & self.run.probes.keys():
            probe, follower = self.run.probes[key], _Follower()
            with contextlib.suppress(Exception):  # batch-mixing gives the reason
                probe.outputs(observers=[follower])
            for weights in follower.weights:
                has_attention = True
                if weights.wrong_sums and not weights.is_used_rightly:  # test_weights_that_are_read_in_both_directions
                    found.append(self._describe(weights, weights.wrong_sums, probe.module_at(weights.site)))
        if not has_attention:
            raise NotMade("no self-attention softmax was found in a model that could be rerun")
        return iter(found)

    def _describe(self, weights: _Weights, sums: tuple[float, float], module: nn.Module) -> Problem:
        message = f"These attention weights sum to 1 along axis {weights.axis}. Along the axis on which they meet the "
        message += f"values, they sum to between {sums[0]:.3g} and {sums[1]:.3g}."
        return self.problem(module, weights.site, message, "Take the softmax over the keys.")


class _Follower(Observer):
    """Follows square products through a softmax, and on into the product with the values.

    Scores that are not square may assign points to clusters (test_tokens_that_are_pooled_into_clusters). Weights that
    are computed on may be normalised again (test_slots_that_compete).
    """

    def __init__(self) -> None:
        self.weights: list[_Weights] = []
        self._scores = Marks[int]()
        self._weights = Marks[_Weights]()

    def after(self, call: Call, result: Any) -> None:
        op = call.site.op
        if call.schema.is_view or not isinstance(result, Tensor):
            return
        if op in ("bmm", "baddbmm"):
            self._multiply(call.args[-2], call.args[-1], result)
        elif op in _SOFTMAXES:
            self._normalise(call, result)
        elif op in _COPIES:
            self._scores.set(result, self._scores.get(call.args[0]))
            self._weights.set(result, self._weights.get(call.args[0]))
        else:
            self._weights.set(result, None)
            for tensor in inputs(call):
                if tensor.numel() == result.numel() and (length := self._scores.get(tensor)):
                    self._scores.set(result, length)

    def _normalise(self, call: Call, result: Tensor) -> None:
        if length := self._scores.get(call.args[0]):
            tolerance = max(1e-3, 4 * torch.finfo(result.dtype).eps)
            self.weights.append(_Weights(call.site, call.args[1] % result.ndim, length, result.numel(), tolerance))
            self._weights.set(result, self.weights[-1])

    def _multiply(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        is_square = result.shape[1] == result.shape[2] > 1
        if is_square and not any(storage(factor) is None or 0 in factor.stride() for factor in (left, right)):
            self._scores.set(result, result.shape[1])
        for factor, axis in ((left, 2), (right, 1)):
            weights = self._weights.get(factor)
            if weights is None or factor.numel() != weights.size or factor.shape[axis] != weights.length:
                continue
            sums = factor.detach().float().sum(axis)
            tolerance = max(weights.tolerance, 4 * torch.finfo(factor.dtype).eps)
            if ((sums - 1).abs() > tolerance).logical_and(sums > 0).any():  # a row that is all masked sums to 0
                weights.wrong_sums = float(sums.min()), float(sums.max())
            else:
                weights.is_used_rightly = True
