"""A parallel map for work that releases the GIL, such as decoding and file reads."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def thread_map(
    fn: Callable[..., T], argument_tuples: Iterable[Sequence[Any]], *, threads: int | None = None
) -> list[T]:
    """`[fn(*arguments) for arguments in argument_tuples]`, on at most `threads` threads; 0 stays in this one.

    The calls run under the caller's grad mode and inference mode. After a failure no further call starts, and
    the error of the earliest failed call is raised here.

    >>> thread_map(pow, [(2, 3), (3, 2)])
    [8, 9]
    """
    if threads is None:
        threads = min(32, (os.cpu_count() or 1) + 4)
    if threads < 0:
        raise ValueError(f"threads must be 0 (this thread) or more, found {threads}")
    calls = map(_checked, argument_tuples)
    if threads == 0:
        return [fn(*arguments) for arguments in calls]

    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    free, failed = threading.Semaphore(threads), threading.Event()

    def call(arguments: Sequence[Any]) -> T:
        try:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):
                return fn(*arguments)
        except BaseException:
            failed.set()
            raise
        finally:
            free.release()

    futures = []
    with ThreadPoolExecutor(threads, thread_name_prefix="sapwood") as pool:
        for arguments in calls:
            free.acquire()  # nothing is queued, so a failure or Ctrl-C waits only for the running calls
            if failed.is_set():
                break
            futures.append(pool.submit(contextvars.copy_context().run, call, arguments))
    return [future.result() for future in futures]


def _checked(arguments: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(arguments, tuple | list):
        raise TypeError(
            f"thread_map expected a tuple of arguments for each call, found {type(arguments).__name__}; "
            "for a function of one argument, pass zip(items)"
        )
    return arguments
