import functools

import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, CosineAnnealingWarmRestarts, LambdaLR, OneCycleLR
from torch.utils.data import DataLoader

from tests.checks.programs import N, bug, cut_short, epochs, healthy, mlp, table


def scheduled(make, *, each_batch, batches=9, count=2):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = make(optimizer)
    when = {"after_batch" if each_batch else "after": lambda *_: schedule.step()}
    return epochs(DataLoader(table(batches * N), N), count, model, optimizer, **when)


@bug("scheduler-rate", says="T_max=2")
def test_a_cosine_of_epochs_that_is_stepped_for_each_batch(bug):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    schedule = CosineAnnealingLR(optimizer, 2 if bug else 18)

    def step():
        schedule.step()  # <- here

    return epochs(DataLoader(table(9 * N), N), 2, model, optimizer, after_batch=step)


@bug("scheduler-rate", says="2 epochs of 9 updates")
def test_a_cycle_of_batches_that_is_stepped_for_each_epoch(bug):
    return scheduled(lambda optimizer: OneCycleLR(optimizer, 0.1, epochs=2, steps_per_epoch=9), each_batch=not bug)


@bug("scheduler-rate", says="13 epochs")
def test_a_schedule_as_transformers_makes_it(bug):
    def linear(step, *, num_training_steps):
        return 1 - step / num_training_steps

    rule = functools.partial(linear, num_training_steps=13 * 9)
    return scheduled(lambda optimizer: LambdaLR(optimizer, rule), each_batch=not bug)


@healthy
def test_a_round_number_of_epochs():
    return scheduled(lambda optimizer: CosineAnnealingLR(optimizer, 90), each_batch=False)


@healthy
def test_a_cosine_that_ends_early():
    return scheduled(lambda optimizer: CosineAnnealingLR(optimizer, 7), each_batch=True, count=1)


@healthy
def test_warm_restarts():
    return scheduled(lambda optimizer: CosineAnnealingWarmRestarts(optimizer, 2), each_batch=True)


def test_the_steps_that_are_advised_reach_past_the_cosine():
    def program():
        scheduled(lambda optimizer: CosineAnnealingLR(optimizer, 8), each_batch=True, batches=30)

    assert "--steps 13 " in cut_short(program, 5).not_checked["scheduler-rate"]
    assert [problem.kind for problem in cut_short(program, 13).problems] == ["scheduler-rate"]
