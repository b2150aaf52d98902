"""Steps that draw their own batches."""

import itertools
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

import sapwood as sw
from tests.guard.steps import ORIGIN, batch, fault, origin, training

SOURCES = {
    "a list": iter,
    "a generator": lambda batches: ({"x": each["x"] * torch.rand(1)} for each in batches),
    "a cycle": itertools.cycle,
    "a loader": lambda batches: iter(DataLoader(batches, batch_size=None)),
}


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("source", SOURCES.values(), ids=list(SOURCES))
def test_a_fault_is_explained_and_no_batch_is_taken(source, count):
    model, optimizer, _ = training()
    guard = sw.Guard(model, optimizer, on_fault="skip")

    @guard
    def step(*, batches):
        for values in itertools.islice(batches, count):
            model(values).backward()
        optimizer.step(), optimizer.zero_grad()

    batches = source([batch(*[3] * (index == 2 * count - 1), rows=5 + index) for index in range(2 * count + 1)])
    step(batches=batches), step(batches=batches)
    (finding,) = guard.findings
    where = f"micro-batch {count - 1} of {count}, " * (count > 1)
    assert origin(finding) == ORIGIN and finding.samples == (f"{where}row 3 of {4 + 2 * count}",)
    assert len(next(batches)["x"]) == 5 + 2 * count
    assert origin(guard.replay(finding.core_path, step)) == ORIGIN


def test_the_replay_has_the_random_state_that_each_draw_left():
    def noisy():
        while True:
            yield torch.rand(3)

    torch.manual_seed(0)
    second = (torch.rand(3), torch.rand(1))[1]
    torch.manual_seed(0)
    assert fault(sw.Guard([])(lambda it: next(it) / (torch.rand(1) - second)), noisy()).op == "div"


def test_an_iterator_that_the_step_keeps_stores_nothing_after_the_call():
    kept = sw.Guard([])(lambda it: lambda: next(it))(torch.ones(2) for _ in range(3))
    drawn = weakref.ref(kept())
    assert drawn() is None and kept.__closure__[0].cell_contents._draws() is None


def test_a_healthy_step_with_an_iterator_in_its_closure_is_not_replayed_for_a_metric():
    model, optimizer, inner = training()
    batches = iter([batch()] * 3)
    step = sw.Guard(model, optimizer)(lambda: (inner(next(batches)).item(), torch.nan))
    step(), step()
    assert len(list(batches)) == 1
