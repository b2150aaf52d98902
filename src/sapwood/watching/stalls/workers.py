"""Knows which sample each worker of a data loader is loading, also after the worker has been killed."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from sapwood import _signals, _slots, _torch
from sapwood._patches import replaced
from sapwood._slots import WorkerSlot


class Worker(NamedTuple):
    number: int
    pid: int | None
    process: "weakref.ref[BaseProcess]"
    slot: WorkerSlot


class Workers:
    """The workers that loaders have started inside `followed`."""

    def __init__(self) -> None:
        self.started: list[Worker] = []

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        def following(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
            @functools.wraps(start)
            def wrapper(process: BaseProcess) -> None:
                worker = None
                with (
                    _signals.errors_ignored()
                ):  # with no shared memory, or in an unknown torch, the worker runs as it is
                    worker = _prepared(process)
                start(process)
                if worker is not None:
                    living = [each for each in self.started if each.process() is not None]
                    self.started = [*living, worker._replace(pid=process.pid)]

            return wrapper

        with replaced(BaseProcess, "start", following):
            yield

    def samples(self) -> int:
        """Give a number that changes whenever a worker begins a sample."""
        return sum(worker.slot.count for worker in self.started)

    def at_work(self) -> tuple[str, ...]:
        """Say what each worker that has work is doing, and at which line. It takes a second."""
        busy = [worker for worker in self.started if worker.process() is not None and worker.slot.doing()]
        found = []
        for worker, lines in zip(busy, _slots.lines_of([worker.slot for worker in busy]), strict=True):
            text = f"worker {worker.number} is {worker.slot.doing() or 'done'}"
            if lines:
                text += f", at {lines}"
            found.append(text)
        return tuple(found)


def _prepared(process: BaseProcess) -> Worker | None:
    arguments = _torch.worker_arguments(process)
    if arguments is None:
        return None
    slot = WorkerSlot()
    _torch.redirect_worker(process, _slots.work, slot, _torch.fetching_of(arguments), arguments)
    return Worker(arguments["worker_id"], None, weakref.ref(process), slot)
