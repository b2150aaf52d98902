"""`sw.watch` over loops whose models and batches are on the device."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import sapwood as sw
from tests.guard.steps import assert_same
from tests.watching import loops, test_findings
from tests.watching.loops import line_of


@pytest.mark.parametrize("loop", test_findings.ROOT_OF_ZERO)
def test_any_way_to_update(device, simulated, loop):
    if simulated and loop is loops.recurrent:
        pytest.skip("the simulated device has no fused recurrent cells")
    if simulated and loop is loops.updating_inside_backward:
        pytest.skip("on the simulated device, an exception in backward aborts the process")
    with device:
        test_findings.test_any_way_to_update(loop)


def test_sees_the_updates_that_the_backward_pass_makes(device):
    with device, sw.watch() as guard:
        loops.updating_inside_backward()
    assert [bool(step.grad_norm) for step in guard.history] == [True] * 4


def classifier(device, bad=False, labels=2):
    """As scripts have it: the loader gives its batches on the CPU, and the loop moves them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, labels)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for data, target in DataLoader(loops.pixels(bad), 8, shuffle=True):
        data, target = data.to(device), target.to(device)
        optimizer.zero_grad()
        F.cross_entropy(model(data) + torch.rand(labels, device=device), target).backward()
        optimizer.step()
    return model.state_dict()


def test_a_healthy_run_keeps_its_bits(device):
    with sw.watch() as guard:
        watched = classifier(device)
    assert_same(watched, classifier(device))
    assert len(guard.history) == 6 and not guard.findings


def test_a_nan_pixel_is_named_by_its_index(device):
    finding = test_findings.failure(classifier, device, True)
    assert (finding.phase, finding.leaf, finding.indices) == ("input", "data", [37])


def test_the_devices_random_numbers_are_replayed(device):
    def loop():
        model = nn.Linear(1, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters())
        torch.manual_seed(1)
        first = torch.rand(1, device=device)
        torch.manual_seed(1)
        (model(first) * (torch.rand(1, device=device) - first).log()).sum().backward()
        optimizer.step()

    assert test_findings.failure(loop).op == "log"


def test_a_device_side_assert_names_the_option_that_finds_it(device, simulated):
    if not simulated:
        pytest.skip("it would cost a real device")
    with pytest.raises(RuntimeError, match="device-side assert") as caught, sw.watch():
        classifier(device, labels=1)
    simulated.poisoned.clear()
    assert "--every-op" in caught.value.__notes__[0]


def test_every_op_finds_a_bad_label_before_the_launch(device):
    with pytest.raises(IndexError, match="label 1 is out of range"), sw.watch(every_op=True) as guard:
        classifier(device, labels=1)
    assert "cross_entropy" in line_of(guard.findings[0])


def test_a_model_that_rests_on_the_cpu_keeps_the_devices_random_numbers(device):
    class Offloaded(torch.nn.Linear):
        def forward(self, x, factor):
            return ((x @ self.weight.to(device) * torch.rand(x.shape, device=device)).square() * factor).sqrt().mean()

    def next_draw(block, factors):
        torch.manual_seed(0)
        model = Offloaded(8, 8, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with block:
            for factor in factors:
                optimizer.zero_grad()
                model(torch.ones(4, 8).to(device), factor).backward()
                optimizer.step()
        return torch.rand(3, device=device).tolist()

    assert next_draw(sw.watch(on_fault="skip"), [1, 0, 1]) == next_draw(contextlib.nullcontext(), [1, 1, 1])
