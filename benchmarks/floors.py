"""The least that any guard or watch must do in a healthy step, written by hand. Our own cost is read against these."""

import contextlib
import math
import random

import torch
from torch.overrides import TorchFunctionMode


def read_gradients(optimizer, *_):
    gradients = [p.grad.reshape(-1) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    if gradients[0].is_cpu:
        total = sum(gradient.dot(gradient).item() for gradient in gradients)
    else:
        total = torch.nn.utils.get_total_norm(gradients).item()
    if not math.isfinite(total):
        raise FloatingPointError


def guarded(model, optimizer, step, batch):
    """Copy the batch, keep the random state, and read the gradients before the update."""
    kept = {name: tensor.clone() for name, tensor in batch.items()}, torch.get_rng_state(), random.getstate()
    with optimizer.register_step_pre_hook(read_gradients):
        return step(batch), kept


class _Appending(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, len(args)))
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def watch(model, optimizer):
    """Append a tuple for each torch call outside the optimizer, keep the random state, and read the gradients."""
    mode = _Appending()

    def before_update(optimizer, *_):
        mode.__exit__(None, None, None)
        read_gradients(optimizer)

    def after_update(*_):
        mode.calls[:] = [torch.get_rng_state(), random.getstate()]
        mode.__enter__()

    with optimizer.register_step_pre_hook(before_update), optimizer.register_step_post_hook(after_update), mode:
        yield
