import collections
import gc

import torch
import torch.nn.functional as F

from tests.checks.programs import (
    bug,
    healthy,
    mlp,
    train,
)


def keeping(keep):
    def loss(x, y):
        keep(value := F.cross_entropy(out := model(x), y), out)
        return value / 2

    return train(model := mlp(), loss)


@bug("graph-kept", says="8 of the graphs")
def test_a_list_of_outputs(bug):
    kept = []
    return keeping(lambda loss, out: kept.append(out if bug else out.detach()))


@bug("graph-kept", says="8 updates")
def test_a_moving_average_of_losses(bug):
    average = 0

    def keep(loss, out):
        nonlocal average
        average = 0.9 * average + 0.1 * (loss if bug else loss.item())  # <- here

    return keeping(keep)


@bug("graph-kept")
def test_a_sum_in_place(bug):
    total = torch.zeros(())
    return keeping(lambda loss, out: total.add_(loss if bug else loss.detach()))  # <- here


@healthy
def test_a_window_of_losses():
    window = collections.deque(maxlen=5)
    return keeping(lambda loss, out: window.append(loss))


@healthy
def test_garbage_that_waits_for_the_collector():
    def keep(loss, out):
        cycle = [loss]
        cycle.append(cycle)

    gc.disable()
    try:
        return keeping(keep)
    finally:
        gc.enable()


@healthy
def test_a_loss_that_is_summed_over_time():
    model = mlp()
    return train(model, lambda x, y: sum(F.cross_entropy(model(x + shift), y) for shift in range(9)))
