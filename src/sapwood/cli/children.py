"""Watches the processes in which a script trains: spawned ones, its own restarts, and a launcher's ranks.

Lightning, for one, makes its other ranks by starting the script again.
"""

import contextlib
import functools
import itertools
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch.multiprocessing

from sapwood._patches import replaced
from sapwood.cli import shadows
from sapwood.cli.process import WatchedProcess

_LAUNCHERS = ("torch.distributed.elastic.multiprocessing.", "accelerate.commands.launch")
"""The modules that start a training script. Any other Python that a script starts is left alone."""
_PYTHONS_FLAGS = ("-u", "-B", "-O", "-OO")


@contextlib.contextmanager
def watched(options: dict[str, Any], flags: list[str], on_start: Callable[[], None]) -> Iterator[None]:
    """`flags` spell out the `options` for `sapwood run`. `on_start` is called before the script hands its work on."""

    def spawning(start_processes: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start_processes)
        def wrapper(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            on_start()
            return start_processes(shadows.carried(functools.partial(_in_child, options, fn)), *args, **kwargs)

        return wrapper

    def restarting(init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(init)
        def wrapper(self: object, args: Any, *rest: Any, **kwargs: Any) -> None:
            if _is_this_script(args):
                args = _under_sapwood(args, flags)
            elif _is_launching(args, _starter(sys._getframe(1))):
                on_start()
                args = _under_sapwood(args, flags)
            init(self, args, *rest, **kwargs)

        return wrapper

    with (
        replaced(torch.multiprocessing, "start_processes", spawning),
        replaced(sys.modules["torch.multiprocessing.spawn"], "start_processes", spawning),
        replaced(subprocess.Popen, "__init__", restarting),
    ):
        yield


def _in_child(options: dict[str, Any], fn: Callable[..., Any], index: int, *args: Any) -> Any:
    process = WatchedProcess(options, index)
    try:
        with process.running():
            return fn(index, *args)
    finally:
        process.sum_up()


def _starter(innermost: FrameType) -> str:
    """Name the module that starts a process, past those that only do it for another."""
    for frame, _ in traceback.walk_stack(innermost):
        name: str = getattr(frame.f_globals.get("__spec__"), "name", "")  # under `-m`, `__name__` is "__main__"
        if name not in ("subprocess", "psutil"):
            return name
    return ""


def _is_launching(command: Any, caller: str) -> bool:
    """Tell whether a launcher is starting a rank in this Python."""
    if not caller.startswith(_LAUNCHERS) or not isinstance(command, list | tuple):
        return False
    return len(command) > 1 and command[0] == sys.executable


def _under_sapwood(command: Sequence[Any], flags: list[str]) -> list[Any]:
    """Put `sapwood run` between Python and its script, unless it is there."""
    pythons = [command[0], *itertools.takewhile(_PYTHONS_FLAGS.__contains__, command[1:])]
    rest = list(command[len(pythons) :])
    if rest[:2] == ["-m", "sapwood"]:
        return list(command)
    return [*pythons, "-m", "sapwood", "run", *flags, *rest]


def _is_this_script(command: Any) -> bool:
    if not isinstance(command, list | tuple) or len(command) < 2 or command[0] != sys.executable:
        return False
    main = sys.modules["__main__"]
    if main.__spec__ is not None and list(command[1:3]) == ["-m", main.__spec__.name]:
        return True
    return os.path.realpath(os.fsdecode(command[1])) == os.path.realpath(getattr(main, "__file__", ""))
