import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.programs import C, H, Net, batches, bug, checked, healthy, mlp, train


@bug("result-discarded", says="masked_fill_")
def test_a_mask_that_is_filled_out_of_place(bug):
    def forward(m, x):
        hidden = m.body(x)
        if bug:
            hidden.masked_fill(hidden < 0, 0)  # <- here
        else:
            hidden.masked_fill_(hidden < 0, 0)
        return m.head(hidden)

    return train(Net(forward, body=mlp(H), head=nn.Linear(H, C)), data=batches(steps=20))


def activate(x):
    F.relu(x)


def add(x):
    x + 1


def clamp(x):
    torch.clamp(x, min=0)


@pytest.mark.parametrize("statement", [activate, add, clamp])
def test_other_statements(statement):
    report = checked(lambda: train(Net(lambda m, x: statement(x) or m.body(x), body=mlp())))
    assert [(p.kind, p.line) for p in report.problems] == [("result-discarded", statement.__code__.co_firstlineno + 1)]


@healthy
def test_statements_that_are_run_for_their_effect():
    def forward(m, x):
        kept = []
        kept.extend(map(torch.relu, [x, x]))
        kept.append(x.tanh())
        m.tap(x)
        torch.bernoulli(x.sigmoid())
        x.sum().item()
        torch.testing.assert_close(x, x)
        print(x, end="")
        hidden = m.body(x)
        F.dropout(hidden, 0.1, m.training, inplace=True)
        hidden.mul_(hidden.detach().cos())
        hidden[:, 0].add_(1)
        return hidden

    return train(Net(forward, body=mlp(), tap=nn.ReLU()))


@healthy
def test_a_warm_up():
    torch.ones(3).exp()
    return train(mlp())
