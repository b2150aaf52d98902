"""After the first steps, a plain one has only its gradients and its loss read. It must miss nothing by that."""

import math

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.steps import fault

RETURNS = {"a tensor": lambda loss: loss, "a float": lambda loss: loss.item(), "a dict": lambda loss: {"loss": loss}}


def plain_run(returned=RETURNS["a tensor"], steps=5):
    """A guard that has seen `steps` healthy steps, its step, and their losses and norms as the step saw them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer, seen = torch.optim.Adam(model.parameters(), lr=0.01), []
    guard = sw.Guard(model, optimizer, core_dir=None)

    @guard
    def step(x, offset=0.0, then=None):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        seen.append((loss.item(), torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()))
        optimizer.step()
        if then is not None:
            then(model)
        return returned(loss + offset)

    for _ in range(steps):
        step(torch.randn(8, 3))
    return guard, step, seen, optimizer


@pytest.mark.parametrize("returned", RETURNS.values(), ids=RETURNS)
def test_the_history_has_every_steps_numbers(returned):
    guard, _, seen, _ = plain_run(returned, steps=110)
    assert [step.loss for step in guard.history] == [loss for loss, _ in seen]
    assert [step.grad_norm for step in guard.history] == pytest.approx([norm for _, norm in seen], rel=1e-5)
    assert {step.lr for step in guard.history} == {0.01}


@pytest.mark.parametrize("returned", RETURNS.values(), ids=RETURNS)
@pytest.mark.parametrize("offset", [math.nan, math.inf])
def test_a_bad_loss_with_finite_gradients(returned, offset):
    _, step, *_ = plain_run(returned)
    assert fault(step, torch.randn(8, 3), offset).step == 5


def test_bad_gradients():
    _, step, *_ = plain_run()
    finding = fault(step, torch.randn(8, 3).index_fill(0, torch.tensor(2), math.nan))
    assert (finding.rows, finding.weights) == ([2], "intact")


def test_a_second_backward_pass_after_the_update():
    _, step, *_ = plain_run()
    finding = fault(step, torch.randn(8, 3), then=lambda model: (model[2].bias * 0).sqrt().sum().backward())
    assert finding.op == "sqrt"


def test_a_buffer_that_comes_later():
    _, step, *_ = plain_run()
    finding = fault(step, torch.randn(8, 3), then=lambda model: model.register_buffer("mean", torch.zeros(2) / 0))
    assert "mean" in str(finding)


def test_a_learning_rate_that_goes_bad():
    _, step, _, optimizer = plain_run()
    optimizer.param_groups[0]["lr"] = math.nan
    finding = fault(step, torch.randn(8, 3))
    assert (finding.weights, finding.because) == ("intact", "the learning rate was NaN")
    assert all(parameter.isfinite().all() for parameter in optimizer.param_groups[0]["params"])
