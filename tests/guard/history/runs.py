"""A small regression with fresh, seeded batches, and ways to spoil it."""

import torch
from torch import nn

import sapwood as sw

TRUTH = torch.linspace(-1, 1, 6)


def batch(number, *bad, shift=0.0, rows=16):
    generator = torch.Generator().manual_seed(number)
    x = torch.randn(rows, 6, generator=generator)
    y = x @ TRUTH + 0.5 * torch.randn(rows, generator=generator) + shift
    y[list(bad)] += 40
    return {"x": x, "y": y, "index": torch.arange(rows) + rows * number}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 1))


class Run:
    """`guarded=False` gives the plain twin. `norms` has what `clip_grad_norm_` returned."""

    def __init__(self, *, guarded=True, model=None, optimizer=torch.optim.SGD, lr=0.02, clip=None, **options):
        self.model = network() if model is None else model
        self.optimizer, self.lr = optimizer(self.model.parameters(), lr=lr), lr
        self.clip, self.scaler, self.norms, self.calls = clip, options.get("scaler"), [], 0
        self.guard = sw.Guard(self.model, self.optimizer, **{"core_dir": None} | options)
        self.step = self.guard(self.plain) if guarded else self.plain

    def plain(self, batch):
        self.calls += 1
        scaler = self.scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.optimizer.zero_grad()
        loss = (self.model(batch["x"])[:, 0] - batch["y"]).square().mean()
        scaler.scale(loss).backward()
        if self.clip:
            scaler.unscale_(self.optimizer)
            self.norms.append(nn.utils.clip_grad_norm_(self.model.parameters(), self.clip).item())
        scaler.step(self.optimizer)
        scaler.update()
        return loss

    def train(self, numbers, batch=batch, rates=None):
        """The losses. `rates` has the learning rates of the steps that differ."""
        losses = []
        for number in numbers:
            self.optimizer.param_groups[0]["lr"] = (rates or {}).get(number, self.lr)
            loss = self.step(batch(number))
            losses.append(None if loss is None else loss.item())
        return losses

    def weights(self):
        return [parameter.tolist() for parameter in self.model.parameters()]


def spoiled(rows_by_step):
    return lambda number: batch(number, *rows_by_step.get(number, ()))


def played(losses, norms=None, **options):
    """A guard that has seen these losses and gradient norms."""
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    guard = sw.Guard(model, optimizer, core_dir=None, **options)

    @guard
    def step(value, norm):
        optimizer.zero_grad()
        loss = value + norm * (model.weight - model.weight.detach()).sum()
        loss.backward()
        optimizer.step()
        return loss

    for value, norm in zip(losses, norms or [1.0] * len(losses), strict=True):
        step(value, norm)
    return guard
