import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import sapwood as sw


def test_micro_batches_of_one_tensor_each_are_not_taken_for_samples():
    model, data = nn.Linear(2, 1), torch.ones(32, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data[21] = 0
    with pytest.raises(sw.NonFiniteError) as caught, sw.watch(core_dir=None):
        for x in DataLoader(data, 8):
            model(x.log()).sum().backward()
        optimizer.step()
    assert caught.value.finding.samples == ("micro-batch 2 of 4, row 5 of 8: dataset index 21",)
