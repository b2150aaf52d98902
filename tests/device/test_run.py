"""Checkpoints and meters."""

import pytest
import torch

import sapwood as sw
from tests.guard.steps import Model, assert_same, batch, state_of, training


@pytest.mark.parametrize("wait", [True, False])
def test_a_resumed_run_goes_on_bit_for_bit(device, wait):
    def start(folder="run"):
        model, optimizer, step = training(model=Model().to(device))
        return model, step, sw.Checkpoints(folder, {"model": model, "optimizer": optimizer})

    (model, step, checkpoints), values = start(), sw.to_device(batch(), device)
    step(values)
    checkpoints.save(1, wait=wait)
    step(values)  # its dropout draws from the device's generator
    checkpoints.wait()
    resumed, step, checkpoints = start()
    assert checkpoints.restore() == 1
    step(values)
    assert_same(state_of(resumed), state_of(model))


def test_a_checkpoint_opens_on_the_cpu(device):
    saved, loaded = Model().to(device), Model()
    sw.Checkpoints("run", {"model": saved}).save(1)
    sw.Checkpoints("run", {"model": loaded}).restore()
    assert_same(loaded.state_dict(), saved.cpu().state_dict())


def test_a_meter_waits_only_when_it_is_read(device, waits):
    meter, values = sw.run.AverageMeter("loss"), torch.arange(4.0).to(device).unbind()
    assert waits(lambda: [meter.update(value) for value in values]) == 0
    assert 0 < waits(lambda: meter.avg) <= 2 and meter.avg == 1.5
