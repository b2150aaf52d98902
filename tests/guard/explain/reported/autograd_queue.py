"""A queue of negatives is refilled in place after the logits have saved it.
https://github.com/facebookresearch/moco/issues/21
"""

# expect: {"raises": "RuntimeError", "says": ["\\bqueue\\b", "einsum", "clone"]}
import torch
from torch import nn


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.register_buffer("queue", torch.randn(4, 32))

    @torch.no_grad()
    def enqueue(self, keys):
        self.queue[:, : len(keys)] = keys.T  # <- cause

    def forward(self, first, second):
        queries, keys = self.encoder(first), self.encoder(second).detach()
        positive = (queries * keys).sum(1, keepdim=True)
        negative = torch.einsum("nc,ck->nk", [queries, self.queue.detach()])
        self.enqueue(keys)
        return torch.cat([positive, negative], 1)


model = Contrast()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    logits = model(torch.randn(8, 6), torch.randn(8, 6))
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits, torch.zeros(8, dtype=torch.long)).backward()
    optimizer.step()
