"""Validation runs with gradients, and its running loss keeps the graph of every batch.
https://github.com/leftthomas/SRGAN/issues/43
"""

# expect: {"raises": "RuntimeError", "says": ["\\bresults\\b", "graph", "no_grad"]}
import resource

import torch
from torch import nn


def allow(megabytes):  # stands in for a small accelerator
    with open("/proc/self/statm") as status:
        used = int(status.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20, resource.RLIM_INFINITY))


def validate(model):
    model.eval()
    results = {"mse": 0, "batches": 0}
    for _ in range(200):
        patches = torch.randn(4096, 4)
        mse = (model(patches) - patches).square().mean()  # <- cause
        results["mse"] += mse  # <- cause
        results["batches"] += 1
    return results["mse"] / results["batches"]


model = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(64, 4)).square().mean().backward()
    optimizer.step()
allow(250)
validate(model)
