import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sapwood as sw
from sapwood._finite import exact, reading
from tests.finite.forms import FORMS, pytestmark  # noqa: F401
from tests.guard.steps import training

OTHERS = [torch.arange(3), torch.empty(0), torch.empty(2, device="meta"), torch.nn.UninitializedParameter()]


@pytest.mark.parametrize("form", FORMS)
@given(st.sampled_from([2, 3000]), st.sampled_from([1.0, math.nan, math.inf, -math.inf]), st.data())
def test_agrees_with_isfinite(form, rows, value, data):
    tensor = torch.ones(rows, 2)
    tensor[data.draw(st.integers(0, rows - 1)), 1] = value
    tensors = [FORMS[form](tensor), torch.ones(2), *OTHERS]
    assert reading.may_hold_non_finite(tensors) != math.isfinite(value)
    expected = exact.NonFiniteKinds(math.isnan(value), value == math.inf, value == -math.inf)
    assert exact.find(tensors) == [expected] + [exact.NonFiniteKinds()] * 5


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"jagged"}))
def test_reads_the_sum_of_squares(form):
    read = reading.Reading()
    read.add("some", [FORMS[form](torch.tensor([[1.0, -2], [0, 4]])), *OTHERS, torch.ones(2)])
    assert read.fetch().own["some"] == [21, 0, 0, 0, 0, 2] and torch.is_grad_enabled()


def test_large_values_do_not_cancel_and_an_overflow_is_not_confirmed():
    large = torch.tensor([3e38, -3e38])
    assert reading.may_hold_non_finite([large]) and not exact.find([large])[0] and not exact.find_in(large.abs())
    assert not reading.may_hold_non_finite([torch.full((9000,), 6e4).half()])


def test_a_healthy_step_copies_only_inputs_and_buffers():
    model, optimizer, step = training(model=torch.nn.Sequential(torch.nn.Linear(1000, 1000), torch.nn.Linear(1000, 1)))
    guarded = sw.Guard(model, optimizer)(step)

    def allocated(run):
        with torch.profiler.profile(profile_memory=True) as profile:
            run(torch.ones(1000))
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    guarded(torch.ones(1000))
    assert allocated(guarded) - allocated(step) < model[0].weight.nbytes / 50
