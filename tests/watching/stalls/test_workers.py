"""A loader's workers that are stuck or lost."""

import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import sapwood as sw
from tests.watching.stalls.jobs import line_of, printed_by


class Samples(Dataset):
    def __init__(self, fate=None):
        self.fate = fate

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 6 and self.fate == "stuck":
            time.sleep(600)
        if index == 6 and self.fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 6 and self.fate == "exits":
            os._exit(3)
        return index + torch.rand(()).item()


class Batches(Samples):
    def __getitems__(self, indices):
        assert type(indices) is list
        return [self[index] for index in indices]


class Stream(IterableDataset):
    def __iter__(self):
        return map(Samples("killed").__getitem__, range(12))


def load(dataset, rank, num_workers=2, context="fork", **options):
    context = context if num_workers else None
    list(DataLoader(dataset, 4, num_workers=num_workers, multiprocessing_context=context, **options))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stuck_sample_is_named_with_its_line(workers):
    said = printed_by(
        functools.partial(load, Samples("stuck"), num_workers=workers), until="dataset index", hang_after=2
    )
    assert "loading dataset index 6" in said and line_of(Samples.__getitem__, "sleep") in said
    assert ("worker 1 is" in said) == bool(workers) and "worker 0" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (Samples("killed"), {}, "while it was loading dataset index 6"),
        (Samples("killed"), {"context": "spawn", "num_workers": 1}, "while it was loading dataset index 6"),
        (Samples("exits"), {}, "while it was loading dataset index 6"),
        (Subset(Samples("killed"), range(1, 12)), {}, "while it was loading dataset index 5"),
        (Batches("killed"), {}, "while it was loading the batch of dataset indices 4, 5, 6, 7"),
        (Stream(), {"num_workers": 1}, "while it was loading its batch 2 of an iterable dataset"),
        (Samples("stuck"), {"timeout": 4}, "worker 1 is loading dataset index 6"),
    ],
)
def test_the_error_of_a_lost_worker_names_its_sample(dataset, options, expected):
    assert expected in printed_by(functools.partial(load, dataset, **options), hang_after=None)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("dataset", [Samples(), Batches(), Subset(Batches(), range(9))])
def test_healthy_workers_give_the_same_batches(dataset):
    def batches():
        torch.manual_seed(0)
        loader = DataLoader(dataset, 4, True, num_workers=2, persistent_workers=True, multiprocessing_context="fork")
        return [batch.tolist() for _ in range(2) for batch in loader]

    with sw.watch():
        watched = batches()
    assert watched == batches()


@pytest.mark.slow
def test_a_spawned_worker_imports_nothing_that_a_file_beside_the_script_could_hide():
    code = "import sys, torch; tops = lambda: {name.partition('.')[0] for name in sys.modules}; before = tops()"
    code += "; import sapwood._slots; print(*tops() - before - {'mmap'})"
    environment = os.environ | {"PYTHONPATH": str(Path(sw.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=environment) == "sapwood\n"
