"""Whether the other ranks take part in a step. A collective that one of them does not make would hang the job."""

import time

import torch.distributed as dist
from torch.optim import Optimizer

from sapwood import _ranks, _torch
from sapwood.guard.step.index import ModelIndex, parameters_of

PATIENCE = 30.0
"""How many seconds a rank waits for the others to say that they are watched."""


def announce() -> None:
    """Tell the other ranks that this one is watched, through the store, which needs no answer."""
    if _ranks.world_size() > 1:
        _torch.default_store().set(f"sapwood/watched/{_ranks.rank()}", "")


def are_all_watched(group: _ranks.Group) -> bool:
    """The first rank that knows the answer, or has waited long enough, gives it for all."""
    announce()
    ranks = dist.get_process_group_ranks(group.process_group or dist.group.WORLD)
    store, keys = _torch.default_store(), [f"sapwood/watched/{rank}" for rank in ranks]
    end = time.monotonic() + PATIENCE
    while not (are_all := store.check(keys)) and time.monotonic() < end:
        time.sleep(0.05)
    answer: bytes = store.compare_set(f"sapwood/all-watched/{hash(tuple(ranks))}", "", str(are_all))
    return answer == b"True"


def is_shared(optimizer: Optimizer, index: ModelIndex) -> bool:
    """Whether every rank makes this update. One rank may train a model of its own, such as a probe."""
    replicated = {id(parameter) for model in index.replicated for parameter in model.parameters()}
    return any(id(parameter) in replicated or _torch.is_sharded(parameter) for parameter in parameters_of(optimizer))
