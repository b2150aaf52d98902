"""Which sample a loader's error is about."""

import signal

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import sapwood as sw
from tests.guard.explain.mistakes import mlp, plain, train

pytestmark = pytest.mark.slow


class Clips(Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 13 and (self.fault == "raises" or (self.fault == "in a worker" and get_worker_info())):
            raise OSError("the file is truncated")
        length = {"short": 4 - (index == 13), "ragged": index + 1}.get(self.fault, 4)
        return {"x": torch.rand(length), "id": index}


class InBulk(Clips):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream(IterableDataset):
    def __iter__(self):
        return (Clips("short")[index] for index in range(24))


def explained(dataset, **settings):
    model = mlp()
    loader = DataLoader(dataset, batch_size=8, **settings)
    _, optimizer, step, _ = plain(model, lambda batch: model(batch["x"]).sum())
    error, (finding,) = train("watch", model, optimizer, step, loader)
    assert error.__notes__ == [f"\nSapwood: {finding}"]
    return finding


each_loader = pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="no workers"),
        pytest.param({"num_workers": 2, "multiprocessing_context": "fork"}, id="fork"),
        pytest.param({"num_workers": 1, "multiprocessing_context": "spawn"}, id="spawn", marks=pytest.mark.slow),
    ],
)


@each_loader
@pytest.mark.parametrize("kind", [Clips, InBulk])
def test_the_sample_that_raises(kind, settings):
    finding = explained(kind("raises"), shuffle=True, **settings)
    assert finding.indices == [13] and "the file is truncated" in finding.because
    assert "raise OSError" in finding.source[0]


@each_loader
def test_the_sample_that_differs(settings):
    finding = explained(Clips("short"), shuffle=True, **settings)
    assert finding.indices == [13]
    assert finding.because == "field x is [3] in it, and [4] in 7 of the batch's 8 samples"


def test_a_subset_gives_both_indices():
    finding = explained(Subset(Clips("raises"), range(10, 24)))
    assert "index 3 of the Subset dataset, which is index 13 of the Clips dataset" in finding.origin


def test_no_sample_is_blamed_when_all_differ():
    finding = explained(Clips("ragged"))
    assert finding.indices is None and "pad them" in finding.fix


def test_no_sample_is_blamed_for_what_happens_only_in_a_worker():
    finding = explained(Clips("in a worker"), num_workers=1, multiprocessing_context="fork")
    assert finding.indices is None and "did not recur" in finding.because
    assert "8, 9, 10, 11, 12, 13, 14, 15" in finding.seen[0]


def test_a_stream_has_positions_and_no_indices():
    finding = explained(Stream())
    assert finding.indices is None and finding.origin == "the sample at position 5 of the batch"


def test_loading_again_leaves_the_random_state():
    def after(front):
        torch.manual_seed(0)
        loader = DataLoader(Clips("raises"), batch_size=8, num_workers=1, multiprocessing_context="fork")
        train(front, None, None, lambda batch: None, loader)
        return torch.rand(1)

    assert after("watch") == after(None)


def test_a_decorated_step_that_draws_its_own_batch():
    model = mlp()
    batches = iter(DataLoader(Clips("raises"), batch_size=8))
    _, optimizer, step, _ = plain(model, lambda _: model(next(batches)["x"]).sum())
    _, (finding,) = train("decorator", model, optimizer, step, range(3))
    assert finding.indices == [13] and sw.Core.load(finding.core_path).finding == finding


def test_no_sample_is_blamed_for_a_signal_that_arrives_while_it_loads():
    class Interrupted(Clips):
        def __getitem__(self, index):
            signal.raise_signal(signal.SIGTERM)

    def on_term(number, frame):
        raise TimeoutError("the job is being pre-empted")

    before = signal.signal(signal.SIGTERM, on_term)
    try:
        error, findings = train("watch", None, None, print, DataLoader(Interrupted(None), batch_size=8))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert type(error) is TimeoutError and not findings
