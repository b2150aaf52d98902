"""The last batch has one sample, of which batch normalisation can take no statistics.
https://github.com/scverse/scvi-tools/issues/2314
"""

# expect: {"raises": "ValueError", "says": ["\\b1 row", "\\b16\\b", "drop_last"]}
import torch
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Linear(5, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 5))
optimizer = torch.optim.Adam(model.parameters())
for cells in DataLoader(torch.randn(49, 5), batch_size=16, shuffle=True):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(cells), cells).backward()
    optimizer.step()
