"""The insides of a data loader's workers, and of its fetcher."""

import inspect
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import Subset, _DatasetKind
from torch.utils.data._utils import fetch, worker


def worker_arguments(process: BaseProcess) -> dict[str, Any] | None:
    """Give the arguments of a loader's worker that has not started, by name. None for any other process."""
    if getattr(process, "_target", None) is not worker._worker_loop:
        return None
    given = inspect.signature(worker._worker_loop).bind(*vars(process)["_args"], **vars(process)["_kwargs"])
    return dict(given.arguments) if {"index_queue", "worker_id"} <= given.arguments.keys() else None


def redirect_worker(process: BaseProcess, target: Callable[..., None], *args: Any) -> None:
    """Have a process that has not started call `target(*args)` instead."""
    vars(process).update(_target=target, _args=args, _kwargs={})


def run_worker(arguments: dict[str, Any], wrap_tasks: Callable[[Any], Any]) -> None:
    """Run a worker's loop, with `wrap_tasks(queue)` in the place of its queue of tasks."""
    worker._worker_loop(**arguments | {"index_queue": wrap_tasks(arguments["index_queue"])})


class Fetching(NamedTuple):
    """How a worker gets its samples."""

    has_indices: bool
    is_batched: bool
    is_one_by_one: bool


def fetching_of(arguments: dict[str, Any]) -> Fetching:
    """Read it from a worker's arguments. Torch 2.14 hands the dataset over in a list."""
    dataset = arguments["dataset_holder"][0] if "dataset_holder" in arguments else arguments["dataset"]
    has_indices = arguments["dataset_kind"] == _DatasetKind.Map
    return Fetching(has_indices, arguments["auto_collation"], _fetches_one_by_one(dataset))


def _fetches_one_by_one(dataset: Any) -> bool:
    """Tell whether only torch's own code gets a batch's list of indices, and goes through it once."""
    method = inspect.getattr_static(dataset, "__getitems__", None)
    if method is None:
        return not hasattr(type(dataset), "__getattr__")
    return method is Subset.__getitems__


def fetched_index(frame: FrameType, variables: Callable[[FrameType], dict[str, Any]]) -> Any:
    """Give the index or the indices that `frame` is loading, if it is the fetcher's. `variables` reads a frame."""
    if frame.f_code.co_filename != fetch.__file__:
        return None
    found = variables(frame)
    return found.get("idx", found.get("possibly_batched_index"))
