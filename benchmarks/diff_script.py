"""Trains GPT-2 small for 20 steps: `python diff_script.py [STEP]`. From STEP on, one block has another GELU."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(use_cache=False))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step, tokens in enumerate(torch.randint(50257, (20, 2, 128))):
    if sys.argv[1:] == [str(step)]:
        model.transformer.h[0].mlp.act = torch.nn.GELU()
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
