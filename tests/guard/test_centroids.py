"""A trained table that the forward pass also writes. Its NaN reaches no gradient, so the update goes ahead."""

import pytest
import torch
from torch import nn

import sapwood as sw
from tests.guard.steps import fault


class Centroids(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.table = nn.Linear(4, 4), nn.Parameter(torch.randn(3, 4))

    def forward(self, x, labels):
        h = self.encoder(x)
        for label in range(3):
            self.table.data[label] = h[labels == label].detach().mean(0)
        return (h - self.table[labels]).square().mean()


@pytest.mark.parametrize("steps", [0, 5])
def test_the_table_is_put_back_and_the_write_is_explained(steps):
    model = Centroids()
    optimizer = torch.optim.Adam(model.parameters())
    step = sw.Guard(model, optimizer, core_dir=None)(
        lambda *batch: (optimizer.zero_grad(), model(*batch).backward(), optimizer.step())
    )
    for _ in range(steps):
        step(torch.randn(6, 4), torch.arange(6) % 3)
    before = model.table.detach().clone()
    finding = fault(step, torch.randn(6, 4), torch.arange(6) % 2)
    assert (finding.op, finding.weights) == ("mean", "updated") and model.table.equal(before)
