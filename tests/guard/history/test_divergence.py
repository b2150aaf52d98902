import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood.guard.history.divergence import growth_in
from sapwood.guard.history.steps import Step
from tests.guard.history.runs import Run, batch, spoiled
from tests.guard.steps import fault


@pytest.mark.parametrize("since", [0, 2, 50])
def test_a_divergence_is_blamed_on_the_run(since):
    run = Run()
    finding = fault(run.train, range(100), rates=dict.fromkeys(range(since, 100), 30.0))
    assert finding.diverged_since == since + 1
    assert "the weights are finite but have diverged" in finding.headline and "intact" not in str(finding)
    assert finding.fix.startswith("skipping will not help") and finding.rows is None
    line, grown, module, rate, _ = finding.history
    assert line.startswith("loss ") and "█x" in line
    assert grown.startswith(f"the loss has been growing since step {since + 1}, from ")
    assert module.startswith("the gradients grew in several modules at once, and most in module ")
    assert rate == "the learning rate " + ("rose from 0.02 to 30" if since else "stayed at 30")


def test_one_update_can_do_it():
    finding = fault(Run().train, range(30), rates={20: 1e30})
    assert finding.diverged_since == 21 and finding.history[1].startswith("the weights have grown over 1,000,000 times")
    assert finding.history[2] == "the learning rate rose from 0.02 to 1e+30 at step 20"


def test_the_module_that_grew_first_is_named():
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("late", "early")})
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    guard = sw.Guard(model, optimizer, core_dir=None)

    @guard
    def step(late, early):
        optimizer.zero_grad()
        (model["late"](torch.tensor([late])) + model["early"](torch.tensor([early]))).backward()
        optimizer.step()

    for sizes in [(1.0, 1.0)] * 20 + [(1.0, 50.0), (1e6, 1e3), (1e12, 1e4)]:
        step(*sizes)
    assert fault(step, 1e39, 1.0).history[1:3] == (
        "the gradient norm has been growing since step 20, from 1.414 to 1e+12",
        "the gradients grew first in module early",
    )


@pytest.mark.parametrize("earlier", [{}, {49: [1]}, {20: [1], 21: [2]}])
def test_a_bad_batch_is_not(earlier):
    run = Run(lr=0.001)
    run.train(range(50), spoiled(earlier))
    data = batch(50)
    data["x"][3] = 1e38
    finding = fault(run.step, data)
    assert finding.diverged_since is None and finding.headline.endswith("the weights are intact.")
    assert len(finding.history) == 1


@pytest.mark.parametrize(
    ("losses", "since"),
    [
        ([4.0, 30.0, 1e4, 4e9], 1),
        ([2.0] * 50 + [2.0 * 1.1**step for step in range(60)], 52),
        ([-3.0] * 50 + [5.0, 900.0], 50),
        ([2.0] * 50 + [90.0, 80.0, 2.0], None),
        ([2.0] * 50 + [90.0], None),
        ([2.0 * 0.8**step for step in range(100)] + [1e-6, 1e-5], None),
        ([2.17, 1.4, 6.5, 6.0], None),
        ([-1e-8, 0.02, 0.5, 0.3], None),
        ([0.0] * 9, None),
        ([], None),
    ],
)
def test_since_when(losses, since):
    growth = growth_in([Step(number, loss) for number, loss in enumerate(losses)])
    assert (growth and growth.since) == since


def test_a_level_that_has_long_been_higher_is_not_said_to_grow():
    growth = growth_in([Step(number, 2.0 if number < 50 else 6.0) for number in range(300)])
    assert growth.lines() == ["the loss has stayed high since step 50, from 2 to 6"]
