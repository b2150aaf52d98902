import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from tests.checks.programs import (
    batches,
    bug,
    checked,
    healthy,
    mlp,
    train,
)


def scaled(unscale, limit=1.0, **options):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), **options)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        unscale and scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), limit)
        scaler.step(optimizer)
        scaler.update()
    return model


@bug("bad-clipping", says="scaled by 65536")
def test_still_scaled(bug):
    return scaled(not bug)


@bug("bad-clipping", says="scaled by 65536")
def test_still_scaled_for_a_fused_optimizer(bug):
    return scaled(not bug, fused=True)


@healthy
def test_a_limit_that_is_scaled_too():
    return scaled(False, 0.5 * 65536)


def ordered(*acts):
    model = mlp()
    optimizer, once = torch.optim.SGD(model.parameters(), 0.1), model.parameters()
    for x, y in batches():
        for act in acts:
            {
                "backward": lambda x=x, y=y: F.cross_entropy(model(x), y).backward(),
                "clip": lambda: clip_grad_norm_(model.parameters(), 0.01),
                "clip values": lambda: clip_grad_value_(model.parameters(), 0.01),
                "clip a generator": lambda: clip_grad_norm_(once, 0.01),
                "measure": lambda: clip_grad_norm_(model.parameters(), float("inf")),
                "step": optimizer.step,
                "clear": optimizer.zero_grad,
                "zero": lambda: optimizer.zero_grad(set_to_none=False),
            }[act]()
    return model


@pytest.mark.parametrize(
    ("acts", "says"),
    [
        ("clear, backward, step, clip", "already used"),
        ("clear, backward, step, clip values", "already used"),
        ("clear, clip, backward, step", "no gradient to clip"),
        ("zero, clip, backward, step", "already used"),
        ("clear, backward, clip a generator, step", "no gradient to clip"),
        ("clear, backward, clip, backward, clip, step", "still accumulating"),
    ],
)
def test_in_the_wrong_order(acts, says):
    (problem,) = checked(ordered, *acts.split(", ")).problems
    assert problem.kind == "bad-clipping" and says in problem.message


@pytest.mark.parametrize(
    "acts",
    [
        "backward, backward, clip, step, zero",
        "clear, backward, step, measure",
        "clear, backward, clip values, step, clip",
    ],
)
def test_in_a_right_order(acts):
    report = checked(ordered, *acts.split(", "))
    assert report.problems == [] and "bad-clipping" in report.checked


@healthy
def test_gradients_that_are_put_in_place_by_hand():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for x, y in batches():
        gradients = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad.copy_(gradient)
        clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return model


@healthy
def test_a_high_limit_that_only_reads_the_norm():
    model = mlp()
    return train(model, after=lambda: clip_grad_norm_(model.parameters(), 1e9))


@healthy
def test_a_low_limit_that_is_scaled_too():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=64)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        clip_grad_norm_(model.parameters(), scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    return model
