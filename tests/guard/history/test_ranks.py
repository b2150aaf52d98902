"""Ranks skip and roll back together, and a healthy step still makes one collective."""

from unittest import mock

import pytest
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from sapwood._ranks import Group
from tests.guard.history.runs import Run, batch, network
from tests.ranks import on_ranks


def scenario(rank, kind):
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(network())
    else:
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    run = Run(model=model, clip=1.0 if kind == "ddp" else None, on_spike="skip", rollback=10)

    def data(number):
        return batch(2 * number + rank, *[3] * (rank == 1 and number == 30))

    losses = run.train(range(20), data)
    with mock.patch.object(Group, "all_reduce", autospec=True, side_effect=Group.all_reduce) as collective:
        run.train(range(20, 25), data)
    history, norms = [step[:4] for step in run.guard.history[:20]], run.norms[:20]
    last = run.train(range(25, 80), data, rates={50: 30.0})[-10:]
    weights = [(p.full_tensor() if kind == "fsdp" else p).tolist() for p in model.parameters()]
    spike = run.guard.spikes[0]
    agreed = history, weights, [s.step for s in run.guard.spikes], [f.rolled_back_to for f in run.guard.findings]
    return agreed, losses, norms, collective.call_count, (spike.step, spike.rank, spike.rows, spike.skipped), last


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_act_alike(kind):
    (agreed, losses, norms, collectives, spike, last), other = on_ranks(scenario, kind)
    history, _, _, rolled_back = agreed
    assert agreed == other[0]
    assert [step[1] for step in history] == pytest.approx([(a + b) / 2 for a, b in zip(losses, other[1], strict=True)])
    assert kind == "fsdp" or [step[2] for step in history] == pytest.approx(norms, rel=1e-4)
    assert collectives == 5
    assert spike == other[4] == (30, 1, [3], True)
    assert len(rolled_back) == 1 and 30 <= rolled_back[0] <= 50
    assert sum(last) < sum(losses[:10]) / 2
