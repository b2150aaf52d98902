"""The guard's cases, with their models, batches and steps on the device."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch

import sapwood as sw
from tests.guard import cases, more_cases, more_raising_cases, raising_cases, reported_cases, test_cases

pytestmark = test_cases.pytestmark


@contextlib.contextmanager
def placed(device):
    """A block in which a case's tensors, its autocast and its scaler are the device's."""
    moved = types.SimpleNamespace(**vars(torch))
    moved.autocast = lambda _, *args, **kwargs: torch.autocast(device.type, *args, **kwargs)
    moved.amp = types.SimpleNamespace(GradScaler=lambda _, **kwargs: torch.amp.GradScaler(device.type, **kwargs))
    with device, contextlib.ExitStack() as stack:
        for module in cases, more_cases, reported_cases, raising_cases, more_raising_cases:
            stack.enter_context(mock.patch.object(module, "torch", moved))
        yield


@pytest.fixture
def case(request, device, simulated):
    original = request.param
    if simulated and any(word in original.name for word in ("sparse", "no_memory", "is_packed")):
        pytest.skip("the simulated device has only dense tensors, and no recurrent cells")
    if "numpy" in original.name or "matcher" in original.name:
        pytest.skip("its step shares memory with NumPy, so it runs on a CPU alone")

    @functools.wraps(original)
    def build():
        with placed(device):
            model, optimizer, step, batches = original()

        @functools.wraps(step)
        def on_device(batch):
            with placed(device):
                return step(batch)

        return model, optimizer, on_device, sw.to_device(batches, device)

    build.__wrapped__ = original.__wrapped__
    build.ops = original.ops | {f"foreach_{op}" for op in original.ops}  # an optimizer's default on an accelerator
    build.ops |= {"scatter"} if "one_hot" in original.ops else set()  # only on a CPU does it check its labels itself
    build.raises = original.raises and (*sw.tree.leaves(original.raises), IndexError)  # as a bad index is there
    build.says = original.says if original.nonfinite else None  # in other words, and at other operators
    return build


@pytest.mark.parametrize("case", cases.CASES, ids=test_cases.name_of, indirect=True)
def test_names_the_origin_and_the_core_fails_again(case):
    test_cases.test_names_the_origin_keeps_the_weights_and_leaves_a_core_that_fails_again(case)


@pytest.mark.parametrize("case", reported_cases.CASES + test_cases.RAISING, ids=test_cases.name_of, indirect=True)
def test_every_op_names_the_origin(case):
    """Without that option, many of these steps would trip a device-side assert."""
    test_cases.assert_right(case, every_op=True)
