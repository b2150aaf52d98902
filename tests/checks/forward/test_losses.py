import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.programs import (
    C,
    N,
    bug,
    checked,
    healthy,
    mlp,
    train,
)


def with_loss(function, out=C):
    model = mlp(out)
    return train(model, lambda x, y: function(model(x), x, y))


@bug("loss-input", says="the output of sigmoid")
def test_a_sigmoid_before_bce_with_logits(bug):
    def loss(out, x, y):
        out = out.sigmoid() if bug else out  # <- here
        return F.binary_cross_entropy_with_logits(out.squeeze(1), (y > 0).float())

    return with_loss(loss, 1)


@bug("loss-input", "3", "the output of softmax")
def test_a_softmax_layer_before_cross_entropy(bug):
    return train(nn.Sequential(*mlp(), nn.Softmax(1) if bug else nn.LogSoftmax(1)))


@bug("loss-input", says="positive numbers")
def test_logits_for_nll_loss(bug):
    return with_loss(lambda out, x, y: F.nll_loss(out if bug else out.log_softmax(1), y))  # <- here


@bug("loss-input", says="kl_div")
def test_probabilities_for_kl_div(bug):
    def loss(out, x, y):
        student = out.softmax(1) if bug else out.log_softmax(1)  # <- here
        return F.kl_div(student, x[:, :C].softmax(1), reduction="batchmean")

    return with_loss(loss)


@bug("loss-input", says="Categorical")
def test_probabilities_for_a_policys_logits(bug):
    def loss(out, x, y):
        return -torch.distributions.Categorical(logits=out.softmax(1) if bug else out).log_prob(y).mean()  # <- here

    return with_loss(loss)


@bug("loss-input", says="sum to 1")
def test_an_ensembles_probabilities(bug):
    def loss(out, x, y):
        mean = (out.softmax(1) + (2 * out).softmax(1)) / 2
        return F.cross_entropy(mean if bug else mean.log(), y)

    return with_loss(loss)


@healthy
def test_other_losses():
    def loss(out, x, y):
        focal = F.nll_loss((1 - out.softmax(1)) ** 2 * out.log_softmax(1), y)
        picked = -F.nll_loss(out.softmax(1), y, reduction="none")
        cosine = F.cross_entropy(F.normalize(out.relu() + 1), y) + F.cross_entropy(out.sigmoid() * 20, y)
        return focal - picked.log().mean() + cosine + F.binary_cross_entropy(out.sigmoid(), x[:, :C].sigmoid())

    return with_loss(loss)


@healthy
def test_log_probabilities_weighted_by_rewards():
    return with_loss(lambda out, x, y: F.nll_loss(out.log_softmax(1) * x[:, :1], y))


@pytest.mark.parametrize("distance", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, nn.MSELoss()])
def test_a_column_in_a_distance(distance):
    (problem,) = checked(with_loss, lambda out, x, y: distance(out, x[:, 0]), 1).problems
    assert problem.kind == "loss-broadcast" and "[6, 1] and [6]" in problem.message


@bug("loss-broadcast")
def test_a_td_target(bug):
    def loss(q, x, y):
        target = (x[:, 0] if bug else x[:, :1]) + 0.9 * q.detach().max(1, keepdim=True).values  # <- here
        return F.smooth_l1_loss(q.gather(1, y[:, None]), target) / 2

    return with_loss(loss)


@bug("loss-broadcast")
def test_weights_in_a_column(bug):
    def loss(out, x, y):
        return (F.cross_entropy(out, y, reduction="none") * (x[:, :1] if bug else x[:, 0]).abs()).sum() / N  # <- here

    return with_loss(loss)


PAIRS = {
    "ranking": lambda out, x: F.softplus(out[:, :1] - 2 * out[:, 1]).mean(),
    "energy": lambda out, x: (out[:, 0][:, None] - x[:, 0]).abs().mean(),
    "nearest": lambda out, x: (out[:, :1] - x[:, 0]).abs().min(1).values.mean(),
    "masked": lambda out, x: ((out[:, :1] - x[:, 1]).square() * torch.eye(N)).mean(),
    "density": lambda out, x: -(-(out[:, :1] - x[:, 2]).square()).exp().sum(1).log().mean(),
    "kernel": lambda out, x: (-(out[:, :1] - x[:, 3]).square() / 2).exp().mean(),
}


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_that_are_wanted(name):
    assert checked(with_loss, lambda out, x, y: PAIRS[name](out, x)).problems == []


@bug("loss-broadcast")
def test_the_residual_of_a_physics_informed_net(bug):
    def loss(x, _):
        (slopes,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        residual = slopes[:, :1] - (x[:, 0] if bug else x[:, :1]).cos()  # <- here
        return residual.square().mean() + model(x).square().mean()

    return train(model := mlp(1), loss)
