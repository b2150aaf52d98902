"""Dropout, or updates of BatchNorm's statistics, while a model is evaluated."""

import contextlib
import inspect
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._observe.calls import Call, Observer
from sapwood._observe.sites import Site
from sapwood.checks import stack
from sapwood.checks.marks import Marks, inputs
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run

_ASKED_FOR = re.compile(r"training\s*=(?!\s*self\.train\b)|,\s*True\b|bernoulli")
"""A call that says in so many words that it draws in eval mode too, as Monte Carlo dropout does."""


def training_act(call: Call) -> str | None:
    """What this operator does that belongs to training alone."""
    op = call.site.op
    if call.site.phase != "forward" or not any(
        word in op for word in ("bernoulli", "dropout", "batch_norm", "attention")
    ):
        return None
    given = call.named()
    if "batch_norm" in op:
        return "BatchNorm updated its statistics" if call.written() else None
    dropping = call.schema.name == "bernoulli_" or given.get("train") or given.get("dropout_p")
    return "dropout was active" if dropping else None


@dataclass(eq=False)
class _Inference:
    """The calls from one line of a model in train mode under no_grad, and what their outputs were used for."""

    model: nn.Module
    act: str
    scored: bool = False
    on_purpose: bool = False


class TrainModeInEval(Check):
    kind = "train-mode-in-eval"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._deaf = _Deaf()
        self._inferences: dict[stack.Place, _Inference] = {}
        self._outputs = Marks[_Inference]()
        self._evaluated = False

    def after(self, call: Call, result: Any) -> None:
        running = self.run.running
        self._evaluated |= bool(running) and not running[0].training
        if running and (act := training_act(call)):
            self._deaf.after(call, result)
            if not torch.is_grad_enabled() and all(module.training for module in running):
                self._outputs.set(result, self._inferences.setdefault(stack.here(), _Inference(running[0], act)))
        elif self._outputs and call.site.phase == "forward":
            self._follow(call, result)

    def _follow(self, call: Call, result: Any) -> None:
        tensors, op = inputs(call), call.site.op
        for inference in set(self._outputs.on(tensors)):
            self._outputs.set(result, inference)
            outside = not any(module is inference.model for module in self.run.running)
            trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)  # it is a teacher
            draws = self._outputs.on([tensor for tensor in tensors if tensor.ndim > 1])
            sampled = op.startswith(("var", "std")) or (op in ("stack", "add") and len(draws) > 1)
            inference.on_purpose |= trains or (outside and sampled)
            targets = [tensor for tensor in tensors if tensor.ndim and self._outputs.get(tensor) is None]
            compared = "loss" in op or "cross_entropy" in op or (outside and op in ("eq", "sub") and _alike(tensors))
            inference.scored |= bool(targets) and compared

    def problems(self) -> Iterator[Problem]:
        for probe in self.run.probes.values():
            with contextlib.suppress(Exception):  # batch-mixing gives the reason
                probe.outputs(observers=[self._deaf])
                self._evaluated = True
        if not self._evaluated and not self._inferences:
            raise NotMade("no model was evaluated, and none could be called again")
        for site, (module, act) in self._deaf.found.items():
            fix = "Make it follow eval(): pass training=self.training, or a dropout_p of 0, or use a registered layer."
            yield self.problem(module, site, f"{act[0].upper()}{act[1:]} although the module was in eval mode.", fix)
        for place, inference in self._inferences.items():
            if inference.scored and not inference.on_purpose and self.run.trains(inference.model):
                message = (
                    f"Under no_grad the model's output was scored against targets, in train mode: {inference.act}."
                )
                yield self.problem(inference.model, place, message, "Call eval() before evaluating, and train() after.")


def _alike(tensors: list[Tensor]) -> bool:
    return len(tensors) == 2 and tensors[0].shape == tensors[1].shape


class _Deaf(Observer):
    """Finds what acts as in training inside a module that is in eval mode."""

    def __init__(self) -> None:
        self.found: dict[Site, tuple[nn.Module, str]] = {}

    def after(self, call: Call, result: Any) -> None:
        if (act := training_act(call)) and (running := stack.modules()):
            module = running[-1]
            if not running[0].training and not any(module is member for member in running[0].modules()):
                module = running[-2]  # eval() cannot reach a layer that no model knows
            if not module.training and not _ASKED_FOR.search(_calling_source()):
                self.found[call.site] = module, act


def _calling_source() -> str:
    for frame in stack.user_frames():
        span = inspect.getframeinfo(frame, 0).positions
        if span and span.lineno and span.end_lineno:
            return "".join(linecache.getlines(frame.f_code.co_filename)[span.lineno - 1 : span.end_lineno])
    return ""
