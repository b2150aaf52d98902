"""Watches the processes in which a script trains: those of `torch.multiprocessing.spawn`, and its own restarts.

Lightning, for one, makes its other ranks by starting the script again.
"""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.multiprocessing

from sapwood._patches import replaced
from sapwood.cli import shadows
from sapwood.cli.summary import sum_up
from sapwood.watching import watch


@contextlib.contextmanager
def watched(options: dict[str, Any], flags: list[str], spawned: list[object]) -> Iterator[None]:
    """`flags` spell out the `options` for `sapwood run`. `spawned` gets each function that is run in new processes."""

    def spawning(start_processes: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start_processes)
        def wrapper(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            spawned.append(fn)
            return start_processes(shadows.carried(functools.partial(_in_child, options, fn)), *args, **kwargs)

        return wrapper

    def restarting(init: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(init)
        def wrapper(self: object, args: Any, *rest: Any, **kwargs: Any) -> None:
            command = [args[0], "-m", "sapwood", "run", *flags, *args[1:]] if _is_this_script(args) else args
            init(self, command, *rest, **kwargs)

        return wrapper

    with (
        replaced(torch.multiprocessing, "start_processes", spawning),
        replaced(sys.modules["torch.multiprocessing.spawn"], "start_processes", spawning),
        replaced(subprocess.Popen, "__init__", restarting),
    ):
        yield


def _in_child(options: dict[str, Any], fn: Callable[..., Any], index: int, *args: Any) -> Any:
    block = watch(**options)
    try:
        with block:
            return fn(index, *args)
    finally:
        sum_up(block, index, isinstance(sys.exception(), Exception))


def _is_this_script(command: Any) -> bool:
    if not isinstance(command, list | tuple) or len(command) < 2 or command[0] != sys.executable:
        return False
    main = sys.modules["__main__"]
    if main.__spec__ is not None and list(command[1:3]) == ["-m", main.__spec__.name]:
        return True
    return os.path.realpath(os.fsdecode(command[1])) == os.path.realpath(getattr(main, "__file__", ""))
