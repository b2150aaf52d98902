"""`pytest tests/device --device simulated`, or `--device cuda`. Sapwood itself never runs under a default device."""

import contextlib
import importlib
import warnings

import pytest
import torch
import torch._dynamo  # the first optimizer imports it, which would be after the heap has been frozen

from sapwood._observe import sites


@pytest.fixture(scope="session")
def simulated(request):
    """The module of the simulated device; None on a real one."""
    choice = request.config.getoption("device")
    if choice is None:
        pytest.skip("needs --device simulated, or --device cuda")
    return importlib.import_module("tests.device.simulated") if choice == "simulated" else None


@pytest.fixture(autouse=True)
def device(simulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    device = simulated.DEVICE if simulated else torch.device("cuda", 0)
    if simulated:  # its kernels are Python, and stand for torch's own
        kind_of = sites.frame_kind
        monkeypatch.setattr(
            sites,
            "frame_kind",
            lambda c: sites.FrameKind.LIBRARY if c.co_filename == simulated.__file__ else kind_of(c),
        )
    yield device
    try:
        assert torch.ones(1).to(device).item() == 1  # no device-side assert has been tripped
    finally:
        if simulated:
            simulated.poisoned.clear()


@pytest.fixture
def waits(simulated):
    """A function that counts how often a call blocks the host."""

    def count(call):
        if simulated:
            simulated.syncs.clear()
            call()
            return simulated.syncs.total()
        with warnings.catch_warnings(record=True, action="always") as caught, contextlib.ExitStack() as stack:
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("warn")
            call()
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    return count
