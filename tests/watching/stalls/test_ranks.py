"""Real gloo ranks that hang, die, or are only slow."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.watching.stalls.jobs import line_of, printed_by

pytestmark = pytest.mark.slow
with_recorder = pytest.mark.skipif(
    not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="gloo has no flight recorder in this torch"
)


def trainer(model=None):
    model = nn.parallel.DistributedDataParallel(model or nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(x=None):
        model(torch.ones(2, 3) if x is None else x).sum().backward()
        optimizer.step()

    return step


def one_rank_gathers(rank):
    step = trainer()
    for number in range(9):
        step()
        if rank == 1 and number == 3:
            dist.all_gather([torch.zeros(1) for _ in range(3)], torch.ones(1))


def test_a_collective_on_one_rank_is_reported_once_with_the_others_grouped():
    said = printed_by(one_rank_gathers, size=3, until="because", linger=10)
    assert said.count("no progress") == 1 and "at step 4" in said
    assert f"rank 1: waiting in all_gather at {line_of(one_rank_gathers, 'all_gather')}" in said
    assert "ranks 0, 2: " in said and "in backward()" in said


def uneven(rank):
    step = trainer()
    for x in DataLoader(torch.ones(14 - 4 * rank, 3), batch_size=2):
        step(x)
    dist.barrier()


def test_unequal_numbers_of_batches():
    said = printed_by(uneven, size=2, until="because")
    assert f"at {line_of(uneven, 'DataLoader')} in uneven has unequal numbers of batches: 7 on rank 0, 5 on" in said


def ragged(rank):
    if rank == 2:
        time.sleep(600)
    dist.broadcast(torch.ones(2 + rank), src=2)


@with_recorder
def test_unequal_shapes():
    said = printed_by(ragged, size=3, until="because")
    assert "unequal shapes: float [2] on rank 0, float [3] on rank 1" in said
    assert f"rank 2: stopped at {line_of(ragged, 'sleep')}" in said


def both_receive(rank):
    dist.recv(torch.ones(1), 1 - rank)


def test_two_ranks_that_wait_for_each_others_message():
    assert "ranks 0, 1: waiting in recv at" in printed_by(both_receive, size=2, until="where")


def one_freezes(rank):
    step = trainer()
    step()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    step()


def test_a_frozen_rank_is_named():
    assert "rank 1: no answer" in printed_by(one_freezes, size=2, until="where")


def one_evaluates(rank):
    step, model = trainer(), nn.Linear(1, 1)
    step()
    end = time.monotonic() + 12
    while rank == 0 and time.monotonic() < end:
        model(torch.ones(1))
        time.sleep(0.01)
    dist.barrier()


def test_waiting_for_a_rank_that_evaluates_is_no_stall():
    assert printed_by(one_evaluates, size=2, hang_after=3) == "left\nleft\n"
    assert not os.path.exists("cores")


def one_is_killed(rank):
    step = trainer()
    for number in range(9):
        if (rank, number) == (2, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        step()


def test_the_others_errors_name_a_killed_rank():
    said = printed_by(one_is_killed, size=3, hang_after=60)
    assert said.count("Sapwood: rank 2 died without reporting an error, which caused this error") == 2


def one_raises(rank):
    step = trainer()
    step()
    if rank == 1:
        raise KeyError("label")
    step()


def test_the_others_errors_name_a_rank_that_raised():
    said = printed_by(one_raises, size=2, hang_after=60)
    assert said.count(f"Sapwood: rank 1 raised KeyError at {line_of(one_raises, 'raise KeyError')}") == 1


def leaves_a_layer_out(rank):
    model = nn.Linear(3, 1)
    model.frozen, model.spare = nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1)
    step = trainer(model)
    step()
    step()


def test_unused_parameters_are_named():
    assert printed_by(leaves_a_layer_out, size=2, hang_after=60).count("them: spare.weight, spare.bias. ") == 2
