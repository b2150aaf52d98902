"""Threads that the script cannot see or be held up by.

`threading` does not list them, so a script that joins or counts its threads finds its own alone, and Python does not
wait for them at exit. They block every signal, which then goes where it would have gone without them.
"""

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], object]) -> threading.Event:
    """Run `work` in a new thread, and give an event that is set when it has ended. Its exception is dropped."""
    ended = threading.Event()

    def run() -> None:
        with contextlib.suppress(Exception):  # signals' handlers run in the main thread alone
            if hasattr(signal, "pthread_sigmask"):
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            work()
        ended.set()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # the process may have no more threads
        ended.set()
    return ended


def within(seconds: float, work: Callable[[], T]) -> T:
    """Give what `work` returns. Raise TimeoutError if it blocks for longer, and OSError if it fails."""
    results: list[T] = []
    if not start(lambda: results.append(work())).wait(seconds):
        raise TimeoutError(f"no answer in {seconds:g} s")
    if not results:
        raise OSError("the call failed")
    return results[0]
