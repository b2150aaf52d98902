"""A small training run that a row of zeros makes fail, in the backward of sqrt."""

import copy
import inspect

import pytest
import torch
from torch import nn

import sapwood as sw


class Length(nn.Module):
    eps = 0.0

    def forward(self, h):
        squared = h.square().sum(-1) + self.eps
        return squared.sqrt()  # the origin


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4, bias=False)
        self.length = Length()
        self.norm = nn.BatchNorm1d(4)
        self.dropout = nn.Dropout(0.2)

    def forward(self, batch):
        h = self.encoder(batch["x"])
        return self.length(h).mean() + self.dropout(self.norm(h)).square().mean()


ORIGIN = "backward", "sqrt", inspect.getsourcelines(Length.forward)[1] + 2, "length"


def origin(finding):
    return finding.phase, finding.op, finding.line, finding.module


def batch(*bad, rows=8):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows))
    x[list(bad)] = 0
    return {"x": x}


def training(optimizer=torch.optim.AdamW, model=None, **settings):
    torch.manual_seed(0)
    model = Model() if model is None else model
    optimizer = optimizer(model.parameters(), **settings)

    def step(batch):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def fault(guarded, *args, **kwargs):
    with pytest.raises(sw.NonFiniteError) as caught:
        guarded(*args, **kwargs)
    return caught.value.finding


def state_of(*objects):
    return copy.deepcopy([thing.state_dict() for thing in objects])


def assert_same(first, second):
    assert [path for path, _ in sw.tree.items(first)] == [path for path, _ in sw.tree.items(second)]
    for (path, a), b in zip(sw.tree.items(first), sw.tree.leaves(second), strict=True):
        assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, path
