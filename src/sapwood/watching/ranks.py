"""Whether the other ranks take part in a step. A collective that one of them does not make would hang the job."""

import itertools
import time

import torch.distributed as dist
from torch.optim import Optimizer

from sapwood import _ranks, _torch
from sapwood._loop.index import ModelIndex, parameters_of

PATIENCE = 30.0
"""How many seconds a rank waits for the others to say that they are watched, or that they stop."""

_stops = itertools.count()


class StoppedAlone(RuntimeError):
    """Ends a rank that can no longer make the collectives which the others expect of it."""


def announce(claim: str = "watched") -> None:
    """Tell the other ranks through the store, which needs no answer."""
    if _ranks.world_size() > 1:
        _torch.default_store().set(f"sapwood/{claim}/{_ranks.rank()}", "")


def are_all(claim: str, group: _ranks.Group | None) -> bool:
    """Whether every rank makes this claim. The first that knows, or has waited long enough, answers for all."""
    announce(claim)
    store, keys = _torch.default_store(), [f"sapwood/{claim}/{rank}" for rank in _ranks_in(group)]
    end = time.monotonic() + PATIENCE
    while not (have_all := store.check(keys)) and time.monotonic() < end:
        time.sleep(0.05)
    return _agreed(claim, group, have_all)


def may_stop(group: _ranks.Group | None) -> bool:
    """Whether this rank can stop watching: if the ranks have not begun to, and now will not, or if all of them stop."""
    return _ranks.world_size() == 1 or not _agreed("watched", group, False) or are_all(f"stop-{next(_stops)}", group)


def is_shared(optimizer: Optimizer, index: ModelIndex) -> bool:
    """Whether every rank makes this update. One rank may train a model of its own, such as a probe."""
    replicated = {id(parameter) for model in index.replicated for parameter in model.parameters()}
    return any(id(parameter) in replicated or _torch.is_sharded(parameter) for parameter in parameters_of(optimizer))


def _agreed(claim: str, group: _ranks.Group | None, proposal: bool) -> bool:
    key = f"sapwood/all-{claim}/{hash(_ranks_in(group))}"
    answer: bytes = _torch.default_store().compare_set(key, "", str(proposal))
    return answer == b"True"


def _ranks_in(group: _ranks.Group | None) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks((group and group.process_group) or dist.group.WORLD))
