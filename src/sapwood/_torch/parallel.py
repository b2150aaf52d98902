"""The insides of the process group, DDP and FSDP2."""

import contextlib
import functools
import inspect
import pickle
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn


def default_store() -> "distributed.Store":
    """The key-value store through which the ranks have met."""
    return distributed.distributed_c10d._get_default_store()


def distributed_part(whole: Tensor, mesh: Any, placements: Any) -> Tensor:
    """This rank's part of a tensor that every rank holds. With no `placements`, all of it."""
    from torch.distributed.tensor import distribute_tensor

    can_split_locally = "src_data_rank" in inspect.signature(distribute_tensor).parameters  # torch 2.6 scatters
    return distribute_tensor(whole.detach(), mesh, placements, **{"src_data_rank": None} if can_split_locally else {})


def is_joining(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the model has been in `DDP.join`, under which a rank may leave the loop before the others."""
    return bool(ddp._join_config.enable)


def is_in_use(process_group: Any) -> bool:
    """Tell whether a process group has not been destroyed."""
    return process_group in distributed.distributed_c10d._world.pg_map


def collectives_so_far(process_group: Any) -> int | None:
    """Count the collectives that this rank has begun on a group, or give None if its backend keeps no count."""
    try:
        return int(process_group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def collectives_on_all_groups() -> int:
    """Count the collectives that this rank has begun, on those groups that keep a count."""
    groups = list(distributed.distributed_c10d._world.pg_map)
    return sum(collectives_so_far(group) or 0 for group in groups)


def recorded_collectives() -> list[dict[str, Any]]:
    """Read the flight recorder of the CPU's backends, oldest entry first. Torch 2.6 has none.

    NCCL's recorder is left alone, since reading it queries the device's events.
    """
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    if dump is None:
        return []
    return list(pickle.loads(dump()).get("entries", ()))


def store_timeout() -> float:
    """Give the seconds of the default group's timeout, which `init_process_group` also sets on the store."""
    store: Any = default_store()
    return float(store.timeout.total_seconds())


def innermost_store(store: Any) -> Any:
    """Give the store under any prefixes."""
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    return store


def reduced_parameters(ddp: nn.parallel.DistributedDataParallel) -> list[Tensor]:
    """List the parameters in the order by which DDP's errors number them."""
    return list(ddp._build_params_for_reducer()[0])


class _IdleReducer:
    """Stands in for DDP's reducer, which would rebuild its buckets, with a broadcast, in the second forward pass."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def _rebuild_buckets(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)


@contextlib.contextmanager
def without_sync(ddp: nn.parallel.DistributedDataParallel) -> Iterator[None]:
    """A block in which DDP sends neither gradients nor buffers, and tells no joined rank of it."""
    quiet = {"require_backward_grad_sync": False, "require_forward_param_sync": False}
    changes = quiet | {"_join_config": ddp._join_config._replace(enable=False), "reducer": _IdleReducer(ddp.reducer)}
    before = {name: vars(ddp)[name] for name in changes}
    vars(ddp).update(changes)
    try:
        yield
    finally:
        vars(ddp).update(before)


def _sharded(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [module for module in modules if isinstance(module, fsdp.FSDPModule)] if fsdp else []


def fsdp_parameters(modules: Iterable[nn.Module]) -> list[Any]:
    """FSDP2's records of the parameters that `modules` shard."""
    return [p for m in _sharded(modules) for group in _fsdp_groups(m._get_fsdp_state()) for p in group.fsdp_params]


def _fsdp_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def recover_fsdp(modules: Iterable[nn.Module]) -> None:
    """Make FSDP2 ready for a new step, after one that raised."""
    for module in _sharded(modules):
        if (state := module._get_fsdp_state())._is_root:
            getattr(module, "reset_iter_state", functools.partial(_reset_older_fsdp, state))()


def _reset_older_fsdp(root: Any) -> None:
    """For a torch whose FSDP2 cannot recover by itself."""
    idle, shared = type(root._training_state).IDLE, root._state_ctx
    for state in shared.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _fsdp_groups(state):
            group._training_state, group._partial_reduce_output = idle, None
            group.finalize_backward()  # it waits for what is in flight
            group._to_sharded()
    root._comm_ctx.post_forward_order.clear()
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False


def sharded_parameter(record: Any) -> tuple[Tensor | None, Tensor]:
    """A parameter as FSDP2 gathers it, into memory that it frees again, and as it keeps it."""
    return getattr(record, "_unsharded_param", None), record.sharded_param


def gathered_tensors(record: Any) -> list[Tensor]:
    """The memory into which FSDP2 gathers a parameter."""
    return list(record.all_gather_outputs)


def unreduced_gradients(record: Any) -> tuple[Tensor | None, Tensor | None]:
    """The gradients that FSDP2 holds for one parameter while it accumulates without reducing them."""
    return record.unsharded_accumulated_grad, getattr(getattr(record, "_unsharded_param", None), "grad", None)


def set_unreduced_gradients(record: Any, accumulated: Tensor | None, unsharded: Tensor | None) -> None:
    record.unsharded_accumulated_grad = accumulated
    if hasattr(record, "_unsharded_param"):
        record._unsharded_param.grad = unsharded
