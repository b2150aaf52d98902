"""Keeps the script's signal handlers working while Sapwood's own code is running.

Python runs a handler between any two statements, ours too. What the handler raises there, such as a TimeoutError for a
job that is being pre-empted, belongs to the script. So no `except Exception` of ours may swallow it.
"""

import contextlib
import functools
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any


def came_from_a_handler(error: BaseException) -> bool:
    """Tell whether a signal's handler raised `error`."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    interrupted = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code in handlers or _was_given(frame, interrupted):
            return True
        interrupted = frame
    return False


@contextlib.contextmanager
def errors_ignored() -> Iterator[None]:
    """Like `contextlib.suppress(Exception)`, but let through what a signal's handler raises."""
    try:
        yield
    except Exception as error:
        if came_from_a_handler(error):
            raise


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Make signals wait until the block has ended, so that a handler sees the live state. A second Ctrl-C does not."""
    pending: list[int] = []

    def hold(number: int, _: object) -> None:
        if number == signal.SIGINT and number in pending:
            pending.remove(number)
            raise KeyboardInterrupt
        pending.append(number)

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        every = {number: signal.getsignal(number) for number in signal.valid_signals()}
        handlers = {number: handler for number, handler in every.items() if callable(handler)}
    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for waiting in pending:
            signal.raise_signal(waiting)


def _code_of(handler: Any) -> CodeType | None:
    """Find the code that runs for a function, a method, a partial or a callable object."""
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given(frame: FrameType, interrupted: FrameType | None) -> bool:
    """Tell whether `frame` was called with a number and then `interrupted`, as a handler is.

    This finds a handler that has taken itself off before it raised, as a one-shot timeout does.
    """
    if interrupted is None:
        return False
    names = inspect.getargvalues(frame)
    given = [names.locals.get(name) for name in names.args]
    if names.varargs is not None:
        given += names.locals.get(names.varargs, ())
    return len(given) > 1 and given[-1] is interrupted and isinstance(given[-2], int)
