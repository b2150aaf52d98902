"""Who is told of a loop's events: a stack of listeners for each thread.

>>> import torch
>>> from sapwood._loop.events import Backward
>>> class Losses(Listener):
...     wants = (Backward,)
...     def before(self, event):
...         print([loss.item() for loss in event.losses])
>>> with listening(Losses()):
...     torch.ones(2, requires_grad=True).sum().backward()
...     with paused():
...         torch.ones(3, requires_grad=True).sum().backward()
[2.0]
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator

from sapwood._loop import hooks
from sapwood._loop.events import Guarded, Listener
from sapwood._loop.tracker import Tracker, current


class Subscription:
    """A listener's place on the stack of the thread that calls `start`. `stop` may be called at any time, and again."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.tracker: Tracker | None = None

    def start(self) -> Tracker:
        _forget_listeners_in_forked_processes()
        tracker = self.tracker = current.tracker or Tracker()
        current.tracker = tracker
        tracker.add(self._listener)
        hooks.install(self._listener.wants, self)
        return tracker

    def stop(self) -> None:
        hooks.uninstall(self)
        if (tracker := self.tracker) is not None:
            tracker.remove(self._listener)
            if current.tracker is tracker and not tracker.listeners:
                current.tracker = None
            self.tracker = None


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[Tracker]:
    """Tell `listener` of this thread's events for the length of a block."""
    subscription = Subscription(listener)
    try:
        yield subscription.start()
    finally:
        subscription.stop()


class paused:
    """Keeps a block from the listeners that there are now. One that begins to listen inside it hears as usual."""

    def __enter__(self) -> None:
        self._outer, current.tracker = current.tracker, None

    def __exit__(self, *_: object) -> None:
        outer = self._outer
        current.tracker = outer if outer is not None and outer.listeners else None


@contextlib.contextmanager
def guarded_by(guard: object) -> Iterator[None]:
    """Tell this thread's listeners that `guard` has the loop in hand for the length of a block."""
    tracker, event = current.tracker, Guarded(guard)
    try:
        if tracker is not None:
            tracker.begin(event)
        yield
    finally:
        if tracker is not None:
            tracker.end(event, None)


@functools.cache
def _forget_listeners_in_forked_processes() -> None:
    """Keep a loader's worker, which inherits the hooks, from reporting. This cannot be undone, and does no harm."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: setattr(current, "tracker", None))
