"""Metrics that may be NaN, and steps that go on to their end."""

import math

import numpy as np
import pytest
import torch

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, assert_same, batch, fault, origin, state_of, training

NAN = float("nan")
RESULTS = {
    "a dict": lambda loss: {"loss": loss, "iou": torch.tensor([0.5, NAN])},
    "numbers": lambda loss: {"loss": loss.item(), "metrics": {"iou": NAN}},
    "a pair": lambda loss: (loss, torch.tensor(NAN)),
    "a pair of numbers": lambda loss: (loss.item(), np.float64(NAN)),
    "the metric first": lambda loss: (NAN, loss.item()),
    "no loss": lambda loss: {"iou": NAN},
    "a loss that was not computed": lambda loss: {"d_loss": loss.item(), "g_loss": NAN},
    "a lone metric": lambda loss: torch.tensor([NAN, 1]),
    "a perplexity": lambda loss: {"loss": loss.detach(), "ppl": (loss.detach() + 100).exp()},
    "a loss for each class": lambda loss: {"loss": loss, "loss_per_class": torch.tensor([NAN, 1])},
    "a loss that is only logged": lambda loss: {"loss": loss.item(), "loss_of_rare_class": NAN},
}


@pytest.mark.parametrize("result", RESULTS.values(), ids=list(RESULTS))
def test_a_metric_is_no_fault_is_told_once_and_costs_one_replay_at_most(result, caplog):
    model, optimizer, inner = training()
    guard, runs = sw.Guard(model, optimizer), []
    step = guard(lambda values: (runs.append(None), result(inner(values)))[1])
    for _ in range(5):
        step(batch())
    assert not guard.findings and len(runs) <= 6 and caplog.text.count("is not the loss") == 1
    assert origin(fault(step, batch(3))) == ORIGIN


@pytest.mark.parametrize(
    "form", [lambda v: v, torch.Tensor.item, lambda v: {"g_loss": v.item(), "d_loss": 1.0}, lambda v: (1.0, v.item())]
)
def test_a_bad_loss_with_finite_gradients_is_still_a_fault(form):
    model, optimizer, _ = training()

    @sw.Guard(model, optimizer)
    def step(values, size):
        loss = model(values) + size.log()
        loss.backward()
        optimizer.step()
        return form(loss)

    step(batch(), torch.ones(()))
    assert fault(step, batch(), torch.zeros(())).op == "log"


def test_an_evaluation_has_no_metrics_but_those_that_are_ignored():
    model = Model().eval()

    def evaluate(values):
        return {"loss": model(values).item(), "classes": {"cat": {"iou": NAN, "count": 1.0}}}

    assert math.isfinite(sw.Guard(model, ignore=["classes.*.iou"])(evaluate)(batch())["loss"])
    assert fault(sw.Guard(model, ignore=["classes.*.count"])(evaluate), batch()).then.endswith("classes.cat.iou")


def test_a_dropped_step_runs_to_its_end_and_returns_its_own_result():
    model, optimizer, inner = training()
    guard = sw.Guard(model, optimizer, on_fault="drop")
    step = guard(lambda values: {"loss": inner(values).item(), "ended": True})
    step(batch())
    before = state_of(model, optimizer)
    assert step(batch(3))["ended"] and [origin(finding) for finding in guard.findings] == [ORIGIN]
    assert_same(state_of(model, optimizer), before)


def test_what_is_named_as_a_loss_is_one_if_no_replay_can_tell():
    model, optimizer, inner = training()
    values = [NAN]
    assert not fault(
        sw.Guard(model, optimizer)(lambda b: {"g_loss": inner(b).item() + values.pop()}), batch()
    ).reproduced
