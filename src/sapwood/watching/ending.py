"""How a watched block has ended: by itself, with an exception, or by a signal."""

import inspect
import itertools
import signal
import traceback
from types import FrameType
from typing import NamedTuple

from sapwood import _signals


class Ending(NamedTuple):
    words: str
    """What the script did, such as "raised KeyError"."""
    is_normal: bool = False
    has_raised: bool = False


def ending_of(error: BaseException | None) -> Ending:
    """Read it from the exception that left the block. A handler that only sets a flag leaves no trace in that.

    >>> [ending_of(error).words for error in (None, SystemExit(0), SystemExit(3), KeyError())]
    ['ended', 'ended', 'exited with status 3', 'raised KeyError']
    """
    if error is None:
        return Ending("ended", is_normal=True)
    if _signals.came_from_a_handler(error) and not _is_about_a_worker(error):
        return Ending(f"was stopped by {_name_of(_number_behind(error))}")
    if isinstance(error, KeyboardInterrupt):
        return Ending("was stopped by SIGINT (KeyboardInterrupt)")
    if not isinstance(error, SystemExit):
        return Ending(f"raised {type(error).__name__}", has_raised=isinstance(error, Exception))
    if error.code is None or error.code == 0:
        return Ending("ended", is_normal=True)
    return Ending(f"exited with status {error.code if isinstance(error.code, int) else 1}")


def _is_about_a_worker(error: BaseException) -> bool:
    """Torch raises its error about a dead worker from a handler of SIGCHLD, which is no request to stop."""
    return _name_of(_number_behind(error)) == "SIGCHLD"


def _name_of(number: int | None) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return "a signal" if number is None else names.get(number, f"signal {number}")


def _number_behind(error: BaseException) -> int | None:
    """Find the signal's number among the arguments of its handler, where a frame follows it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names = inspect.getargvalues(frame)
        given = [names.locals.get(name) for name in names.args]
        if names.varargs is not None:
            given += names.locals.get(names.varargs, ())
        for number, following in itertools.pairwise(given):
            if isinstance(number, int) and isinstance(following, FrameType):
                return number
    return None
