"""A tensor that was left on the CPU."""

import pytest
import torch
from torch import nn

from tests.guard.explain.mistakes import plain, train

each_front = pytest.mark.parametrize("front", ["watch", "decorator"])


class Net(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.body, self.extra = nn.Linear(4, 4), extra
        self.table = torch.ones(2, 4)
        self.heads = [nn.Linear(4, 4)]
        self.gains = {"first": nn.Parameter(torch.ones(4))}

    def forward(self, x):
        return self.extra(self, self.body(x))


@each_front
@pytest.mark.parametrize(
    ("extra", "leaf", "line", "advice"),
    [
        (lambda net, h: h + net.table[0], "table", "self.table =", "register_buffer"),
        (lambda net, h: net.heads[0](h), "heads[0].weight", "self.heads =", "nn.ModuleList"),
        (lambda net, h: h * net.gains["first"], "gains['first']", "self.gains =", "nn.ParameterDict"),
        (lambda net, h: h + torch.ones(4).cumsum(0), None, "torch.ones(4)", "device="),
    ],
)
def test_what_to_has_missed(front, extra, leaf, line, advice, device):
    model = Net(extra).to(device)
    _, (finding,) = train(front, *plain(model, lambda x: model(x.to(device)).sum()))
    assert finding.leaf == leaf and line in finding.source[0] and advice in finding.fix


@each_front
def test_an_optimizers_state_that_was_left_behind(front, device):
    model = nn.Linear(4, 2).to(device)
    _, optimizer, step, batches = plain(model, lambda x: model(x.to(device)).sum())
    optimizer.param_groups[0]["momentum"] = 0.9
    for weight in model.parameters():
        optimizer.state[weight]["momentum_buffer"] = torch.zeros(weight.shape)
    _, (finding,) = train(front, model, optimizer, step, batches)
    assert finding.origin == "the optimizer's momentum_buffer for weight" and "it is on cpu" in finding.because
