"""Two real ranks. All scenarios run in one pair of processes, since starting them takes seconds."""

import contextlib
import datetime
import gc
import itertools
import os
import random
import time
from unittest import mock

import pytest
import torch

import sapwood as sw
from sapwood import _torch
from sapwood.guard.core.folder import Folder
from sapwood.guard.step import readings
from sapwood.watching import ranks, steps
from sapwood.watching.tape.tape import Tape
from tests.guard.steps import ORIGIN, Model, batch, origin
from tests.guard.test_ranks import not_syncing, weights
from tests.integrations import test_lightning
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow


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
        return train(rank, "ddp", 1, bad_step), watch.loop.missed, len(guard.findings)


def collectives(rank, block):
    before = _torch.collectives_so_far(torch.distributed.group.WORLD)
    with block:
        train(rank, "ddp", 2)
    return _torch.collectives_so_far(torch.distributed.group.WORLD) - before


def handling(rank, kind, how, block):
    """Rank 1 has a bad batch in steps 0 and 2, and the loop deals with that by itself."""
    model = wrapped(kind)
    optimizer = torch.optim.AdamW(model.parameters())
    with block as guard:
        for step in range(4):
            is_bad = rank == 1 and step in (0, 2)
            optimizer.zero_grad()
            if how == "loss alone":
                (model(batch()) + torch.tensor(float(not is_bad)).log()).backward()
            else:
                model(batch(*[3] * is_bad)).backward()
            for parameter in model.parameters() if how == "cleans" else ():
                parameter.grad.nan_to_num_(0, 0, 0)
            if torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
    return weights(model), guard and [(finding.rank, finding.op, finding.survived) for finding in guard.findings]


class Averaging(torch.optim.Optimizer):
    """Reduces the gradients by itself, as nanochat's optimizers do."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                torch.distributed.all_reduce(parameter.grad)
                parameter.data -= 0.05 * parameter.grad


def with_an_optimizer_that_reduces(rank):
    torch.manual_seed(0)
    model = Model()
    optimizer = Averaging(model.parameters(), {})
    with sw.watch(on_fault="skip", core_dir=None) as guard:
        for step in range(4):
            optimizer.zero_grad()
            model(batch(*[3] * ((rank, step) == (1, 2)))).backward()
            optimizer.step()
    return weights(model), guard.findings


def with_a_slow_core(rank, folder):
    group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=3))
    model = torch.nn.parallel.DistributedDataParallel(Model(), process_group=group)
    optimizer, add = torch.optim.SGD(model.parameters()), Folder.add
    slowly = mock.patch.object(Folder, "add", lambda *args: time.sleep(4) or add(*args))
    with slowly, sw.watch(on_fault="skip", core_dir=folder) as guard:
        for step in range(3):
            optimizer.zero_grad()
            model(batch(*[3] * ((rank, step) == (1, 1)))).backward()
            optimizer.step()
    return [finding.core_path.exists() for finding in guard.findings]


HANDLINGS = [(kind, how) for kind in ("ddp", "fsdp") for how in ("leaves out", "cleans", "loss alone")]
SCENARIOS = [(kind, accumulation) for kind in ("ddp", "fsdp") for accumulation in (1, 2)]


def with_chores(rank, kind, seed, block):
    """Between the shared steps, each rank does things of its own at random."""
    model, own = wrapped(kind), random.Random(f"{seed} {rank}")
    optimizer = torch.optim.AdamW(model.parameters())
    local = Model()
    for_local = torch.optim.SGD(local.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=4)

    def evaluate():
        with torch.no_grad():
            local(batch())

    def fine_tune():
        for _ in range(own.randint(1, 3)):
            for_local.zero_grad()
            local(batch()).backward()
            for_local.step()

    def probe():
        head = torch.nn.Linear(2, 1)
        head(torch.ones(2)).sum().backward()
        torch.optim.SGD(head.parameters()).step()

    def overflow():
        for_local.zero_grad()
        scaler.scale(local(batch()) * 1e38 * 1e38).backward()
        scaler.step(for_local)
        scaler.update()
        for_local.zero_grad()

    def leave_out_a_bad_batch():
        local(batch(3)).backward()
        for_local.zero_grad()

    def differentiate():
        torch.autograd.grad(local(batch()), list(local.parameters()))

    chores = [lambda: gc.collect(1), evaluate, fine_tune, probe, overflow, leave_out_a_bad_batch, differentiate]
    with block:
        for _ in range(6):
            model(batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
            for chore in own.choices(chores, k=own.randint(0, 3)):
                chore()
    return weights(model), weights(local)


CHORES = list(itertools.product(["ddp", "fsdp"], range(6)))


def _on_a_rank(rank, folder):
    results = {}
    for scenario in SCENARIOS:
        seen = results[scenario] = {"plain": train(rank, *scenario)}
        for name, bad_step in {"healthy": None, "raise": 2, "skip": 2}.items():
            with sw.watch(on_fault="skip" if name == "skip" else "raise", core_dir=folder) as guard:
                seen[name] = train(rank, *scenario, bad_step), guard.findings
    results["lightning"] = lightning(rank)
    results["tape fails"] = with_a_defect(rank, [1], Tape, "shorten", bad_step=2)
    results["both fail"] = with_a_defect(rank, [0, 1], steps, "TapeSource", at=1)
    results["one fails"] = with_a_defect(rank, [1], steps, "TapeSource", at=1)
    results["reading fails"] = with_a_defect(rank, [1], readings, "before_update", at=1)
    results["collectives"] = [collectives(rank, block) for block in (contextlib.nullcontext(), sw.watch())]
    for case in HANDLINGS:
        results[case] = [handling(rank, *case, block) for block in (contextlib.nullcontext(), sw.watch(core_dir=None))]
    for case in CHORES:
        blocks = contextlib.nullcontext(), sw.watch(core_dir=None)
        results["chores", case] = [with_chores(rank, *case, block) for block in blocks]
    results["reduces"] = with_an_optimizer_that_reduces(rank)
    results["slow core"] = with_a_slow_core(rank, folder)
    ranks.PATIENCE = 0.2
    for on_fault in "raise", "skip":
        with sw.watch(on_fault=on_fault) if rank == 0 else contextlib.nullcontext():
            results["alone", on_fault] = train(rank, "ddp", 1)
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


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_a_rank_may_be_watched_alone(results, on_fault):
    assert results[0]["alone", on_fault] == results[0]["ddp", 1]["plain"]


def test_a_rank_whose_tape_fails_goes_on_with_the_others(results):
    assert [seen["tape fails"][0] for seen in results] == [results[0]["ddp", 1]["skip"][0]] * 2


@pytest.mark.parametrize(
    ("case", "failing"), [("both fail", [0, 1]), ("one fails", [1]), ("reading fails", [1])], ids=str
)
def test_a_defect_of_the_watch_on_any_rank_does_not_reach_the_run(results, case, failing):
    for rank, seen in enumerate(results):
        trained, missed, _ = seen[case]
        assert trained == results[0]["ddp", 1]["plain"] and ("ZeroDivisionError" in str(missed)) == (rank in failing)


@pytest.mark.parametrize("case", CHORES, ids=str)
def test_ranks_may_do_different_things_between_their_shared_steps(results, case):
    for plain, watched in (seen["chores", case] for seen in results):
        assert watched == plain


def test_under_ddp_the_watch_adds_no_collective(results):
    plain, watched = results[0]["collectives"]
    assert plain == watched > 4


@pytest.mark.parametrize("case", HANDLINGS, ids=str)
def test_ranks_that_deal_with_a_nan_go_on_and_the_one_at_fault_explains_it_once(results, case):
    for (plain, _), (watched, _) in (seen[case] for seen in results):
        assert watched == plain and torch.tensor(plain[0]).isfinite().all()
    explained = [(1, "log" if case[1] == "loss alone" else "sqrt", True)]
    assert [seen[case][1][1] for seen in results] == [explained if case[0] == "fsdp" else [], explained]


def test_a_rank_does_not_skip_an_optimizer_that_the_others_wait_in(results):
    (first, none), (second, (finding,)) = (seen["reduces"] for seen in results)
    assert first == second and torch.tensor(first[0]).isfinite().all() and not none
    assert (origin(finding), finding.weights) == (ORIGIN, "updated") and "gradients zeroed" in str(finding)


def test_a_core_may_take_longer_than_the_groups_timeout(results):
    assert [seen["slow core"] for seen in results] == [[True], [True]]


def test_lightnings_own_ddp(results):
    (finding,), others = (seen["lightning"] for seen in results)
    assert [finding] == others and (origin(finding), finding.indices) == (ORIGIN, [13]), finding
