"""A sample is named on the evidence of what the loader gave. The cases are model-labelled."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import sapwood as sw
from tests.guard.steps import fault
from tests.watching.test_findings import failure

BAD = 13


def clip(index, length=4):
    values = torch.rand(length, 2, generator=torch.Generator().manual_seed(index)) + 1
    return values * (index != BAD)


class Clips(Dataset):
    def __init__(self, make=clip):
        self.make = make

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.make(index)


def ragged(index):
    return clip(index, 2 + index % 5)


def train(loader, loss_of):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def of_logs(model, x):
    return model(x.log()).square().mean()


class Sorting:
    def __call__(self, samples):
        return self.pad(samples)

    def pad(self, samples):
        return pad_sequence(sorted(samples, key=len, reverse=True), batch_first=True, padding_value=1)


def as_graphs(samples):
    graph = torch.arange(len(samples)).repeat_interleave(torch.tensor([len(each) for each in samples]))
    return {"x": torch.cat(samples), "graph": graph}


def of_graphs(model, batch):
    return model(batch["x"].log()).mul(batch["graph"][:, None] + 1).square().mean()


class Graphs:
    def __init__(self, samples):
        vars(self).update(as_graphs(samples))


LAYOUTS = {
    "sorted in a helper": (Sorting(), of_logs),
    "time first": (lambda samples: pad_sequence(samples[::-1], padding_value=1), of_logs),
    "packed": (torch.cat, of_logs),
    "graphs": (as_graphs, of_graphs),
    "graphs in an object": (Graphs, lambda model, batch: of_graphs(model, vars(batch))),
    "pairs": (lambda samples: pad_sequence([each + 1 for each in samples] + samples, True, 1), of_logs),
    "a list": (list, lambda model, images: sum(of_logs(model, image) for image in images)),
}


@pytest.mark.parametrize("size", [2, 3, 6])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_sample_is_named_however_the_collate_function_lays_it_out(layout, size):
    collate, loss_of = LAYOUTS[layout]
    finding = failure(train, DataLoader(Clips(ragged), size, shuffle=True, collate_fn=collate), loss_of)
    assert finding.indices == [BAD] and f"dataset index {BAD}" in finding.samples[0]


def test_a_sorted_sample_has_its_row_in_the_batch_and_not_its_place_in_the_draw():
    finding = failure(train, DataLoader(Clips(ragged), 6, collate_fn=Sorting()), of_logs)
    lengths = sorted((len(ragged(index)) for index in range(12, 18)), reverse=True)
    assert finding.rows == [lengths.index(len(ragged(BAD)))]
    assert sw.Core.load(finding.core_path).kwargs["batch"][finding.rows[0], 0].tolist() == [0, 0]


def augmented(index):
    return clip(index, random.randint(2, 9)) * random.uniform(1, 2)


def test_under_random_augmentation_an_index_needs_a_collate_function_that_keeps_the_order():
    random.seed(0)
    kept = failure(train, DataLoader(Clips(augmented), 6, collate_fn=lambda s: pad_sequence(s, True, 1)), of_logs)
    assert (kept.rows, kept.indices) == ([1], [BAD])
    moved = failure(train, DataLoader(Clips(augmented), 6, collate_fn=Sorting()), of_logs)
    assert len(moved.rows) == 1 and moved.indices is None
    assert moved.samples[-1].startswith("the loader drew indices 12, 13, 14, 15, 16, 17")


def test_fetching_again_moves_no_generator_and_no_counter():
    class Noisy(Clips):
        def __init__(self):
            self.generator, self.reads = np.random.default_rng(0), 0

        def __getitem__(self, index):
            self.reads += 1
            return clip(index) * (1 + self.generator.random() + random.random())

    def state_after(block):
        random.seed(0)
        dataset = Noisy()
        with block:
            train(DataLoader(dataset, 6, collate_fn=torch.stack), of_logs)
        return dataset.reads, dataset.generator.random(), random.random()

    assert state_after(sw.watch(on_fault="skip", core_dir=None)) == state_after(torch.enable_grad())


def test_a_run_that_survives_its_fault_has_no_sample_fetched_twice():
    reads = []
    dataset = Clips(lambda index: reads.append(index) or clip(index))
    with sw.watch(core_dir=None) as guard:
        train(DataLoader(dataset, 6, collate_fn=torch.stack), lambda model, x: model(x).mean() + x.log().mean())
    assert guard.findings[0].survived and guard.findings[0].rows == [1] and reads == list(range(24))


def test_subsets_give_the_index_in_the_whole_too():
    subset = Subset(Subset(Clips(), range(10, 24)), [5, 3, 1, 0])
    finding = failure(train, DataLoader(subset, 4), of_logs)
    assert finding.samples == (f"row 1 of 4: dataset index 1 in the Subset, which is {BAD} in the whole dataset",)


@pytest.mark.parametrize("copies", [False, True])
def test_a_nan_that_the_loop_writes_has_its_row(copies):
    def loss_of(model, x):
        x = x.clone() if copies else x
        x[2] = torch.nan
        return model(x).square().mean()

    finding = failure(train, DataLoader(torch.rand(8, 2), 8, sampler=range(7, -1, -1)), loss_of)
    assert (finding.rows, finding.indices) == ([2], [5]) and "the step itself wrote" in finding.samples[1]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_columns_of_a_batch_are_neither_rows_nor_micro_batches(count):
    columns = torch.rand(count, 24) + 1
    columns[0, BAD] = 0

    def loss_of(model, batch):
        return of_logs(model, torch.stack([batch[0], sum(batch[1:])], 1))

    watched = failure(train, DataLoader(TensorDataset(*columns), 6), loss_of)
    assert watched.samples == (f"row 1 of 6: dataset index {BAD}",)
    model = nn.Linear(2, 2)
    step = sw.Guard(model, core_dir=None)(lambda batch: loss_of(model, batch).backward())
    assert fault(step, list(columns[:, 12:18])).samples == ("row 1 of 6",)


def test_the_coordinates_of_a_camera_are_no_rows():
    def loss_of(model, view):
        return (model.weight.sum() * view["camera"].log().sum() - view["depth"]).square().mean()

    finding = failure(train, [{"camera": torch.tensor([1.0, 0.0]), "depth": torch.rand(16)}], loss_of)
    assert finding.rows is None and "of 2" not in str(finding)


def test_the_text_comes_from_the_one_tokenizer_at_hand():
    tokenizers = pytest.importorskip("tokenizers")
    rows = [{"input_ids": torch.tensor([3, 1 if index == BAD else 2])} for index in range(24)]

    def words():
        return tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "zebra": 1, "cat": 2, "dog": 3}, "pad"))

    def loop(owner):
        train(DataLoader(rows, 6), lambda model, batch: of_logs(model, batch["input_ids"] - 1.0))

    assert failure(loop, types.SimpleNamespace(tokenizer=words())).samples[0].endswith("'dog zebra'")
    assert "zebra" not in str(failure(loop, types.SimpleNamespace(source=words(), target=words())))
