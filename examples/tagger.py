"""A small tagger with five common bugs, each behind a flag. docs/diff.md finds each of them with `sapwood diff`."""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fused", action="store_true", help="call scaled_dot_product_attention")
parser.add_argument("--port", action="store_true", help="train a port of the model, with other names")
parser.add_argument("--resume", action="store_true", help="go on from the checkpoint of step 5")
parser.add_argument("--augment", action="store_true", help="replace some words at random")
args = parser.parse_args()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        if args.fused:
            return x + F.scaled_dot_product_attention(q, k, v)
        return x + (q @ k.mT).softmax(-1) @ v


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attn = nn.Embedding(50, 16), Attention()
        self.norm, self.head = nn.LayerNorm(16, eps=1e-6), nn.Linear(16, 5)

    def forward(self, words):
        return self.head(self.norm(self.attn(self.embed(words))))


class Port(nn.Module):
    def __init__(self, reference):
        super().__init__()
        self.body = nn.Sequential(reference.embed, reference.attn)
        self.final_norm, self.classifier = nn.RMSNorm(16, eps=1e-6), reference.head
        self.shift = nn.Parameter(torch.zeros(16))

    def forward(self, words):
        hidden = self.final_norm(self.body(words)) + self.shift
        return self.classifier(hidden)


torch.manual_seed(0)
words, tags = torch.randint(50, (30, 8, 12)), torch.randint(5, (30, 8, 12))
tags[2:, 6:, 4:] = -100  # from the third batch on, two rows are padded
model = Port(Tagger()) if args.port else Tagger()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
first_step = 0
if args.resume:
    model.load_state_dict(torch.load("tagger.pt"))
    first_step = 5
if args.augment:
    noise = np.random.default_rng()
    words[torch.from_numpy(noise.random(words.shape) < 0.1)] = 0
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    words, tags = (each.chunk(dist.get_world_size(), 1)[dist.get_rank()] for each in (words, tags))
    model = nn.parallel.DistributedDataParallel(model)

for step in range(first_step, 30):
    loss = F.cross_entropy(model(words[step]).mT, tags[step])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step == 4 and not dist.is_initialized():
        torch.save(model.state_dict(), "tagger.pt")
