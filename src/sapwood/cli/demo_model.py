"""An ordinary training script: a siamese network on pairs of notes, of which a few are rests."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_STEPS = 400
_PITCHES = 6
_SAMPLES = 64
_BATCH = 32
_RESTS = 0.012
"""The share of notes that are silent. One day both notes of a pair are, and their distance is exactly 0."""


class Distance(nn.Module):
    eps = 0.0

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        squared = (left - right).square().sum(-1)
        if self.eps:
            squared = squared.clamp_min(self.eps)
        return squared.sqrt()


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.distance = Distance()

    def forward(self, left: Tensor, right: Tensor, same: Tensor) -> Tensor:
        distance = self.distance(left, right)
        return torch.where(same, distance, (1 - distance).relu()).square().mean()


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(_SAMPLES, 64), nn.ReLU(), nn.Linear(64, 16))
        self.head = Head()

    def forward(self, batch: dict[str, Any]) -> Tensor:
        loss: Tensor = self.head(self.encoder(batch["left"]), self.encoder(batch["right"]), batch["same"])
        return loss


def batches() -> Iterator[dict[str, Any]]:
    for index in range(_STEPS):
        left, other = torch.randint(_PITCHES, (2, _BATCH))
        right = torch.where(torch.rand(_BATCH) < 0.5, left, other)
        ids = [f"pair-{index * _BATCH + row}" for row in range(_BATCH)]
        yield {"id": ids, "left": _notes(left), "right": _notes(right), "same": left == right}


def _notes(pitches: Tensor) -> Tensor:
    time = torch.linspace(0, 2 * math.pi, _SAMPLES)
    waves = torch.sin((pitches[:, None] + 2) * time + 2 * math.pi * torch.rand(_BATCH, 1))
    return (waves + 0.1 * torch.randn_like(waves)) * (torch.rand(_BATCH, 1) >= _RESTS)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Siamese()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in enumerate(batches()):
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
