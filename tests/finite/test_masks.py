import math

import pytest
import torch
from torch import nn

import sapwood as sw

INF = math.inf


@pytest.mark.parametrize(
    ("name", "before", "after", "harmless"),
    [
        ("level", [1, 1, 1], [-INF, 1, 1], False),
        ("level", 1, -INF, False),
        ("level", [0, 0], [-INF, -INF], False),
        ("level", [0, 0], [0, INF], False),
        ("level", [0, -INF], [0, INF], False),
        ("level", [0, -INF], [0, math.nan], False),
        ("running_mean", [0, 0], [0, -INF], False),
        ("running_var", [1, INF], [1, INF], False),
        ("mask", [0, 0, 0], [0, 0, -INF], True),
        ("mask", [[1, 2], [3, 4]], [[1, -INF], [3, 4]], True),
        ("mask", [1, 2], [1, 2, -INF], True),
        ("mask", None, [1, -INF], True),
        ("bound", [INF, INF], [3, INF], True),
        ("best", -INF, -INF, True),
        ("queue", [math.nan, math.nan], [1, math.nan], True),
        ("running_mean", [math.nan, 0], [math.nan, 0], False),
    ],
)
def test_the_guard_and_the_checkpoints_agree_on_a_buffer(tmp_path, name, before, after, harmless):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_buffer(name, None if before is None else torch.tensor(before).float())
    guard, checkpoints = sw.Guard(model, on_fault="skip", core_dir=None), sw.Checkpoints(tmp_path, {"model": model})

    def change():
        setattr(model[0], name, torch.tensor(after))

    guard(change)()
    change()
    checkpoints.save(1)
    assert (not guard.findings) == torch.load(tmp_path / "step-00000001.pt")["finite"] == harmless


def test_a_checkpoint_may_keep_the_nan_that_a_buffer_began_with(tmp_path):
    model = nn.LazyBatchNorm1d()
    model.register_buffer("queue", torch.full([3], math.nan))
    checkpoints = sw.Checkpoints(tmp_path, {"model": model})
    model(torch.randn(4, 2))
    checkpoints.save(1)
    assert torch.load(tmp_path / "step-00000001.pt")["finite"]


def test_a_nan_that_comes_into_a_buffer_between_steps_is_a_fault():
    model = nn.Linear(2, 2)
    model.register_buffer("average", torch.zeros(2))
    guard = sw.Guard(model, on_fault="skip", core_dir=None)
    guard(model)(torch.ones(2))
    model.average[0] = math.nan
    guard(model)(torch.ones(2))
    assert [(finding.phase, finding.leaf) for finding in guard.findings] == [("state", "average")]
