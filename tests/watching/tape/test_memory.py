"""What the script drops is freed, but for 64 MB and the present batch, and a replay uses whatever is left."""

import functools
import math
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

import sapwood as sw
from tests.guard.steps import training
from tests.watching.test_findings import failure

pytestmark = pytest.mark.slow

MB = 1 << 20
FLOATS_IN_A_MB = MB // 4


def large(megabytes, rows=8):
    """Ones in the first four columns. The other pages are never touched, so they take no real memory."""
    values = torch.empty(rows, megabytes * FLOATS_IN_A_MB // rows)
    values[:, :4] = 1
    return values


def memory_ref(tensor):
    return StorageWeakRef(tensor.untyped_storage())


class Narrow(nn.Linear):
    """Reads four columns, and has a bad gradient for a row of zeros."""

    def __init__(self):
        super().__init__(4, 4, bias=False)

    def forward(self, x):
        return super().forward(x[:, :4].clone()).square().sum(1).sqrt().mean()


class Distil(nn.Module):
    def forward(self, student, teacher):
        return (student - teacher[:, :4].clone()).square().mean()


@pytest.fixture
def model():
    return Narrow()


@pytest.fixture
def optimizer(model):
    """With one in sight, a step lasts until its update, and does not end after the backward pass."""
    return torch.optim.SGD(model.parameters(), lr=0.01)


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.as_tensor, torch.tensor])
def test_a_raw_dataset_is_freed_at_once(convert):
    with sw.watch(core_dir=None):
        raw = np.zeros((70, FLOATS_IN_A_MB), np.float32)
        alive = weakref.ref(raw)
        data = convert(raw)[:, :4] / 255
        del raw
        assert alive() is None and data.shape == (70, 4)


def test_a_raw_list_is_freed():
    number = float("0.5")
    with sw.watch(core_dir=None):
        before = sys.getrefcount(number)
        data = torch.tensor([[number] * 1000] * 1000)
        assert sys.getrefcount(number) == before and data.shape == (1000, 1000)


def test_a_nan_in_a_long_list_is_still_found(model, optimizer):
    def loop():
        model(torch.tensor([[math.nan if row == 5 else 1.0] * 4 for row in range(512)])).backward()
        optimizer.step()

    assert failure(loop).op == "tensor"


SLICES = {
    "rows": lambda shard: shard[2:4, :4],
    "narrow": lambda shard: shard.narrow(1, 0, 4),
    "chunk": lambda shard: shard.chunk(8)[1],
    "stacked": lambda shard: torch.stack([shard[0, :4], shard[1, :4]]),
}


@pytest.mark.parametrize("how", SLICES)
def test_a_shard_behind_a_slice_is_freed_at_once(how, model, optimizer):
    with sw.watch(core_dir=None):
        shard = large(80)
        memory = memory_ref(shard)
        model(SLICES[how](shard)).backward()
        del shard
        assert memory.expired()


def test_a_shard_behind_an_array_is_freed_at_once(model, optimizer):
    with sw.watch(core_dir=None):
        shard = np.ones((20 * MB // 4, 4), np.float32)
        alive = weakref.ref(shard)
        for start in range(12):  # more than the first calls, whose inputs are copied in any case
            model(torch.from_numpy(shard[start : start + 8])).backward()
        del shard
        assert alive() is None


@pytest.mark.parametrize("from_numpy", [False, True])
def test_a_fault_in_a_slice_of_a_dropped_shard_is_explained(from_numpy, model, optimizer):
    def load():
        shard = large(80)
        shard[5, :4] = 0
        return torch.from_numpy(shard.numpy()[:, :4]) if from_numpy else shard[:, :4]

    def loop():
        model(load()).backward()
        optimizer.step()

    finding = failure(loop)
    assert (finding.op, finding.rows) == ("sqrt", [5])


def test_a_buffer_that_numpy_refills_is_replayed_with_its_latest_values(model, optimizer):
    def loop(array):
        for _ in range(8):  # the first calls' inputs are copied in any case
            model(torch.ones(1, 4))
        x = torch.from_numpy(array)
        model(x).backward()
        array[2] = 0
        model(x).backward()
        optimizer.step()

    assert failure(loop, np.ones((8, 4), np.float32)).op == "sqrt"


def test_a_teachers_logits_are_freed():
    class Teacher(nn.Module):
        def forward(self, x):
            return large(100)

    student, optimizer, _ = training(model=nn.Linear(4, 4))
    teacher, criterion = Teacher(), Distil()
    with sw.watch(core_dir=None):
        for step, x in enumerate(torch.randn(4, 8, 4)):
            logits = teacher(x)
            memory = memory_ref(logits)
            criterion(student(x), logits).backward()
            del logits
            assert memory.expired()
            if step % 2:
                optimizer.step()


def test_a_teachers_logits_are_made_again_for_a_replay():
    class Teacher(nn.Module):
        def forward(self, x):
            return x.log().repeat(1, 20 * MB // 32)

    student, optimizer, _ = training(model=nn.Linear(4, 4))

    def loop(x):
        Distil()(student(x), Teacher()(x)).backward()
        optimizer.step()

    assert failure(loop, 1 - 2 * torch.eye(8, 4), core_dir=None).op == "log"


@pytest.mark.parametrize("megabytes", [5, 25, 40, 100])
@pytest.mark.parametrize("is_bad", [False, True])
def test_at_most_64_mb_are_kept_beyond_the_present_batch(megabytes, is_bad, model, optimizer):
    """After a bad micro-batch the tape can drop none as finite."""
    memories = []
    with sw.watch(core_dir=None, on_fault="skip"):
        for index in range(20):
            x = large(megabytes)
            x[0, :4] = float(not (is_bad and index == 0))
            memories.append(memory_ref(x))
            model(x).backward()
            del x
            assert sum(not memory.expired() for memory in memories[:-1]) * megabytes <= 64
        optimizer.zero_grad()


def test_views_of_one_storage_are_counted_once(model, optimizer):
    def rows():
        values = large(12, rows=16)
        values[15, :4] = 0
        return values

    def loop():
        sum(model(row) for row in rows().split(1)).backward()
        optimizer.step()

    assert failure(loop, core_dir=None).op == "sqrt"


def test_a_large_batch_is_let_go_at_the_update(model, optimizer):
    memory = memory_ref(x := large(100))
    with sw.watch(core_dir=None):
        model(x).backward()
        del x
        optimizer.step()
        assert memory.expired()


def test_a_large_batch_of_an_evaluation_is_freed_at_once(model):
    with sw.watch(core_dir=None), torch.no_grad():
        memory = memory_ref(x := large(100))
        model(x)
        del x
        assert memory.expired()


def test_batches_of_graphs_are_counted():
    class Graphs:
        def __init__(self, x):
            self.x = x

        def __call__(self):
            return self.x

    class Network(Narrow):
        def forward(self, graphs):
            return super().forward(graphs())

    model, alive = Network(), []
    with sw.watch(core_dir=None), torch.no_grad():
        for _ in range(6):
            alive.append(weakref.ref(graphs := Graphs(large(100))))
            model(graphs)
        assert sum(ref() is not None for ref in alive) == 1


def test_a_loaders_other_data_is_freed(model, optimizer):
    alive = []

    def collate(samples):
        alive.append(weakref.ref(raw := np.zeros((8, MB))))
        return {"x": torch.stack(samples), "raw": raw}

    with sw.watch(core_dir=None):
        for values in DataLoader(torch.ones(32, 4), 8, collate_fn=collate):
            model(values["x"]).backward()
        assert sum(ref() is not None for ref in alive) == 1


def test_a_table_is_not_copied_at_each_step(model, optimizer):
    table = torch.from_numpy(np.ones((FLOATS_IN_A_MB, 4), np.float32))

    def step():
        model(table.index_select(0, torch.arange(8))).backward()
        optimizer.step()

    with sw.watch(core_dir=None):
        for _ in range(3):
            step()
        with torch.profiler.profile(record_shapes=True) as profile:
            step()
    read = {event.name for event in profile.events() if list(table.shape) in event.input_shapes}
    assert "aten::index_select" in read and "aten::clone" not in read


def batches(count, bad, megabytes):
    """They are made outside the watch, and no variable holds one after it has been taken."""
    made = [large(megabytes).zero_() for _ in range(count)]
    for index, x in enumerate(made):
        x[:, :4] = 1
        x[5, :4] = float(index != bad)
    return made[::-1]


def accumulate(model, optimizer, remaining):
    while remaining:
        model(remaining.pop()).backward()
    optimizer.step()


@pytest.mark.parametrize("count", [1, 3])
def test_a_fault_in_the_latest_large_micro_batch_is_explained(count, model, optimizer):
    finding = failure(accumulate, model, optimizer, batches(count, count - 1, 66), core_dir=None)
    assert (finding.op, finding.rows, finding.weights) == ("sqrt", [5], "intact")


def test_a_fault_in_a_micro_batch_that_is_gone_is_said_not_to_be_replayed(model, optimizer):
    finding = failure(accumulate, model, optimizer, batches(2, 0, 66), core_dir=None)
    assert (finding.op, finding.reproduced, finding.weights) == (None, False, "intact")
    assert "could not be replayed" in finding.origin and "the script freed it" in finding.origin


def test_a_large_micro_batch_that_the_script_holds_is_replayed(model, optimizer):
    held = batches(2, 0, 66)
    finding = failure(accumulate, model, optimizer, list(held), core_dir=None)
    assert (finding.op, finding.rows) == ("sqrt", [5]) and "micro-batch 0 of 2" in finding.samples[0]


def test_an_early_guilty_micro_batch_outlasts_the_later_ones(model, optimizer):
    finding = failure(accumulate, model, optimizer, batches(9, 0, 10), core_dir=None)
    assert (finding.op, finding.rows) == ("sqrt", [5])
    assert "micro-batches that Sapwood did not keep in memory" in finding.samples[0]


def test_a_large_batch_from_a_loader_is_replayed_from_before_the_loop_has_changed_it(model, optimizer):
    def loop(loader):
        model(next(loader)[:, :4].reciprocal()).backward()
        optimizer.step()

    loader = DataLoader(batches(1, 0, 66)[0], 8)
    finding = failure(loop, iter(loader), core_dir=None)
    assert (finding.op, finding.indices) == ("reciprocal", [5])


def test_a_replay_starts_after_an_input_that_is_gone(model, optimizer):
    def loop(remaining):
        x = remaining.pop()[:, :4] * 2
        model(x.log()).backward()
        optimizer.step()

    finding = failure(loop, batches(1, 0, 66))
    assert (finding.op, finding.rows) == ("log", [5])


def test_a_step_with_no_start_left_still_writes_its_core(model, optimizer):
    def loop(remaining):
        (model(torch.ones(8, 4)) / remaining.pop()[:, :4].min()).backward()
        optimizer.step()

    finding = failure(loop, batches(1, 0, 66))
    assert not finding.reproduced and "the step could not be replayed" in finding.origin
    assert sw.Core.load(finding.core_path).finding.origin == finding.origin


def test_a_module_with_no_parameters_need_not_be_kept(model, optimizer):
    def loop():
        nn.Sequential(nn.Flatten(0), nn.Softmax(0))(nn.MSELoss()(model(torch.zeros(2, 4)), torch.ones(()))).backward()
        optimizer.step()

    assert failure(loop).op == "sqrt"


def test_a_slice_of_a_sequential_need_not_be_kept():
    layers, optimizer, _ = training(model=nn.Sequential(nn.ReLU(), Narrow(), nn.Tanh()))

    def loop():
        layers[:2](torch.zeros(2, 4)).backward()
        optimizer.step()

    assert failure(loop).op == "sqrt"


def test_a_method_that_is_an_argument_is_replayed(model, optimizer):
    def loop(function):
        x = model(torch.ones(2, 4)) * torch.zeros(2, 4)
        torch.utils.checkpoint.checkpoint(function, x, use_reentrant=True).backward()
        optimizer.step()

    assert failure(loop, functools.partial(model.forward)).op == "sqrt"
