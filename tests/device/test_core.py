"""A core opens anywhere."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, batch, fault, origin, training


def core_from(device, model=None):
    model, optimizer, step = training(model=(model or Model()).to(device))
    sw.Guard(model, optimizer)(step)(sw.to_device(batch(), device))
    return sw.Core.load(fault(sw.Guard(model, optimizer)(step), sw.to_device(batch(3), device)).core_path)


@pytest.mark.parametrize(("written", "replayed"), [(True, True), (True, False), (False, True)])
def test_replays_where_the_model_now_is(device, written, replayed, caplog):
    core = core_from(device if written else "cpu")
    model, optimizer, step = training(model=Model().to(device if replayed else "cpu"))
    guard = sw.Guard(model, optimizer)
    assert origin(guard.replay(core, step)) == ORIGIN
    model.length.eps = 1e-6
    assert guard.replay(core, step) is None
    assert ("kernels and random numbers differ" in caplog.text) == (written != replayed)


def test_what_was_on_the_cpu_stays_there(device):
    model, seen = nn.Linear(1, 1).to(device), set()
    guard = sw.Guard(model, on_fault="skip")

    def step(x, lengths):
        seen.add((x.device, lengths.device.type))
        return model(x).sum() / 0

    guard(step)(torch.ones(1).to(device), torch.ones(1))
    assert guard.replay(guard.findings[0].core_path, step).op == "div" and seen == {(device, "cpu")}


def test_another_ranks_core_brings_its_random_state_along(device):
    model = nn.Linear(1, 1).to(device)
    torch.manual_seed(1)
    first = torch.rand(1, device=device)

    def step(x):
        return (torch.rand(1, device=device) - x).log()

    torch.manual_seed(1)
    core = sw.Core.load(fault(sw.Guard(model)(step), first).core_path)
    other = f"{device.type}:5"
    core.contents["devices"] = dict.fromkeys(core.contents["devices"], other)
    core.contents["random"][other] = core.contents["random"].pop(str(device))
    assert sw.Guard(model).replay(core, step).op == "log"


def test_the_origin_runs_again_on_its_own_device(device):
    output = core_from(device).rerun_op()
    assert output.device == device and output.isinf().any()


def test_opens_in_a_process_that_has_no_such_device(device, monkeypatch):
    code = f"""
import sapwood as sw
from tests.guard.steps import training
core, (model, optimizer, step) = sw.Core.load({core_from(device).path!r}), training()
print(core.rerun_op().device, sw.Guard(model, optimizer).replay(core, step).op)
"""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    start = f"import sys; sys.path = {sys.path!r}"
    assert subprocess.check_output([sys.executable, "-c", start + code], text=True) == "cpu sqrt\n"
