"""Reported faults, and origins behind a check, an assert or a second derivative. The cases are model-labelled."""

import re

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal

from tests.watching.loader_cases import CASES
from tests.watching.test_findings import failure


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_reported_fault_has_its_origin_its_sample_and_its_fix(case):
    finding = failure(case.train, strict=True, core_dir=None)
    assert finding.op in case.ops and (finding.line, finding.indices) == (case.line, case.indices)
    assert re.search(case.fix, finding.fix)


@pytest.mark.parametrize(
    ("score", "because"),
    [
        (lambda h, x: Normal(h, x + 0 * h).log_prob(x), "Normal's scale is -2 at [5, 0]"),
        (lambda h, x: Bernoulli(logits=h).log_prob(x), "Bernoulli's sample is -2 at [5, 0]"),
    ],
)
def test_a_finite_value_that_a_distribution_refuses_outside_any_module(score, because):
    model, x = nn.Linear(1, 1), torch.ones(8, 1)
    x[5] = -2
    finding = failure(lambda: score(model(x), x).sum().backward(), raises=ValueError)
    assert finding.because.startswith(because) and finding.rows == [5] and finding.file == __file__


def test_a_nan_that_a_solver_turns_into_a_step_of_zero():
    model, levels = nn.Linear(2, 2), torch.ones(4, 2)
    levels[3] = -1

    def solve(levels):
        slopes = model(levels) - levels.sqrt()
        dt = 1 / slopes.abs().max().detach()
        if not dt.isfinite():
            dt = torch.zeros(())
        assert dt > 0, "underflow in dt"

    finding = failure(solve, levels, raises=AssertionError)
    assert (finding.op, finding.rows) == ("sqrt", [3])


@pytest.mark.parametrize(("power", "origin"), [(0.5, "backward of pow"), (1.5, "second derivative of pow")])
def test_the_blame_is_with_the_first_derivative_that_is_not_finite(power, origin):
    model, points = nn.Sequential(nn.Linear(2, 1), nn.Tanh()), torch.rand(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    points[5] = 0
    points.requires_grad_()

    def loop():
        u = model(points) * (2 - points.square().sum(1, keepdim=True) ** power)
        (first,) = torch.autograd.grad(u, points, torch.ones_like(u), create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        second.square().mean().backward()
        optimizer.step()

    assert failure(loop).origin == origin
