"""Class weights are computed by NumPy, and the loss refuses them as float64.
https://github.com/sebsk/CS224N-Project/pull/2
"""

# expect: {"raises": "RuntimeError", "says": ["float64", "float32", "weight"]}
import numpy as np
import torch
from torch import nn

labels = torch.arange(24) % 3
shares = np.bincount(labels.numpy()) / len(labels)
label_weight = torch.tensor(1 / shares)  # <- cause
criterion = nn.CrossEntropyLoss(weight=label_weight)  # <- cause
model = nn.Linear(5, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    optimizer.zero_grad()
    criterion(model(torch.randn(24, 5)), labels).backward()
    optimizer.step()
