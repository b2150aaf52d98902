"""Validation turns gradients off for good, and the next epoch's loss has no graph.
https://github.com/davidmascharka/tbd-nets/issues/8
"""

# expect: {"raises": "RuntimeError", "says": ["(set_grad_enabled|gradients are turned off)"]}
import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def train_epoch():
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(6, 4)).square().mean()
        loss.backward()
        optimizer.step()


def validate():
    torch.set_grad_enabled(False)  # <- cause
    return model(torch.randn(6, 4)).square().mean().item()


for _ in range(2):
    train_epoch()
    validate()
