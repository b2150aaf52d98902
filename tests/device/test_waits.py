"""How often Sapwood makes the host wait for the device."""

import gc

import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood import _torch


class Signed(torch.optim.Optimizer):
    """Stands for another package's optimizer."""

    def __init__(self, parameters, fused):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter.sub_(momentum.lerp_(parameter.grad, 0.1).sign(), alpha=0.01)


def with_a_tensor_for_the_rate(parameters, fused):
    parameters = list(parameters)
    return torch.optim.SGD(parameters, torch.tensor(0.01).to(parameters[0].device))


def run_of(
    device,
    layers=1,
    fused=False,
    scaled=False,
    updates=True,
    clips=False,
    collects=False,
    dtype=torch.float32,
    optimizer=torch.optim.AdamW,
):
    model = nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(8, 8), nn.BatchNorm1d(8)))).to(device, dtype)
    optimizer = optimizer(model.parameters(), fused=fused or None)
    scaler = torch.amp.GradScaler(device.type, init_scale=4.0, enabled=scaled)
    x = torch.randn(4, 8).to(device, dtype)

    def step():
        loss = model(x).square().mean()
        scaler.scale(loss).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if updates:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        if collects:
            gc.collect(0)
        return loss.detach()

    return model, optimizer, scaler, step


def settled(waits, step):
    """The waits of a step, once the first steps have shown what it does."""
    for _ in range(5):
        step()
    return waits(step)


KINDS = [
    ({}, 1),
    ({"layers": 3}, 1),
    ({"fused": True}, 1),
    ({"scaled": True}, 1),
    ({"fused": True, "scaled": True}, 1),
    ({"clips": True}, 1),
    ({"clips": True, "scaled": True}, 1),
    ({"updates": False}, 1),
    ({"dtype": torch.bfloat16}, 1),
    ({"optimizer": Signed}, 1),
    ({"optimizer": with_a_tensor_for_the_rate}, 1),
    ({"collects": True}, 1),
]


def name_of(value):
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key}={getattr(item, '__name__', item)}" for key, item in value.items())


@pytest.mark.parametrize(("kind", "added"), KINDS, ids=name_of)
def test_a_healthy_step(device, waits, kind, added):
    model, optimizer, scaler, step = run_of(device, **kind)
    assert settled(waits, sw.Guard(model, optimizer, scaler=scaler)(step)) - settled(waits, step) == added


@pytest.mark.parametrize(("kind", "added"), KINDS, ids=name_of)
def test_a_watched_step(device, waits, kind, added):
    *_, step = run_of(device, **kind)
    with sw.watch():
        watched = settled(waits, step)
    assert watched - settled(waits, step) == (added if kind.get("updates", True) else 0)


def test_the_watch_does_not_wait_while_a_graph_is_captured(device, simulated, waits, monkeypatch):
    *_, step = run_of(device, optimizer=torch.optim.SGD)
    plain = settled(waits, step)
    with sw.watch(), monkeypatch.context() as patch:
        assert settled(waits, step) == plain + 1
        patch.setattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: True, raising=False)
        assert waits(step) == plain


def test_paged_optimizer_state_is_not_read_at_each_step(device):
    """It is managed memory that torch takes for a CPU tensor, and a read on the host moves it off the device."""
    model, optimizer, _, step = run_of(device, optimizer=Signed)
    paged = optimizer.state[model[0].weight]["paged"] = torch.zeros(1009)
    reads = []

    class Reads(_torch.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            reads.extend(leaf for leaf in sw.tree.leaves(args) if getattr(leaf, "shape", None) == paged.shape)
            return operator(*args, **kwargs or {})

    with sw.watch():
        for _ in range(5):
            step()
        with Reads():
            step(), step()
            paged.sum()
    assert len(reads) == 1


class Launches(_torch.DispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not (operator.is_view or "empty" in operator.name())
        return operator(*args, **kwargs or {})


def test_the_operators_that_a_healthy_step_adds_do_not_grow_with_the_model(device):
    def launches(step):
        with Launches() as seen:
            step()
        return seen.count

    def added(layers):
        model, optimizer, _, step = run_of(device, layers)
        return settled(launches, sw.Guard(model, optimizer)(step)) - settled(launches, step)

    assert 0 < added(1) == added(3) < 20


def test_a_trace_does_not_read_each_parameter(device, waits):
    def added(layers):
        model, optimizer, _, step = run_of(device, layers=1)
        unused = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers)).to(device)
        return settled(waits, sw.Guard([model, unused], optimizer, every_op=True)(step))

    assert added(1) == added(10)
