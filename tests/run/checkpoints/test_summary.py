import math
import pathlib
import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import sapwood as sw
from sapwood.run.checkpoints.directory import VERSION
from sapwood.run.checkpoints.summary import summarise

STORED = pathlib.Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("layout", ["checkpoint", "sharded-checkpoint"])
def test_a_stored_checkpoint_of_each_version_opens(version, layout):
    model, values = nn.Linear(3, 2), {}
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    checkpoints = sw.Checkpoints(
        STORED / f"{layout}-v{version}", {"model": model, "optimizer": optimizer, "values": values}
    )
    assert checkpoints.restore("best") == 7
    assert model.weight.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1, 1]
    assert values == {"epoch": 2, "accuracy": np.float32(0.5), "data": pathlib.Path("clips"), "seen": {1, 2}}
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))


def test_a_file():
    assert re.sub(r"[\d.]+ kB", "SIZE", summarise(STORED / "checkpoint-v1" / "step-00000007.pt")).splitlines() == [
        "Checkpoint of step 7, metric 0.25, SIZE (format 1)",
        "  model         2 tensors, 8 values (float32)",
        "  optimizer     2 tensors, 8 values (float32); lr=0, momentum=0.9, dampening=0, weight_decay=0",
        "  values        epoch=2",
        "  random state  python, numpy, cpu; of 1 rank",
    ]


def test_a_directory(tmp_path):
    model = nn.Linear(1, 1)
    checkpoints = sw.Checkpoints(tmp_path, {"model\x1b[2J": model}, keep=None)
    checkpoints.save(1, metric=0.5), checkpoints.save(2, metric=2), checkpoints.save(3)
    nn.init.constant_(model.bias, math.nan)
    checkpoints.save(4)
    (tmp_path / "step-00000003.pt").write_bytes(b"")
    assert [re.sub(r"[\d.]+ k?B", "", line).split()[1:] for line in summarise(tmp_path).splitlines()[2:]] == [
        ["1", "0.5", "lowest", "metric"],
        ["2", "2", "latest,", "highest", "metric"],
        ["3", "damaged"],
        ["4", "NaN", "or", "Inf", "in", "the", "weights"],
    ]
    text = summarise(tmp_path / "step-00000004.pt")
    assert "\x1b" not in text
    assert re.search(r"NaN or Inf +'model\\x1b\[2J\.bias'", text)


def test_what_is_no_checkpoint_or_is_damaged(tmp_path):
    with pytest.raises(ValueError, match="holds no Sapwood checkpoints"):
        summarise(tmp_path)
    shutil.copytree(STORED / "sharded-checkpoint-v1", tmp_path, dirs_exist_ok=True)
    next(tmp_path.glob("*/__1_0.distcp")).unlink()
    with pytest.raises(ValueError, match=r"__1_0\.distcp is missing"):
        summarise(tmp_path / "step-00000007.pt")
