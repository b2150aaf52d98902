"""Two real ranks. Each wrapper's scenarios run in one pair of processes."""

import contextlib
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import sapwood as sw
from tests.guard.steps import ORIGIN, Model, batch, origin, training
from tests.processes import forked
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

FAULTS = {  # what goes into row 3 of rank 1's batch, and the phase and operator to be named
    "input": ({"x": torch.nan}, "input", None),
    "forward": ({"weight": 0.0}, "forward", "div"),
    "backward": ({"x": 0.0}, "backward", "sqrt"),
    "buffer": ({"seen": 1e30}, "forward", "native_batch_norm"),
    "loss": ({"offset": 0.0}, "forward", "log"),
}


class Wide(Model):
    def __init__(self):
        super().__init__()
        self.watch = nn.BatchNorm1d(1, affine=False)

    def forward(self, batch):
        self.watch(batch["seen"][:, None])
        scaled = batch["x"] / batch["weight"][:, None]
        return super().forward({"x": scaled}) + batch["offset"].log().mean()


def sample(rank, **poison):
    values = batch(rows=8 + rank) | {name: torch.ones(8 + rank) for name in ("weight", "seen", "offset")}
    for name, value in poison.items() if rank == 1 else ():
        values[name][3] = value
    return values


def wrapped(kind):
    torch.manual_seed(0)
    model = Wide()
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.encoder, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def weights(model):
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).tolist() for p in model.parameters()]


@contextlib.contextmanager
def not_syncing(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def one_fault(rank, kind, folder, name, on_fault):
    model, optimizer, step = training(model=wrapped(kind))
    guard = sw.Guard(model, optimizer, on_fault=on_fault, core_dir=folder / f"{name}-{on_fault}")
    guard(step)(sample(rank))
    before = weights(model)
    try:
        outcome = guard(step)(sample(rank, **FAULTS[name][0]))
    except sw.NonFiniteError:
        outcome = "raised"
    intact = weights(model) == before
    assert guard(step)(sample(rank)).isfinite() and all(b.isfinite().all() for b in model.buffers())
    (finding,) = guard.findings
    again = guard.replay(finding.core_path, step)
    return {"outcome": outcome, "finding": finding, "intact": intact, "again": again.op, "weights": weights(model)}


def accumulating(rank, kind):
    model, optimizer, _ = training(model=wrapped(kind))
    guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=None)

    @guard
    def step(batch, last):
        with contextlib.nullcontext() if last else not_syncing(model):
            model(batch).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()

    for index in range(6):
        step(sample(rank, **{"x": 0.0} if index == 1 else {}), last=index % 3 == 2)
    return guard.findings, weights(model)


def parts_that_raise(rank, kind):
    """The step raises on any part of the batch that lacks row 7."""
    model, optimizer, _ = training(model=wrapped(kind))
    guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=None)

    @guard
    def step(batch):
        loss = model(batch)
        (loss * batch["weight"][batch["weight"] > 1].max()).backward()
        optimizer.step()
        return loss

    batches = sample(rank, x=0.0), sample(rank)
    for values in batches:
        values["weight"][7] = 2
    return [step(values) is None for values in batches], origin(guard.findings[0]), weights(model)


def bad_shard(rank):
    model, optimizer, step = training(model=wrapped("fsdp"))
    guarded = sw.Guard(model, optimizer, core_dir=None)(step)
    guarded(sample(rank))
    with torch.no_grad():  # this leaves gathered parameters in place, whose memory the next step frees
        model(sample(rank))
    sw.Guard(model, optimizer, snapshot=True)(step)(sample(rank))
    if rank == 1:
        model.encoder.weight.data.to_local()[0, 0] = torch.nan
    with pytest.raises(sw.NonFiniteError) as caught:
        guarded(sample(rank))
    return caught.value.finding


def collectives(rank, kind):
    model, optimizer, step = training(model=wrapped(kind))
    counts = []
    for run in (step, step, step, sw.Guard(model, optimizer)(step)):
        with torch.profiler.profile() as profile:
            run(sample(rank))
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts[-1] - counts[-2]


def scenarios(rank, kind, folder):
    found = {(n, mode): one_fault(rank, kind, folder, n, mode) for n in FAULTS for mode in ("raise", "skip")}
    if rank == 0:  # an evaluation on one rank asks no other
        sw.Guard(Model())(lambda: torch.ones(1))()
    dist.barrier()
    found["raising"] = parts_that_raise(rank, kind)
    shard = bad_shard(rank) if kind == "fsdp" else None
    return found | {"accumulating": accumulating(rank, kind), "collectives": collectives(rank, kind), "shard": shard}


@pytest.fixture(scope="module", params=["ddp", "fsdp"])
def results(request, tmp_path_factory):
    return on_ranks(scenarios, request.param, tmp_path_factory.mktemp("cores"), context=forked)


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
@pytest.mark.parametrize("name", FAULTS)
def test_all_ranks_name_the_one_at_fault(results, name, on_fault):
    first, second = (result[name, on_fault] for result in results)
    finding = first["finding"]
    assert first == second and first["outcome"] == {"raise": "raised", "skip": None}[on_fault]
    assert (finding.rank, finding.step, finding.phase, finding.op) == (1, 1, *FAULTS[name][1:])
    assert finding.rows == [3]
    assert first["intact"] == (finding.weights == "intact") == (name not in ("buffer", "loss"))
    assert first["again"] == finding.op and "starting on rank 1" in str(finding)


def test_one_core_holds_the_whole_weights(results):
    path = results[0]["backward", "raise"]["finding"].core_path
    assert os.listdir(path.parent) == ["step-1"] and results[1]["backward", "raise"]["finding"].core_path == path
    model, optimizer, step = training(model=Wide())
    assert origin(sw.Guard(model, optimizer).replay(path, step)) == ORIGIN


def test_a_fault_while_gradients_are_not_synced(results):
    (first, weights), second = (result["accumulating"] for result in results)
    assert (first, weights) == second and torch.tensor(weights[0]).isfinite().all()
    assert [(f.step, f.rank, f.rows, origin(f)) for f in first] == [(1, 1, [3], ORIGIN)]


def test_a_part_that_raises_leaves_no_rank_waiting(results):
    first, second = (result["raising"] for result in results)
    assert first == second and first[:2] == ([True, False], ORIGIN)


def test_a_healthy_step_costs_two_collectives(results):
    assert [result["collectives"] for result in results] == [2, 2]


@pytest.mark.parametrize("results", ["fsdp"], indirect=True)
def test_a_bad_shard(results):
    first, second = (result["shard"] for result in results)
    assert first == second and (first.rank, first.phase, first.leaf) == (1, "state", "encoder.weight")
