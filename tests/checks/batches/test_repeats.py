import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

from tests.checks.programs import (
    STEPS,
    C,
    D,
    N,
    batches,
    bug,
    checked,
    healthy,
    mlp,
    train,
)


class Stream(IterableDataset):
    def __init__(self, shared):
        self.rows, self.shared = [pair for x, y in batches() for pair in zip(x, y, strict=True)], shared

    def __iter__(self):
        return iter(self.rows if self.shared else self.rows[get_worker_info().id :: 2])


class Noisy(Dataset):
    def __init__(self, seed):
        self.generator, self.seed = None, seed

    def __len__(self):
        return N * STEPS

    def __getitem__(self, index):
        self.generator = self.generator or np.random.default_rng(self.seed())
        return torch.from_numpy(self.generator.normal(size=D)).float(), index % C


def from_workers(dataset):
    return DataLoader(dataset, N, num_workers=2, multiprocessing_context="fork")


@bug("repeated-data", says="16 batches held 8")
def test_each_worker_reads_the_whole_stream(bug):
    return train(mlp(), data=from_workers(Stream(bug)))


@bug("repeated-data")
def test_each_worker_has_the_same_seed(bug):
    return train(mlp(), data=from_workers(Noisy(lambda: 0 if bug else get_worker_info().id)))


@healthy
def test_several_updates_on_each_batch():
    loader = from_workers(Stream(False))
    return train(mlp(), data=((x.clone(), y) for x, y in loader for _ in range(2)))


@healthy
def test_several_updates_on_each_array():
    return train(
        mlp(), data=((torch.from_numpy(x.numpy()), torch.tensor(y.tolist())) for x, y in batches() for _ in "ab")
    )


@pytest.mark.parametrize("count", [1, 2])
def test_epochs_of_a_tiny_dataset(count):
    def program():
        loader = from_workers(TensorDataset(torch.randn(N * count, D), torch.arange(N * count) % C))
        return train(mlp(), data=(batch for _ in range(5) for batch in loader))

    report = checked(program)
    assert report.problems == [] and "repeated-data" in report.checked


@bug("repeated-data")
def test_a_draw_that_the_batch_only_tells_of(bug):
    class Turned(Noisy):
        def __getitem__(self, index):
            angle = super().__getitem__(index)[0][0]
            return {"x": torch.arange(D).add(index + angle).sin(), "y": index % C, "angle": angle}

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in from_workers(Turned(lambda: 0 if bug else get_worker_info().id)):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
        optimizer.step()
    return model


@healthy
def test_labels_that_are_sorted():
    labels = torch.cat([torch.arange(N).roll(turn).repeat(5) % C for turn in range(2)])
    return train(mlp(), data=from_workers(TensorDataset(torch.randn(len(labels), D), labels)))


@healthy
def test_batches_of_one_class_each():
    labels = torch.arange(C).repeat_interleave(2 * N)
    return train(mlp(), data=from_workers(TensorDataset(torch.randn(len(labels), D), labels)))
