"""Steps with a mistake in their code. Each gives a model, a step and its batches, and marks the line to lead with.

The answers are model-labelled.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sapwood as sw


class Mistake(NamedTuple):
    build: Callable
    says: tuple[str, ...]

    @property
    def line(self):
        lines, first = inspect.getsourcelines(self.build)
        return first + next(offset for offset, line in enumerate(lines) if line.rstrip().endswith("# <- cause"))


MISTAKES = {}


def mistake(*says):
    def register(build):
        MISTAKES[build.__name__] = Mistake(build, says)
        return build

    return register


def train(front, model, optimizers, step, batches, **options):
    """Run until the step raises. Give the exception and the findings. A `front` of None runs it unguarded."""
    block, guard = contextlib.nullcontext(), None
    if front == "watch":
        block = sw.watch(**options)
        guard = block.guard
    elif front == "decorator":
        guard = sw.Guard(model, optimizers, **options)
        step = guard(step)
    with pytest.raises(Exception) as caught, block:
        for batch in batches:
            step(batch)
    return caught.value, guard and guard.findings


def plain(model, loss_of, batches=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()

    return model, optimizer, step, batches or rows(8, 8)


def rows(*counts):
    return [torch.randn(count, 4) for count in counts]


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU(), nn.Linear(6, 2))


# Shapes


@mistake("this batch has 3 rows; earlier ones had 8", "still asks for 8", "[3, 2]")
def a_fixed_batch_size():
    model = mlp()

    def loss(x):
        wanted = torch.ones(8, 2)  # <- cause
        return (model(x) - wanted * 2).square().mean()

    return plain(model, loss, rows(8, 8, 3))


@mistake("head takes 10 features, and was given 12", "3 x 4", "in_features=12")
def a_head_that_is_too_narrow():
    model = nn.ModuleDict({"head": nn.Linear(10, 1)})

    def loss(x):
        maps = x[:, None].repeat(1, 3, 1)
        features = maps.flatten(1)  # <- cause
        return model["head"](features.relu()).sum()

    return plain(model, loss)


@mistake("head takes 4 features, and was given 8", "comes from gru, in module rnn", "in_features=8")
def a_head_for_one_direction():
    model = nn.ModuleDict({"rnn": nn.GRU(1, 4, batch_first=True, bidirectional=True), "head": nn.Linear(4, 1)})

    def loss(x):
        states, _ = model["rnn"](x[..., None])
        return model["head"](states[:, -1]).sum()  # <- cause

    return plain(model, loss)


@mistake("takes 3 channels", "permute(0, 2, 1)")
def channels_that_are_last():
    model = nn.Conv1d(3, 2, 1)

    def loss(x):
        signal = torch.stack([x, x, x], -1)  # <- cause
        return model(signal / 2).sum()

    return plain(model, loss)


@mistake("has 1 row", "tell squeeze which dimension")
def a_squeeze_that_takes_the_batch():
    model = nn.Linear(4, 1)

    def loss(x):
        logits = model(x).squeeze()  # <- cause
        return F.binary_cross_entropy_with_logits(logits, x[:, 0].sigmoid())

    return plain(model, loss, rows(8, 8, 1))


@mistake("LSTM, in module lstm", "[8, 1, 4]")
def a_check_that_raises_in_python():
    model = nn.ModuleDict({"lstm": nn.LSTM(5, 3)})

    def loss(x):
        return model["lstm"](x[:, None])[0].sum()  # <- cause

    return plain(model, loss)


# Dtypes


@mistake("float64 (NumPy's default)", "cast it with .to(torch.float32)", "mean")
def statistics_from_numpy():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("mean", torch.from_numpy(np.zeros(4)))  # <- cause

        def forward(self, x):
            return super().forward((x - self.mean).tanh())

    model = Scaled()
    return plain(model, lambda x: model(x).sum())


@mistake("it turns int64 into float32", "as the target", "leave this tensor as int64")
def labels_that_are_cast():
    model = mlp()

    def loss(x):
        labels = (x[:, :1] > 0).long()
        labels = labels.float()  # <- cause
        return F.cross_entropy(model(x), labels.squeeze(1))

    return plain(model, loss)


@mistake("embedding needs int64", "if it holds whole numbers")
def tokens_that_are_floats():
    model = nn.Embedding(5, 2)

    def loss(x):
        tokens = torch.zeros(len(x), 3)  # <- cause
        return model(tokens + 1).sum()

    return plain(model, loss)


# Writes in place


@mistake("mul_", "sigmoid saved its result")
def a_write_to_a_result():
    model = mlp()

    def loss(x):
        gate = model(x).sigmoid()
        other = model(x).clone()
        other += 1
        gate[:, 0].mul_(2)  # <- cause
        return (gate + other).sum()

    return plain(model, loss)


@mistake("judge.weight has been written to", "saved it")
def a_step_between_forward_and_backward():
    maker, judge = nn.Linear(4, 3), nn.Linear(3, 1)
    model = nn.ModuleDict({"maker": maker, "judge": judge})
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (maker, judge)]

    def step(x, model=model):
        made = maker(x)
        makers_loss = -judge(made).mean()
        judge(made.detach()).mean().backward()
        optimizers[1].step()  # <- cause
        makers_loss.backward()
        optimizers[0].step()

    return model, optimizers, step, rows(8)


# Graphs that are freed


@mistake("origin   state", "detach state between steps")
def a_state_in_an_attribute():
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.GRUCell(4, 3), None

        def forward(self, x):
            self.state = self.cell(x, self.state)  # <- cause
            return self.state

    model = Cell()
    return plain(model, lambda x: model(x).sum())


@mistake("total", "detach")
def a_loss_that_is_summed_over_steps():
    model, total = mlp(), 0

    def loss(x):
        nonlocal total
        total = total + model(x).square().mean()  # <- cause
        return total

    return plain(model, loss)


@mistake("both go through the result of tanh", "add the losses")
def two_backward_passes_through_one_trunk():
    model = mlp()

    def loss(x):
        hidden = model(x).tanh()
        hidden[:, 0].sum().backward()  # <- cause
        return hidden[:, 1].sum()

    return plain(model, loss)


# Graphs that are cut


@mistake("bool and so has no gradient", "cut by detach")
def a_threshold_beside_a_detached_target():
    model = mlp()

    def loss(x):
        scores = model(x)
        scores.detach().argmax(1)
        guesses = scores > 0  # <- cause
        target = model(x).detach()
        return F.mse_loss(guesses.float(), target)

    return plain(model, loss)


@mistake("gradients are turned off")
def a_forward_pass_under_no_grad():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model = Net(4, 2)

    def loss(x):
        with torch.no_grad():  # <- cause
            scores = model(x)
        return scores.sum()

    return plain(model, loss)


@mistake("leaves torch here", "value = model(x).sum().item()")
def a_loss_that_goes_through_python():
    model = mlp()

    def loss(x):
        value = model(x).sum().item()
        return torch.tensor(value * 2)  # <- cause

    return plain(model, loss)


@mistake("requires_grad=False", "weight")
def weights_that_are_all_frozen():
    model = nn.Linear(4, 2).requires_grad_(False)

    def loss(x):
        return model(x).sum()  # <- cause

    return plain(model, loss)


# The optimizer


@mistake("momentum_buffer for weight", "it is [3, 4], and the weight is [2, 4]")
def a_state_of_another_model():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer.state[model.weight]["momentum_buffer"] = torch.zeros(3, 4)

    def step(x):
        model(x).sum().backward()
        optimizer.step()  # <- cause

    return model, optimizer, step, rows(8)


# Mistakes that look like others


@mistake("state, as it is used here", "retain_graph=True is then not needed")
def a_state_that_is_kept_with_retain_graph():
    model, state = nn.GRUCell(4, 3), None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        nonlocal state
        state = model(x, state)  # <- cause
        state.sum().backward(retain_graph=True)
        optimizer.step()

    return model, optimizer, step, rows(8, 8, 8)


@mistake("the only line that writes in place")
def a_slice_that_is_scaled_by_its_neighbour():
    model = nn.Linear(4, 4)

    def loss(x):
        boxes = model(x)
        boxes[:, 2:] *= boxes[:, :2]  # <- cause
        return boxes.sum()

    return plain(model, loss)


@mistake("use_reentrant=False")
def a_reentrant_checkpoint():
    model = nn.Linear(4, 2)

    def loss(x):
        with warnings.catch_warnings(action="ignore"):
            return checkpoint(model, x, use_reentrant=True).sum()  # <- cause

    return plain(model, loss)


@mistake("with respect to it", "requires_grad_()")
def a_derivative_for_an_input_that_wants_none():
    model = nn.Linear(4, 1)

    def loss(x):
        points = x * 2  # <- cause
        return torch.autograd.grad(model(points).sum(), points, create_graph=True)[0].sum()

    return plain(model, loss)


@mistake("[8], from cross_entropy", "reduce the loss")
def a_loss_for_each_sample():
    model = nn.Linear(4, 2)

    def step(x):
        losses = F.cross_entropy(model(x), torch.zeros(8).long(), reduction="none")
        losses.backward()  # <- cause

    return model, torch.optim.SGD(model.parameters()), step, rows(8)


@mistake("movedim(-1, 1)")
def classes_that_are_last():
    model = nn.Linear(4, 5)

    def loss(x):
        return F.cross_entropy(model(x.view(2, 4, 4)), torch.zeros(2, 4).long())  # <- cause

    return plain(model, loss)
