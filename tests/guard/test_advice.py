"""The reason behind a reason, and advice that leaves a sane step. The cases are model-labelled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sapwood as sw
from tests.guard.steps import fault


def finding_of(loss_of, value, *, at=(3, 0), steps=2, size=1.0):
    """Train `loss_of(h, x)`, in which `h` is about `x`, and then put `value` into the batch."""
    torch.manual_seed(0)
    model = nn.ParameterList([torch.ones(())])
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    @sw.Guard(model, optimizer, core_dir=None)
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model[0] * batch["x"], batch["x"]).mean()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(steps):
        step({"x": size * (torch.rand(6, 3) + 1)})
    x = size * (torch.rand(6, 3) + 1)
    x[at] = value
    return fault(step, {"x": x})


LABELS = torch.zeros(6, dtype=torch.long)
STABLE = {
    "sigmoid": (lambda h, x: h.sigmoid().log(), -200, 0, "sigmoid", "F.logsigmoid(z)"),
    "complement": (lambda h, x: (1 - torch.sigmoid(h)).log(), 30, 0, "saturated, on an input of 30", "logsigmoid(-z)"),
    "picked": (lambda h, x: F.softmax(h, 1)[range(6), LABELS].log(), -200, 0, "softmax", "log_softmax(z)"),
    "underflow": (lambda h, x: h.exp().sum(1).log(), -200, slice(None), "3 terms, all 0; for the first", "logsumexp"),
    "overflow": (lambda h, x: (9 * h).exp().sum(dim=1).log(), 12, 0, "overflowed", "torch.logsumexp(z, dim)"),
    "softplus": (lambda h, x: torch.log(1 + (9 * h).exp()), 12, 0, "overflowed", "F.softplus(z)"),
    "share": (lambda h, x: ((9 * h[:, 0]).exp() / (9 * h).exp().sum(1)).log(), 12, 0, "overflowed", "cross_entropy"),
}


@pytest.mark.parametrize("name", STABLE)
def test_the_stable_form_is_tried_and_no_clamp_is_offered(name):
    loss_of, value, column, because, fix = STABLE[name]
    finding = finding_of(loss_of, value, at=(3, column))
    assert because in finding.because
    assert fix in finding.fix and "tried: the step is then finite" in finding.fix and "clamp" not in finding.fix


def test_a_sigmoid_elsewhere_is_not_blamed_for_a_zero_of_the_data():
    finding = finding_of(lambda h, x: h.sigmoid().log() + h * x.log(), 0)
    assert finding.because.endswith("that comes from the data: the input x holds 0 at [3, 0]")
    assert finding.fix.startswith("if 0 marks a missing value in the input x") and "logsigmoid" not in finding.fix


@pytest.mark.parametrize(
    "moved",
    [
        lambda x: x.T[1:].T * 2,
        lambda x: x[torch.tensor([5, 3, 0])].double(),
        lambda x: torch.cat([x + 1, x]).flip(0) / 1000,
        lambda x: x.gather(1, LABELS[:, None] + 2).expand(6, 4),
    ],
)
def test_an_element_is_followed_to_its_place_in_the_data(moved):
    finding = finding_of(lambda h, x: h.sum() / moved(x), 0, at=(3, 2))
    assert finding.because.endswith("the input x holds 0 at [3, 2]")


def test_a_zero_that_the_step_wrote_into_its_argument_is_not_called_data():
    finding = finding_of(lambda h, x: h.sum() * x.clone().mul_(x < 5).log(), 9)
    assert finding.op == "log" and "data" not in finding.because


def test_a_mark_in_the_data_that_overflows():
    finding = finding_of(lambda h, x: h + x.half(), 65535, size=2000)
    assert "the input x holds 65535 at [3, 0]" in finding.because and finding.fix.startswith("check the data")


@pytest.mark.parametrize("steps", [0, 2])
def test_a_clamp_that_leaves_a_vast_loss_is_not_offered(steps):
    finding = finding_of(lambda h, x: h.sum() / (x - 5).abs(), 5, steps=steps)
    assert finding.fix.startswith("leave out the terms whose divisor is 0") and finding.fix.endswith("then finite")


def test_with_no_sane_change_the_finding_says_that_the_finite_one_is_no_cure():
    finding = finding_of(lambda h, x: (h - 5).abs().rsqrt() ** 8, 5)
    assert finding.fix.startswith("this is not a real fix: ") and "but with a loss of" in finding.fix


def test_a_count_is_clamped_to_one():
    finding = finding_of(lambda h, x: (h * (x > 0)).sum(1) / (x > 0).sum(1), -1, at=3)
    assert "gave a count of 0 over 3 elements" in finding.because and "count.clamp_min(1); tried" in finding.fix


def test_a_distance_that_divides_gets_its_eps_inside_the_root():
    finding = finding_of(lambda h, x: (h[:, 0] - h[:, 1]) / (h[:, :1] - h[:, 1:]).square().sum(1).sqrt(), 1, at=3)
    assert "the difference of two equal values, 1" in finding.because and "eps inside the root" in finding.fix


def test_the_advice_for_a_float16_input_casts_it():
    finding = finding_of(lambda h, x: h.half().exp().float().tanh(), 12)
    assert "x.float()" in finding.fix and "tried" in finding.fix


def test_a_value_far_outside_the_domain_is_no_evidence_of_a_mistake_in_the_line_that_made_it():
    def loss_of(h, x):
        contrast = h * 2
        return contrast**0.3

    assert "mistake" not in finding_of(loss_of, -1).fix
