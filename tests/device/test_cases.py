"""The guard's cases, with their models, batches and steps on the device."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch

from tests.guard import cases, more_cases, test_cases


@contextlib.contextmanager
def placed(device):
    """A block in which a case's tensors, its autocast and its scaler are the device's."""
    moved = types.SimpleNamespace(**vars(torch))
    moved.autocast = lambda _, *args, **kwargs: torch.autocast(device.type, *args, **kwargs)
    moved.amp = types.SimpleNamespace(GradScaler=lambda _, **kwargs: torch.amp.GradScaler(device.type, **kwargs))
    with device, mock.patch.object(cases, "torch", moved), mock.patch.object(more_cases, "torch", moved):
        yield


@pytest.fixture(params=cases.CASES, ids=lambda case: case.name)
def case(request, device, simulated):
    original = request.param
    if simulated and ("sparse" in original.name or "no_memory" in original.name):
        pytest.skip("the simulated device has only dense tensors")
    if "numpy" in original.name:
        pytest.skip("its step shares memory with NumPy, so it runs on a CPU alone")

    @functools.wraps(original)
    def build():
        with placed(device):
            model, optimizer, step, batches = original()

        @functools.wraps(step)
        def on_device(batch):
            with placed(device):
                return step(batch)

        return model, optimizer, on_device, batches

    build.__wrapped__ = original.__wrapped__
    build.ops = original.ops | {f"foreach_{op}" for op in original.ops}  # an optimizer's default on an accelerator
    return build


def test_names_the_origin_and_the_core_fails_again(case):
    test_cases.test_names_the_origin_keeps_the_weights_and_leaves_a_core_that_fails_again(case)


def test_every_op_names_the_same_origin(case):
    test_cases.test_every_op_names_the_same_origin(case)
