"""Parameters that shape the loss and learn nothing from it: where their gradient is cut, or turns to zero."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood.checks import stack
from sapwood.checks.marks import Marks, inputs, is_all_zero
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Backward, Check, NotMade, Run, Update

_FLAT = {
    ("softmax", "logsoftmax", "safe_softmax", "log_softmax"): "Take the softmax over an axis of more than one value.",
    ("round", "floor", "ceil", "trunc", "sign", "sgn"): "Pass the gradient round it: x + (rounded - x).detach().",
    ("relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "sigmoid", "tanh"): "Its inputs all lie where it is flat: "
    "scale or initialise them otherwise.",
}
"""The operators whose zero gradient is a bug. A product with a zero is not: that is how terms are switched off."""

Cause = tuple[Site, str, str]
"""A place, what happened there, and the fix."""

_ON_PURPOSE: Cause = (Site("", ""), "", "")


class NoGradient(Check):
    """Once some parameters have had no gradient, it follows their values and their gradients for a few steps."""

    kind = "no-gradient"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._reached: set[int] = set()
        self._learning: set[int] = set()
        self._starved: dict[int, Tensor] = {}
        self._steps = Counter[int]()
        self._causes: dict[int, Cause] = {}
        self._cuts, self._zeros = _Cuts(), _Zeros()
        self._until = 0

    def after(self, call: Call, result: Any) -> None:
        if self._starved and self.run.updates < self._until:
            if call.site.phase == "forward" and not self.run.stepping:  # an average kept by hand needs no gradient
                self._learning.update(key for keys in self._cuts.sources.on(call.written()) for key in keys)
            if call.site.phase != "optimizer":
                self._cuts.after(call, result)
                self._zeros.after(call, result)

    def before_backward(self, backward: Backward) -> None:
        self._causes |= self._cuts.behind(backward.losses)

    def after_backward(self, backward: Backward) -> None:
        self._read(backward.leaves)
        for leaf in backward.leaves:
            if id(leaf) in self._starved and (cause := self._zeros.marks.get(leaf.grad)):
                self._causes[id(leaf)] = cause

    def update(self, update: Update) -> None:
        self._read(update.parameters)
        starved = {id(p): p for p in update.parameters if p.requires_grad and id(p) not in self._learning}
        self._steps.update(starved.keys())
        if starved.keys() - self._starved.keys():
            self._until = self.run.updates + 4
        self._starved = {key: p for key, p in (self._starved | starved).items() if key not in self._learning}
        if self.run.updates < self._until:
            self._cuts = _Cuts([p for key, p in self._starved.items() if key not in self._reached], self._cuts)
            self._zeros = _Zeros([p for key, p in self._starved.items() if key in self._reached])

    def _read(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self._learning and parameter.grad is not None:
                self._reached.add(id(parameter))
                if not is_all_zero(parameter.grad):
                    self._learning.add(id(parameter))

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self.run.optimized:
            raise NotMade("no torch.optim optimizer stepped")
        for key, parameter in self._starved.items():
            site, reason, fix = self._causes.get(key, _ON_PURPOSE)
            if reason and key not in self._learning and self._steps[key] >= ENOUGH:
                state = "exactly zero" if key in self._reached else "None"
                message = f"Its gradient was {state} in all {self._steps[key]} updates: {reason}."
                yield self.problem(parameter, site, message, fix)


class _Cuts:
    """Follows the values of parameters that have no gradient. One that reaches a loss has lost its graph on the way.

    A tensor's note gives the parameters behind it for each cut, and under None those that it is still joined to.
    """

    def __init__(self, parameters: list[Tensor] | None = None, earlier: "_Cuts | None" = None) -> None:
        self.sources = Marks[frozenset[int]]()
        self._flows: Marks[tuple[Site | None, dict[Cause | None, frozenset[int]]]] = (
            earlier._flows if earlier else Marks()
        )
        self._left: tuple[Site, dict[Cause | None, frozenset[int]]] | None = None
        for parameter in parameters or ():
            self.sources.set(parameter, frozenset([id(parameter)]))
            self._flows.set(parameter, (None, {None: frozenset([id(parameter)])}))

    def after(self, call: Call, result: Any) -> None:
        site = call.site
        if not self.sources or site.phase != "forward" or site.op.endswith("_like") or site.op.startswith("new_"):
            return
        flows: dict[Cause | None, frozenset[int]] = {}
        if site.op == "lift_fresh" and self._left and self._left[0][2:4] == site[2:4]:  # torch.tensor(loss.item())
            flows = {cause or _lost(site, "a trip through Python"): keys for cause, keys in self._left[1].items()}
        for tensor in inputs(call):
            made, behind = self._flows.get(tensor) or (None, {})
            for cause, keys in behind.items():
                if cause is None and not call.schema.is_view:
                    cause = self._cut(tensor, made, site)
                flows[cause] = flows.get(cause, frozenset()) | keys
        flows.pop(_ON_PURPOSE, None)
        if flows and site.op in ("local_scalar_dense", "detach"):
            self._left = site, flows
        if flows and (site.op == "detach" or not call.schema.is_view or site.op == "lift_fresh"):
            self._flows.set(result, (site, flows))

    def _cut(self, tensor: Tensor, made: Site | None, site: Site) -> Cause | None:
        if torch.is_grad_enabled():
            return None if tensor.requires_grad else _lost(made or site, (made or site).op)
        frames = list(stack.frames())
        for index, frame in enumerate(frames):
            if frame.f_code.co_qualname == "CheckpointFunction.forward":
                if any(t.requires_grad for t in tensors_in(frame.f_locals["args"])):
                    break
                caller = next(outer for outer in stack.user_frames() if outer in frames[index:])
                site = Site("forward", "checkpoint", caller.f_code.co_filename, caller.f_lineno)
                return site, "no input of this reentrant checkpoint requires a gradient", "Pass use_reentrant=False."
        return _ON_PURPOSE  # frozen by no_grad

    def behind(self, losses: list[Tensor]) -> dict[int, Cause]:
        causes: dict[int, Cause] = {}
        for made, flows in self._flows.on(losses):
            for cause, keys in flows.items():
                if cause := cause or (made and made.op == "detach" and _lost(made, "detach")) or None:
                    causes |= dict.fromkeys(keys, cause)
        return causes


def _lost(site: Site, op: str) -> Cause:
    fix = "Keep the value a differentiable tensor. To freeze the parameter, set requires_grad_(False)."
    return site, f"the loss depends on it, but {op} cuts the graph between them", fix


class _Zeros:
    """Marks each tensor of zeros with what made it so."""

    def __init__(self, parameters: list[Tensor] | None = None) -> None:
        self.marks = Marks[Cause]()
        self._wanted = bool(parameters)
        self._stuck = Marks[bool]()
        self._stuck.set([p for p in parameters or () if is_all_zero(p)], True)

    def after(self, call: Call, result: Any) -> None:
        if not self._wanted or call.schema.is_view:
            return
        for tensor in tensors_in(result):
            self.marks.set(tensor, self._cause(call) if tensor.is_floating_point() and is_all_zero(tensor) else None)

    def _cause(self, call: Call) -> Cause:
        site, tensors = call.site, inputs(call)
        if not all(tensor.numel() for tensor in tensors):  # an expert without tokens
            return _ON_PURPOSE
        if site.phase == "backward" and not self.marks.on(tensors[:1]):  # the gradient came in whole
            for names, fix in _FLAT.items():
                if site.op in names and (site.module is not None or "round" in names):  # a hinge loss may be met
                    return site, f"the backward of {site.op} turns it to zero", fix
        earlier = self.marks.on(tensors)
        if _ON_PURPOSE in earlier:
            return _ON_PURPOSE
        if earlier:
            return earlier[0]
        if self._stuck.on(tensors):
            reason = "it passes through a weight that is all zero, and that gets no gradient either"
            return site, reason, "Start only one factor of a product at zero, and the others at random."
        return _ON_PURPOSE
