"""Two of three real ranks train in a group of their own, and things go wrong on one. No rank may be left waiting."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

import sapwood as sw
from sapwood.guard.core import write
from sapwood.guard.replay import undo
from tests.guard.steps import ORIGIN, Model, batch, origin, training
from tests.guard.test_properties import FAILURES, failing, survives
from tests.processes import forked
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow

GUILTY = 2
ON_THE_INNOCENT = ("undoing", "copying the arguments", "noting the weights", "reading the replay", "blame")


def with_failures(rank, wrap, folder, failures):
    found = []
    for failure in failures:
        for failing_rank in (GUILTY, 1) if failure[0] in ON_THE_INNOCENT else (GUILTY,):
            settings = {"is_bad": rank == GUILTY, "fails": rank == failing_rank, "core_dir": folder}
            found.append(survives(failure, wrap=wrap, **settings))
    return found


def one_fault(rank, wrap, folder, **options):
    model, optimizer, step = training(model=wrap(Model()))
    guard, sizes = sw.Guard(model, optimizer, on_fault="skip", core_dir=folder, **options), set()
    guarded = guard(lambda values: (sizes.add(len(values["x"])), step(values))[1])
    skipped = [guarded(batch(*[3] * (i == 1 and rank == GUILTY), rows=4 + rank)) is None for i in range(3)]
    assert skipped == [False, True, False] and sizes == {4 + rank}
    return guard.findings[0]


def unable_to_list_its_shards(rank, wrap, folder):
    with failing(write, "_states", MemoryError, 0 if rank == 1 else 1 << 30):
        return one_fault(rank, wrap, folder)


def failing_just_before_a_collective(rank, wrap, folder):
    def before(self, call, original=undo.CopyOnWrite.before):
        if rank == GUILTY and call.schema.namespace == "c10d":
            raise MemoryError
        original(self, call)

    with mock.patch.object(undo.CopyOnWrite, "before", before):
        return one_fault(rank, wrap, folder)


def raising(rank, wrap, folder):
    """Both ranks have a bad label, since one that had none would wait for the other, with or without a guard."""
    model, optimizer, _ = training(model=wrap(Model()))
    guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=folder)

    @guard
    def step(values, labels):
        nn.functional.cross_entropy(model(values) * values["x"], labels).backward()
        optimizer.step()

    step(batch(), torch.zeros(8).long())
    with pytest.raises(IndexError):
        step(batch(), (torch.arange(8) == rank) * 9)
    step(batch(), torch.zeros(8).long())
    return [(finding.rows, finding.core_path.name) for finding in guard.findings]


def joining(rank, group):
    model, optimizer, step = training(model=DistributedDataParallel(Model(), process_group=group))
    guard = sw.Guard(model, optimizer, on_fault="skip", core_dir=None)
    with model.join():
        for index in range(2 * rank):
            guard(step)(batch(*[3] * (rank == GUILTY and index in (1, 2))))
    assert all(p.isfinite().all() for p in model.parameters())
    return guard.findings


def pipeline(rank, group):
    part = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(part.parameters(), 0.1)
    stage = PipelineStage(part, rank - 1, 2, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(stage, 2, lambda h, _: h.square().sum(1).sqrt().mean())
    guard = sw.Guard(part, optimizer, on_fault="skip", core_dir=None, process_group=group)

    @guard
    def step(x):
        optimizer.zero_grad()
        schedule.step(x) if rank == 1 else schedule.step(target=x)
        optimizer.step()
        return True

    assert [step(batch(*bad)["x"]) for bad in ((), (3,), ())] == [True, None, True] and part.weight.isfinite().all()
    return guard.findings


def scenarios(rank, folder):
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    mesh = DeviceMesh.from_group(group, "cpu")

    def replicated(model):
        return DistributedDataParallel(model, process_group=group)

    def sharded(model):
        fully_shard(model.encoder, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    return {
        "ddp": one_fault(rank, replicated, folder),
        "fsdp": one_fault(rank, sharded, folder),
        "no shards": unable_to_list_its_shards(rank, sharded, folder),
        "failures": with_failures(rank, replicated, folder, FAILURES[::2])
        + with_failures(rank, sharded, folder, FAILURES[1::4]),
        "collective": failing_just_before_a_collective(rank, sharded, folder),
        "raising": [raising(rank, wrap, folder / "raising") for wrap in (replicated, sharded)],
        "joining": joining(rank, group),
        "pipeline": pipeline(rank, group),
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return on_ranks(scenarios, tmp_path_factory.mktemp("cores"), world_size=3, context=forked)[1:]


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "no shards"])
def test_a_group_finds_its_fault_on_batches_of_their_own_sizes(results, kind):
    first, second = (result[kind] for result in results)
    assert first == second and (origin(first), first.rank, first.rows) == (ORIGIN, GUILTY, [3]) and first.core_path
    assert ("the core lacks" in str(first)) == (kind == "no shards")


def test_a_stage_that_fails_on_one_rank_ends_in_the_same_finding_on_both(results):
    first, second = (result["failures"] for result in results)
    assert first == second and len(first) > len(FAILURES[::2] + FAILURES[1::4])  # some fail on either rank


def test_a_rank_that_fails_just_before_a_collective_has_not_promised_it(results):
    first, second = (result["collective"] for result in results)
    assert first == second and (first.op, first.weights) == (None, "intact")


def test_a_rank_that_raises_explains_that_alone_unless_it_needs_the_others(results):
    assert [result["raising"] for result in results] == [[[([r], f"step-1-rank-{r}")], []] for r in (1, 2)]


def test_under_join_each_rank_detects_by_itself_and_says_so(results):
    early, late = (result["joining"] for result in results)
    assert [finding.op for finding in early] == [None] and [origin(finding) for finding in late] == [ORIGIN] * 2
    assert all("DDP.join" in str(finding) for finding in early + late)


def test_a_pipeline_only_detects_and_says_so(results):
    (first,), (second,) = (result["pipeline"] for result in results)
    assert first == second and first.op is None and "pipeline" in first.origin and first.weights == "intact"


@pytest.mark.parametrize(("name", "words"), [("FullyShardedDataParallel", "FSDP1"), ("DeepSpeedEngine", "DeepSpeed")])
def test_what_cannot_be_guarded_is_refused(name, words):
    derived = type("Derived", (type(name, (nn.Module,), {}),), {})
    with pytest.raises(TypeError, match=f"model: {words} is not supported"):
        sw.Guard(nn.Sequential(derived()), object())
