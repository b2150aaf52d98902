"""Ranks skip and roll back together, and a healthy step still makes one collective."""

import contextlib
import logging
from unittest import mock

import pytest
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import sapwood as sw
from sapwood._ranks import Group
from tests.guard.history.runs import Run, batch, network
from tests.ranks import on_ranks

KINDS = [(parallel, client) for parallel in ("ddp", "fsdp") for client in ("decorator", "watch")]
OPTIONS = {"on_spike": "skip", "rollback": 10, "core_dir": None}


def scenario(rank, parallel, client):
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(network())
    else:
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    run = Run(model=model, clip=1.0 if parallel == "ddp" else None, guarded=client == "decorator", **OPTIONS)
    data = [batch(2 * number + rank, *[3] * (rank == 1 and number == 30)) for number in range(80)].__getitem__
    with sw.watch(**OPTIONS) if client == "watch" else contextlib.nullcontext(run.guard) as guard:
        losses = run.train(range(20), data)
        with mock.patch.object(Group, "all_reduce", autospec=True, side_effect=Group.all_reduce) as collective:
            run.train(range(20, 25), data)
        with mock.patch.object(logging.getLogger("sapwood"), "warning") as warning:
            run.train(range(25, 35), data)
        last = run.train(range(35, 80), data, rates={50: 30.0})[-10:]
    alike = {
        "history": [step[:4] for step in guard.history[:20]],
        "weights": [(p.full_tensor() if parallel == "fsdp" else p).tolist() for p in model.parameters()],
        "spikes": [(spike.step, spike.rank, spike.rows, spike.skipped) for spike in guard.spikes],
        "rolled back": [finding.rolled_back_to for finding in guard.findings],
        "collectives": collective.call_count,
    }
    return alike, losses, run.norms[:20], last, [str(call.args[1]) for call in warning.call_args_list]


def scenarios(rank):
    return {kind: scenario(rank, *kind) for kind in KINDS}


@pytest.fixture(scope="module")
def outcomes():
    return on_ranks(scenarios)


@pytest.mark.parametrize("kind", KINDS, ids="-".join)
def test_ranks_act_alike(outcomes, kind):
    (alike, losses, norms, last, said), other = (outcome[kind] for outcome in outcomes)
    assert alike == other[0]
    means = [(ours + theirs) / 2 for ours, theirs in zip(losses, other[1], strict=True)]
    assert [step[1] for step in alike["history"]] == pytest.approx(means)
    assert "fsdp" in kind or [step[2] for step in alike["history"]] == pytest.approx(norms, rel=1e-4)
    assert alike["collectives"] == 5
    assert alike["spikes"][0] == (30, 1, [3], True)
    assert len(said) == 1 and "on rank 1:" in said[0] and not other[4]
    assert len(alike["rolled back"]) == 1 and 30 <= alike["rolled back"][0] <= 50
    assert sum(last) < sum(losses[:10]) / 2
