"""The insides of a data loader's workers, and of its fetcher."""

import inspect
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from torch.utils.data import Subset, _DatasetKind
from torch.utils.data._utils import fetch, worker


def worker_arguments(process: BaseProcess) -> dict[str, Any] | None:
    """Give the arguments of a loader's worker that has not started, by name. None for any other process."""
    if getattr(process, "_target", None) is not worker._worker_loop:
        return None
    return dict(inspect.signature(worker._worker_loop).bind(*vars(process)["_args"]).arguments)


def redirect_worker(process: BaseProcess, target: Callable[..., None], *args: Any) -> None:
    """Have a process that has not started call `target(*args)` instead."""
    vars(process).update(_target=target, _args=args)


def run_worker(arguments: dict[str, Any]) -> None:
    worker._worker_loop(**arguments)


def has_indices(arguments: dict[str, Any]) -> bool:
    """Tell whether a worker's dataset is map-style."""
    return bool(arguments["dataset_kind"] == _DatasetKind.Map)


def fetches_one_by_one(dataset: Any) -> bool:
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
