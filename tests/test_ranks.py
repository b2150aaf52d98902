"""What the guard sends between ranks on a healthy step."""

import torch
from torch import nn

import sapwood as sw
from sapwood import _torch
from tests.guard.steps import Model, batch, fault, training
from tests.ranks import on_ranks


class Collectives(_torch.DispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.namespace == "c10d"
        return operator(*args, **kwargs or {})


def count_collectives(step):
    for _ in range(3):
        step(batch())
    with Collectives() as seen:
        step(batch())
    return seen.count


def added(rank):
    counts = []
    for scaled in False, True:
        model, optimizer, _ = training(model=nn.parallel.DistributedDataParallel(Model()))
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled=scaled)

        def step(batch, model=model, optimizer=optimizer, scaler=scaler):
            optimizer.zero_grad()
            loss = model(batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            return loss

        guarded = sw.Guard(model, optimizer, scaler=scaler, core_dir=None)(step)
        counts.append(count_collectives(guarded) - count_collectives(step))
        assert fault(guarded, batch(3) if rank else batch()).rank == 1
    return counts


def test_a_healthy_step_adds_one_collective_and_a_fault_after_it_is_still_shared():
    assert on_ranks(added) == [[1, 1], [1, 1]]
