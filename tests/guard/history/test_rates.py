"""Each parameter group has a learning rate of its own."""

import math

import pytest
import torch

from sapwood.guard.history import charts, steps
from sapwood.guard.history.steps import Gradients, Step
from tests.guard.history.runs import Run, batch
from tests.guard.steps import fault


def in_two_groups(parameters, lr):
    parameters = list(parameters)
    return torch.optim.SGD([{"params": parameters[:2], "lr": 1e-4}, {"params": parameters[2:]}], lr=lr)


def train(run, head_rates, count=100):
    for number in range(count):
        run.optimizer.param_groups[1]["lr"] = head_rates.get(number, 0.01)
        run.step(batch(number))


def test_the_group_whose_rate_rose_is_named():
    finding = fault(train, Run(optimizer=in_two_groups), dict.fromkeys(range(50, 100), 10.0))
    assert [line for line in finding.history if "learning rate" in line] == [
        "the learning rate of parameter group 1 rose from 0.01 to 10",
        "the learning rate of parameter group 0 stayed at 0.0001",
    ]


def test_a_surge_of_one_update_in_a_later_group():
    finding = fault(train, Run(optimizer=in_two_groups), {20: 1e30})
    assert "the learning rate of parameter group 1 rose from 0.01 to 1e+30 at step 20" in finding.history


def test_after_a_roll_back_updates_are_left_out_while_that_groups_rate_is_high():
    run = Run(optimizer=in_two_groups, rollback=10)
    train(run, dict.fromkeys(range(50, 70), 10.0))
    (finding,) = run.guard.findings
    assert finding.undone[1].endswith("while the learning rate is above 0.02")
    assert [step.outcome for step in run.guard.history][69:71] == ["skipped", "ok"]


def test_the_rates_are_stored_and_plotted():
    run = Run(optimizer=in_two_groups)
    train(run, {3: 0.05}, count=6)
    history = steps.from_text(steps.to_text(run.guard.history))
    assert history[3].rates == (1e-4, 0.05)
    (chart,) = [chart for chart in charts.plot_of(history, None).charts if chart.title == "learning rate"]
    assert chart.values["group 1"][3] == "0.05" and chart.values["group 0"][3] == "0.0001"


def step_with(number, **norms):
    squares = torch.tensor(list(norms.values())).square()
    part = Gradients(squares.sum().sqrt().item(), tuple(norms), squares.numpy().tobytes())
    return Step(number, grad_norm=part.norm, gradients=(part,))


def test_a_norm_that_has_overflowed_spoils_neither_the_modules_norms_nor_their_choice():
    history = [step_with(number, a=1.0, b=2.0, c=3.0, d=4e3, e=5e3) for number in range(3)]
    history.append(step_with(3, a=1.0, b=2.0, c=3.0, d=4e9, e=math.inf))
    assert history[-1].module_norms == pytest.approx({"a": 1, "b": 2, "c": 3, "d": 4e9, "e": math.inf})
    chart = charts.plot_of(history, None).charts[-1]
    assert list(chart.paths) == ["e", "d", "c"] and chart.is_logarithmic
