"""The memory that a data loader's worker shares with the main process, and the worker's side of it.

The worker writes each index there before it asks the dataset. A thread in the worker adds the user's lines when the
main process asks for them. A spawned worker has to import this file, so it imports little that torch has not.
"""

import ctypes
import functools
import multiprocessing.sharedctypes
import operator
import threading
import time
from collections.abc import Iterator
from typing import Any

from sapwood import _stacks, _threads, _torch
from sapwood._text import listed, printable

# The positions of a slot's numbers.
_STATE, _COUNT, _INDEX, _SIZE, _ASKED, _BATCH = range(6)
_MOST_INDICES = 16
"""How many of a batch's indices are kept, for a dataset that takes them all at once."""
_TEXT_BYTES = 512

# The values of `_STATE`.
_STARTING, _IDLE, _IN_BATCH, _IN_SAMPLE, _IN_STREAM = range(5)

_GLANCE = 0.5
"""Seconds between a worker's looks at whether it has been asked for its lines."""


class WorkerSlot:
    """What one worker shares with the main process. It can be sent to a process that is spawned."""

    def __init__(self) -> None:
        self.numbers = multiprocessing.sharedctypes.RawArray(ctypes.c_int64, _BATCH + _MOST_INDICES)
        self.lines = multiprocessing.sharedctypes.RawArray(ctypes.c_char, _TEXT_BYTES)

    @property
    def count(self) -> int:
        """Give a number that grows whenever the worker begins a batch or a sample."""
        return int(self.numbers[_COUNT])

    def doing(self) -> str | None:
        """Say what the worker is at, or was when it died. None if it has no work."""
        state, size = self.numbers[_STATE], self.numbers[_SIZE]
        if state == _IDLE:
            return None
        if state == _STARTING:
            return "starting, before its first sample"
        if state == _IN_SAMPLE:
            return f"loading dataset index {self.numbers[_INDEX]}"
        if state == _IN_STREAM:
            return f"loading its batch {self.numbers[_COUNT]} of an iterable dataset"
        if size == 0:
            return "loading a batch whose indices are not whole numbers"
        indices = listed(range(size), _MOST_INDICES, lambda at: str(self.numbers[_BATCH + at]))
        return f"loading the batch of dataset indices {indices}"


def lines_of(slots: list[WorkerSlot]) -> list[str]:
    """Ask workers for the user's lines that they are at. One that does not answer in two seconds gives none."""
    for slot in slots:
        slot.lines.value = b""
        slot.numbers[_ASKED] = 1
    end = time.monotonic() + 4 * _GLANCE
    while any(slot.numbers[_ASKED] for slot in slots) and time.monotonic() < end:
        time.sleep(_GLANCE / 10)
    return [printable(slot.lines.value.decode(errors="replace")) for slot in slots]


def work(slot: WorkerSlot, fetching: _torch.Fetching, arguments: dict[str, Any]) -> None:
    """Run a loader's worker, and keep its slot up to date."""
    is_over = threading.Event()
    ended = _threads.start(functools.partial(_answer, slot, threading.get_ident(), is_over))
    try:
        _torch.run_worker(arguments, functools.partial(_Tasks, slot, fetching))
    finally:
        is_over.set()
        ended.wait(_GLANCE)
    slot.numbers[_STATE] = _IDLE


def _answer(slot: WorkerSlot, thread: int, is_over: threading.Event) -> None:
    while not is_over.wait(_GLANCE):
        if slot.numbers[_ASKED]:
            lines = _stacks.users_lines(_stacks.stack_of(_stacks.frames_of(thread)))
            slot.lines.value = ", from ".join(lines).encode()[: _TEXT_BYTES - 1]
            slot.numbers[_ASKED] = 0


class _Tasks:
    """Stands in for a worker's queue of tasks, and notes each one that it hands on."""

    def __init__(self, slot: WorkerSlot, fetching: _torch.Fetching, queue: Any) -> None:
        self._numbers = slot.numbers
        self._queue = queue
        self._has_indices, self._is_batched, self._is_one_by_one = fetching

    def get(self, *args: Any, **kwargs: Any) -> Any:
        numbers = self._numbers
        numbers[_STATE] = _IDLE
        task = self._queue.get(*args, **kwargs)
        if type(task) is not tuple or len(task) != 2:  # an order to stop, or to begin a new epoch
            return task
        number, indices = task
        numbers[_COUNT] += 1
        if not self._has_indices:
            numbers[_STATE] = _IN_STREAM
            return task
        numbers[_SIZE], numbers[_STATE] = 0, _IN_BATCH
        if not self._is_batched and _note(numbers, _INDEX, indices):
            numbers[_STATE] = _IN_SAMPLE
        if type(indices) is not list:
            return task
        if all(_note(numbers, _BATCH + at, index) for at, index in enumerate(indices[:_MOST_INDICES])):
            numbers[_SIZE] = len(indices)
        if self._is_batched and self._is_one_by_one:
            return number, _Indices(indices, numbers)
        return task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)


class _Indices(list[Any]):
    """A batch's indices, which note each one as the fetcher takes it."""

    def __init__(self, indices: list[Any], numbers: Any) -> None:
        super().__init__(indices)
        self._numbers = numbers

    def __iter__(self) -> Iterator[Any]:
        numbers = self._numbers
        for index in super().__iter__():
            numbers[_COUNT] += 1
            numbers[_STATE] = _IN_SAMPLE if _note(numbers, _INDEX, index) else _IN_BATCH
            yield index
        numbers[_STATE] = _IN_BATCH  # what follows is `collate_fn`, or a dataset under a Subset that takes them all

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (self[:],)


def _note(numbers: Any, position: int, index: Any) -> bool:
    """Write an index, and say whether it is a whole number. A sampler may give any key."""
    try:
        numbers[position] = operator.index(index)
    except TypeError:
        return False
    return True
