import functools

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.history.runs import Run


def half_step(optimizer, weight=1.0, **options):
    model = nn.Linear(4, 1, bias=False).half()
    nn.init.constant_(model.weight, weight)
    optimizer = optimizer(model.parameters())

    @sw.Guard(model, optimizer, core_dir=None, **options)
    def step(slope):
        optimizer.zero_grad()
        (model.weight * slope).float().sum().backward()
        optimizer.step()

    return step


def test_an_eps_of_zero_is_told_before_the_update(caplog):
    with pytest.raises(sw.NonFiniteError):
        half_step(torch.optim.Adam)(0.0)
    assert caplog.messages[0].startswith("Adam's eps of 1e-08 is 0 in float16, so an update will divide by 0")


@pytest.mark.parametrize("settings", [{"eps": 1e-4}, {"fused": True}])
def test_an_eps_that_works_is_not(settings, caplog):
    half_step(functools.partial(torch.optim.Adam, **settings))(0.0)
    assert not caplog.messages


def test_float16_weights_near_overflow_are_told_once(caplog):
    step = half_step(functools.partial(torch.optim.SGD, lr=4096.0), weight=16384.0)
    for _ in range(8):
        step(-1.0)
    [message] = caplog.messages
    assert message.startswith("step 3: the weight weight has reached 32768, and float16 overflows above 65504")


def test_and_so_is_the_optimizers_state(caplog):
    step = half_step(functools.partial(torch.optim.Adam, eps=1e-4))
    for _ in range(3):
        step(4500.0)
    [message] = caplog.messages
    assert message.startswith("step 1: the optimizer's weight.exp_avg_sq has reached 4")


def test_a_scale_that_keeps_falling_is_told_once(caplog):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler("cpu", 2.0**30)

    @sw.Guard(model, optimizer, scaler=scaler, on_spike=None)
    def step(slope):
        optimizer.zero_grad()
        scaler.scale(model.weight.half().float().sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in range(30):
        step(1.0)
    assert not caplog.messages  # it has only come down from its first value
    for number in range(30):
        step(1.2**number)
    [message] = caplog.messages
    assert "the loss scale keeps falling, from 32768 to 512." in message


def test_float32_is_left_alone(caplog):
    run = Run(optimizer=torch.optim.Adam)
    run.model[0].bias.data[0] = -1e5
    run.train(range(3))
    assert not caplog.messages
