import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tests.checks.programs import N, bug, checked, cut_short, epochs, healthy, mlp, table, train, validate


def shared_out(data, **options):
    return DataLoader(data, N, sampler=DistributedSampler(data, 2, 0), **options)


@bug("same-order", says="set_epoch")
def test_a_sampler_that_is_not_told_the_epoch(bug):
    loader = shared_out(table(36))
    return epochs(loader, before=None if bug else loader.sampler.set_epoch)


@bug("same-order", says="Set the seed once")
def test_a_seed_that_is_set_in_each_epoch(bug):
    return epochs(DataLoader(table(), N, shuffle=True), before=lambda epoch: torch.manual_seed(0 if bug else epoch))


@pytest.mark.filterwarnings("ignore")
def test_workers_that_persist():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    report = checked(lambda: epochs(shared_out(table(36), **options), 2))
    assert [problem.kind for problem in report.problems] == ["same-order"]


@healthy
def test_an_order_that_was_not_asked_to_change():
    data = table(36)
    return epochs(DataLoader(data, N, sampler=DistributedSampler(data, 2, 0, shuffle=False)))


@healthy
def test_a_loader_that_only_validates():
    loader, model = shared_out(table(48)), mlp()
    return train(model, after=lambda: validate(model, itertools.islice(loader, 3)))


@healthy
def test_two_models_from_one_seed():
    loader = DataLoader(table(), N, shuffle=True)
    for _ in range(2):
        model = epochs(loader, 1, before=torch.manual_seed)
    return model


@healthy
def test_a_tiny_dataset_that_repeats_by_chance():
    return epochs(DataLoader(table(3), 1, shuffle=True), 2, before=lambda _: torch.manual_seed(0))


@healthy
def test_a_sampler_that_draws_for_its_length():
    class Buckets:
        def __iter__(self):
            return (rows.tolist() for rows in torch.randperm(24).split(N))

        def __len__(self):
            return sum(1 for _ in self)

    return epochs(DataLoader(table(), batch_sampler=Buckets()))


def test_the_steps_that_are_advised_reach_the_second_pass():
    def program():
        epochs(shared_out(table(2 * 7 * N)), 100)

    assert "--steps 17 " in cut_short(program, 4).not_checked["same-order"]
    assert [problem.kind for problem in cut_short(program, 17).problems] == ["same-order"]


def test_a_run_that_ends_by_itself_is_not_advised_to_take_more_steps():
    assert "--steps" not in str(checked(lambda: epochs(shared_out(table(36)), 1)))
