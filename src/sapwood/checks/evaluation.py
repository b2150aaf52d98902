"""Dropout, or updates of BatchNorm's statistics, while a model is evaluated."""

import ast
import contextlib
import inspect
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sapwood._observe.calls import Call, Observer
from sapwood._observe.sites import Site, users_frame
from sapwood.checks import stack
from sapwood.checks.marks import Marks, inputs, sampled_rows, tensors_of
from sapwood.checks.probe import Probe
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run

_ACTS = ("bernoulli", "dropout", "batch_norm", "attention")


def _training_act(call: Call) -> str | None:
    """What this operator does that belongs to training alone."""
    if call.site.phase != "forward" or not any(word in call.site.op for word in _ACTS):
        return None
    if "batch_norm" in call.site.op:
        return "BatchNorm updated its statistics" if call.written() else None
    given = call.named()
    dropping = call.schema.name == "bernoulli_" or given.get("train") or given.get("dropout_p")
    return "Dropout was active" if dropping else None


@dataclass(eq=False)
class _Inference:
    """The calls from one line of a model in train mode under no_grad: their samples, and the use of their outputs."""

    model: nn.Module
    act: str
    samples: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often each came between two updates."""
    scored: bool = False
    teaches: bool = False


class TrainModeInEval(Check):
    kind = "train-mode-in-eval"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._deaf: dict[Site, tuple[nn.Module, str]] = {}
        self._act: str | None = None  # of the outermost call
        self._inferences: dict[stack.Place, _Inference] = {}
        self._outputs = Marks[_Inference]()
        self._trained_on: set[int] = set()
        self._evaluated = self._scored_inside = False

    def after(self, call: Call, result: Any) -> None:
        if (running := self.run.running) and (act := _training_act(call)):
            if not running[-1].training and not _is_asked_for():
                self._deaf[call.site] = running[-1], act
            parts = running if running[0].training else list(running[0].modules())[1:]  # `model.training = False`
            self._act = act if parts and all(module.training for module in parts) else self._act
        self._scored_inside |= bool(running) and _is_loss(call)
        if self._outputs and call.site.phase == "forward":
            self._follow(call, result)

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if self.run.running:
            return
        self._evaluated |= not module.training
        if self._act and torch.is_grad_enabled():
            self._trained_on.update(_samples(arguments))
        elif self._act:
            inference = self._inferences.setdefault(stack.here(), _Inference(module, self._act))
            inference.samples.update((sample, self.run.updates) for sample in _samples(arguments))
            inference.scored |= self._scored_inside
            self._outputs.set(tensors_of(result), inference)
        self._act, self._scored_inside = None, False

    def _follow(self, call: Call, result: Any) -> None:
        tensors, op = inputs(call), call.site.op
        for inference in set(self._outputs.on(tensors)):
            self._outputs.set(result, inference)
            inference.teaches |= torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
            targets = [tensor for tensor in tensors if tensor.ndim and self._outputs.get(tensor) is None]
            is_compared = op in ("eq", "sub") and len(tensors) == 2 and tensors[0].shape == tensors[1].shape
            inference.scored |= bool(targets) and (is_compared or _is_loss(call))

    def problems(self) -> Iterator[Problem]:
        for probe in self.run.probes.values():
            with contextlib.suppress(Exception):  # batch-mixing gives the reason
                probe.outputs(observers=[_InEvalMode(probe, self._deaf)])
                self._evaluated = True
        if not self._evaluated and not self._inferences:
            raise NotMade("no model was evaluated, and none could be called again")
        for site, (module, act) in self._deaf.items():
            fix = "Make it follow eval(): pass training=self.training, or a dropout_p of 0, or use a registered layer."
            yield self.problem(module, site, f"{act} although the module was in eval mode.", fix)
        for place, each in self._inferences.items():
            serves_training = each.teaches or any(sample in self._trained_on for sample, _ in each.samples)
            is_monte_carlo = each.samples.total() >= 2 * len(each.samples)
            if each.scored and not serves_training and not is_monte_carlo and self.run.trains(each.model):
                message = f"The model was scored under no_grad, on data that it did not train on. {each.act}."
                yield self.problem(each.model, place, message, "Call eval() before evaluating, and train() after.")


@dataclass
class _InEvalMode(Observer):
    """Finds what acts as in training in a probe. A layer that the model does not know counts as part of its caller."""

    probe: Probe
    found: dict[Site, tuple[nn.Module, str]]

    def after(self, call: Call, result: Any) -> None:
        if (act := _training_act(call)) and not (module := self.probe.module_at(call.site)).training:
            self.found.update({} if _is_asked_for() else {call.site: (module, act)})


def _is_loss(call: Call) -> bool:
    return "loss" in call.site.op or "cross_entropy" in call.site.op


def _samples(arguments: Any) -> list[int]:
    """Digests of the rows of a call's first tensor."""
    return [hash(row.tobytes()) for tensor in tensors_of(arguments)[:1] for row in sampled_rows(tensor).numpy()]


def _is_asked_for() -> bool:
    """Whether the user's call says for itself when it draws, as that of Monte Carlo dropout does."""
    frame = users_frame(sys._getframe())
    span = frame and inspect.getframeinfo(frame, 0).positions
    if not (frame and span and span.lineno):
        return False
    place = ast.Pass(**span._asdict())
    with contextlib.suppress(SyntaxError, IndexError):
        source = ast.get_source_segment("".join(linecache.getlines(frame.f_code.co_filename)), place)
        if isinstance(call := ast.parse(f"({source})", mode="eval").body, ast.Call):
            name, flagged = ast.unparse(call.func), any(word.arg in ("training", "train") for word in call.keywords)
            return flagged or "bernoulli" in name or ("dropout" in name and len(call.args) > 2)
    return False
