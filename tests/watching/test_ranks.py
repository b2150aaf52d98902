"""Two real ranks. All scenarios run in one pair of processes, since starting them takes seconds."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import torch

import sapwood as sw
from sapwood import _torch
from sapwood.watching import loop, ranks
from sapwood.watching.tape.tape import Tape
from tests.guard.steps import ORIGIN, Model, batch, origin
from tests.guard.test_ranks import not_syncing, weights
from tests.integrations import test_lightning
from tests.ranks import on_ranks


def wrapped(kind):
    torch.manual_seed(0)
    model = Model()
    if kind == "ddp":
        return torch.nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.encoder, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(rank, kind, accumulation, bad_step=None):
    model = wrapped(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    for_probe = torch.optim.SGD((probe := torch.nn.Linear(2, 1)).parameters())
    with contextlib.suppress(sw.NonFiniteError):
        for step in range(4):
            for part in range(accumulation):
                values = batch(*[3] * ((rank, step, part) == (1, bad_step, 0)), rows=8 + rank)
                with not_syncing(model) if part < accumulation - 1 else contextlib.nullcontext():
                    model(values).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if rank == 0 and bad_step is None:  # what only one rank trains must not be waited for
                probe(torch.ones(2)).sum().backward()
                for_probe.step()
    return weights(model)


def lightning(rank):
    os.environ.update(LOCAL_RANK=str(rank), WORLD_SIZE="2")  # so that it starts no ranks of its own
    with sw.watch(on_fault="skip", core_dir=None) as guard:
        test_lightning.fit([], [13], strategy="ddp", devices=2)
    return guard.findings


def breaking(owner, name, at):
    """From its call number `at` on, `owner.name` raises."""
    original, calls = getattr(owner, name), itertools.count()
    return mock.patch.object(owner, name, lambda *a, **k: original(*a, **k) if next(calls) < at else 1 / 0)


def with_a_defect(rank, where, owner, name, at=2, bad_step=None):
    watch = sw.watch(on_fault="skip", core_dir=None)
    with breaking(owner, name, at) if rank in where else contextlib.nullcontext(), watch as guard:
        return train(rank, "ddp", 1, bad_step), watch.loop.gave_up, len(guard.findings)


def forget_who_is_watched():
    torch.distributed.barrier()
    for key in "watched/0", "watched/1", f"all-watched/{hash((0, 1))}":
        _torch.default_store().delete_key(f"sapwood/{key}")
    torch.distributed.barrier()


def stopped_alone(rank):
    """Rank 0 stands before its next collective while rank 1 fails."""
    model = wrapped("ddp")
    with sw.watch(core_dir=None), breaking(loop, "TapeSource", 1), torch.no_grad():
        model(batch())
        torch.optim.SGD(model.parameters()).step()
        try:
            return rank and model.module(batch())
        except RuntimeError as error:
            return str(error)


SCENARIOS = [(kind, accumulation) for kind in ("ddp", "fsdp") for accumulation in (1, 2)]


def _on_a_rank(rank, folder):
    results = {}
    for scenario in SCENARIOS:
        seen = results[scenario] = {"plain": train(rank, *scenario)}
        for name, bad_step in {"healthy": None, "raise": 2, "skip": 2}.items():
            with sw.watch(on_fault="skip" if name == "skip" else "raise", core_dir=folder) as guard:
                seen[name] = train(rank, *scenario, bad_step), guard.findings
    results["lightning"] = lightning(rank)
    results["tape fails"] = with_a_defect(rank, [1], Tape, "shorten", bad_step=2)
    results["both fail"] = with_a_defect(rank, [0, 1], loop, "TapeSource", at=1)
    ranks.PATIENCE = 0.2
    results["one fails"] = stopped_alone(rank)
    forget_who_is_watched()
    watch = sw.watch()
    with watch if rank == 0 else contextlib.nullcontext():
        results["alone"] = train(rank, "ddp", 1), watch.loop.gave_up
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_ranks(_on_a_rank, tmp_path_factory.mktemp("cores"))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_healthy_run_is_bit_identical(results, scenario):
    assert all(seen[scenario]["healthy"] == (seen[scenario]["plain"], []) for seen in results)


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_rank_learns_which_one_was_at_fault(results, scenario, on_fault):
    first, second = (seen[scenario][on_fault] for seen in results)
    trained, (finding,) = first
    assert first == second and all(torch.tensor(weight).isfinite().all() for weight in trained)
    assert (origin(finding), finding.step, finding.rank, finding.rows) == (ORIGIN, 2, 1, [3]), finding


def test_a_rank_that_is_watched_alone_stops_watching(results):
    trained, reason = results[0]["alone"]
    assert trained == results[0]["ddp", 1]["plain"] and "not every rank is watched" in reason


def test_a_rank_whose_tape_fails_goes_on_with_the_others(results):
    assert [seen["tape fails"] for seen in results] == [(results[0]["ddp", 1]["skip"][0], None, 1)] * 2


def test_ranks_that_all_fail_go_on_unwatched(results):
    for trained, reason, _ in (seen["both fail"] for seen in results):
        assert trained == results[0]["ddp", 1]["plain"] and "ZeroDivisionError" in reason


def test_a_rank_that_cannot_go_on_raises_and_leaves_no_other_waiting(results):
    assert "the others would wait for it: it failed with ZeroDivisionError" in results[1]["one fails"]


def test_lightnings_own_ddp(results):
    (finding,), others = (seen["lightning"] for seen in results)
    assert [finding] == others and (origin(finding), finding.indices) == (ORIGIN, [13]), finding
