"""State on another device than the CPU. Torch's lazy backend is one that needs no hardware."""

import pytest
import torch
from torch import nn
from torch._lazy import ts_backend
from torch.overrides import TorchFunctionMode

from sapwood._state.objects import capture, restore, restoring
from tests.processes import in_a_process

DEVICE = "lazy"


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class Copies(TorchFunctionMode):
    """Records the devices on which tensors are cloned."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.clone:
            self.devices.add(args[0].device.type)
        return function(*args, **(kwargs or {}))


def make(device, value):
    def full(*shape):
        return torch.full(shape, value).to(device)

    model = WithExtraState(2, 2, bias=False)
    model.weight, model.scale = nn.Parameter(full(2, 2)), full(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=full(), momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = full(2, 2)
    return {"model": model, "optimizer": optimizer, "values": {"both": full(1), f"only {device}": full(1)}}


def places(objects):
    model, optimizer = objects["model"], objects["optimizer"]
    momentum, rate = optimizer.state[model.weight]["momentum_buffer"], optimizer.param_groups[0]["lr"]
    tensors = [model.weight, model.scale, momentum, rate, *objects["values"].values()]
    return [(tensor.device.type, tensor.cpu().mean().item()) for tensor in tensors]


def restore_and_undo():
    ts_backend.init()
    objects, saved = make(DEVICE, 1.0), capture(make("cpu", 2.0))
    with pytest.raises(KeyboardInterrupt), restoring(objects, saved):
        raise KeyboardInterrupt
    assert places(objects) == [(DEVICE, 1.0)] * 6

    with Copies() as copies:
        restore(objects, saved)
    assert copies.devices == {"cpu"}
    assert places(objects) == [(DEVICE, 2.0)] * 5 + [("cpu", 2.0)]


def test_a_restore_keeps_its_undo_on_the_cpu_and_each_tensor_on_its_device():
    in_a_process(restore_and_undo)  # the backend cannot be unloaded
