"""Dropout, or updates of BatchNorm's statistics, while a model is evaluated."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sapwood._observe.calls import Call, Observer
from sapwood._observe.sites import Site, users_frame
from sapwood.checks.evidence import bytecode, stack
from sapwood.checks.evidence.marks import Marks, inputs, sampled_rows, tensors_of
from sapwood.checks.evidence.probe import Probe
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run

_ACTS = ("bernoulli", "dropout", "batch_norm", "attention")


def _training_act(call: Call) -> str | None:
    """What this operator does that belongs to training alone."""
    if call.site.phase != "forward" or not any(word in call.site.op for word in _ACTS):
        return None
    if "batch_norm" in call.site.op:
        only_reads = call.site.op.endswith(("no_training", "no_update"))  # test_flops_that_are_counted_in_eval_mode
        return "BatchNorm updated its statistics" if call.written() and not only_reads else None
    given = call.named()
    dropping = call.schema.name == "bernoulli_" or given.get("train") or given.get("dropout_p")
    return "Dropout was active" if dropping else None


@dataclass(eq=False)
class _Inference:
    """The calls from one line of a model in train mode under no_grad: their samples, and the use of their outputs."""

    model: nn.Module
    act: str
    layer: nn.Module
    """The BatchNorm that was updated, or else the model."""
    samples: Counter[tuple[int, int]] = field(default_factory=Counter)
    """How often each came between two updates."""
    scored: bool = False
    teaches: bool = False


class TrainModeInEval(Check):
    """Finds dropout or BatchNorm that is active in eval mode, and a model in train mode that is scored under no_grad.

    Monte Carlo dropout is told by an explicit `training=True`, or by the same samples being scored several times.
    """

    kind = "train-mode-in-eval"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._active_in_eval: dict[Site, tuple[nn.Module, str]] = {}
        self._act: str | None = None  # of the outermost call
        self._norm: nn.Module | None = None  # the first BatchNorm that it updated
        self._inferences: dict[stack.Place, _Inference] = {}
        self._outputs = Marks[_Inference]()
        self._trained_on: set[int] = set()
        self._evaluated = self._scored_inside = False

    def after(self, call: Call, result: Any) -> None:
        if (running := self.run.running) and (act := _training_act(call)):
            if not running[-1].training and not _is_asked_for(call):
                self._active_in_eval[call.site] = running[-1], act
            parts = running if running[0].training else list(running[0].modules())[1:]  # `model.training = False`
            if parts and all(module.training for module in parts) and self._norm is None:
                self._act = act
                if "batch_norm" in call.site.op:
                    self._norm = running[-1]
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
            inference = self._inferences.setdefault(stack.here(), _Inference(module, self._act, self._norm or module))
            inference.samples.update((sample, self.run.updates) for sample in _samples(arguments))
            inference.scored |= self._scored_inside
            self._outputs.set(tensors_of(result), inference)
        self._act, self._norm, self._scored_inside = None, None, False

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
                probe.outputs(observers=[_InEvalMode(probe, self._active_in_eval)])
                self._evaluated = True
        if not self._evaluated and not self._inferences:
            raise NotMade("no model was evaluated, and none could be called again")
        for site, (module, act) in self._active_in_eval.items():
            fix = "Make it follow eval(): pass training=self.training, or a dropout_p of 0, or use a registered layer."
            yield self.problem(module, site, f"{act} although the module was in eval mode.", fix)
        for place, each in self._inferences.items():
            # See test_pseudo_labels_and_samples_in_train_mode, test_an_accuracy_on_the_training_batch.
            serves_training = each.teaches or any(sample in self._trained_on for sample, _ in each.samples)
            is_monte_carlo = each.samples.total() >= 2 * len(each.samples)  # test_monte_carlo_dropout
            if each.scored and not serves_training and not is_monte_carlo and self.run.trains(each.model):
                message = f"The model was scored under no_grad, on data that it did not train on. {each.act}."
                yield self.problem(each.layer, place, message, "Call eval() before evaluating, and train() after.")


@dataclass
class _InEvalMode(Observer):
    """Finds what acts as in training in a probe. A layer that the model does not know counts as part of its caller."""

    probe: Probe
    found: dict[Site, tuple[nn.Module, str]]

    def after(self, call: Call, result: Any) -> None:
        act = _training_act(call)
        if act is None:
            return
        module = self.probe.module_at(call.site)
        if not module.training and not _is_asked_for(call):
            self.found[call.site] = module, act


def _is_loss(call: Call) -> bool:
    return "loss" in call.site.op or "cross_entropy" in call.site.op


def _samples(arguments: Any) -> list[int]:
    """Digests of the rows of a call's first tensor."""
    return [hash(row.tobytes()) for tensor in tensors_of(arguments)[:1] for row in sampled_rows(tensor).numpy()]


def _is_asked_for(call: Call) -> bool:
    """Tell whether the user's call says for itself when it draws (test_dropout_that_is_asked_for)."""
    frame = users_frame(sys._getframe())
    if frame is None:
        return False
    given = bytecode.arguments(frame)
    if not {"training", "train"}.isdisjoint(given.keywords):
        return True
    callee = next(inner for inner in stack.frames() if inner.f_back is frame)
    if callee.f_globals.get("__name__") == "torch.nn.functional":
        return "dropout" in callee.f_code.co_name and given.total > 2
    if call.site.op not in ("bernoulli", "native_dropout") or stack.direct_caller() is not frame:
        return False
    return "scaled_dot_product_attention" not in frame.f_code.co_names  # which draws by these too
