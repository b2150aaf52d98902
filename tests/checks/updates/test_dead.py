import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from sapwood.checks.listener import CheckListener
from tests.checks.programs import C, Net, batches, bug, healthy, mlp, train


@bug("no-update", says="8 backward passes")
def test_a_loop_without_a_step(bug):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()  # <- here
        if not bug:
            optimizer.step()
    return model


@bug("no-update", says="GradScaler")
def test_a_fused_optimizer_whose_every_step_is_left_out(bug):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for x, _ in batches():
        optimizer.zero_grad()
        scaler.scale((model(x) + (-100 if bug else 100)).sqrt().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def test_a_run_in_which_every_check_has_failed_does_not_pass(monkeypatch):
    monkeypatch.setattr(CheckListener, "_before_call", lambda *_: 1 / 0)
    with sw.check() as report:
        train(mlp())
    assert not report.checked and "Nothing could be checked" in report.problems[0].message


@pytest.mark.parametrize("steps", [1, 8])
def test_weights_that_are_nan(steps):
    with sw.check(model := mlp()) as report:
        train(model, lambda x, _: (model(x) - 100).sqrt().mean(), batches(steps=steps))
    (problem,) = report.problems
    assert (problem.kind, problem.name) == ("weights-not-finite", "0.weight") and "sapwood run" in problem.fix


@healthy
def test_a_weight_that_forbids_a_class_with_inf():
    model = Net(lambda m, x: m.body(x) + m.prior, body=mlp(), prior=nn.Parameter(torch.tensor([0, 0, -torch.inf])))
    return train(model, lambda x, y: F.cross_entropy(model(x), y % (C - 1)))


@bug("all-gradients-zero", says="equal rewards")
def test_rewards_that_are_all_equal(bug):
    def loss(x, y):
        rewards = torch.ones(len(x)) if bug else x[:, 0]
        return ((rewards - rewards.mean()) * F.cross_entropy(model(x), y, reduction="none")).mean()

    return train(model := mlp(), loss)


@bug("all-gradients-zero", says="none has moved")
def test_a_loss_that_is_computed_in_numpy(bug):
    def loss(x, y):
        out = model(x)
        return torch.tensor((out.detach().numpy() ** 2).mean(), requires_grad=True) if bug else out.square().mean()

    return train(model := mlp(), loss)


@healthy
def test_an_optimizer_that_needs_no_gradients():
    class Search(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.01)

    model = mlp()
    optimizer = Search(model.parameters(), {})
    for _ in range(4):
        optimizer.step()
    return model
