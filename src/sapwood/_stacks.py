"""Reads from a stack where a thread is: the user's lines, and what it is doing inside torch."""

import itertools
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch

from sapwood._text import printable

_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = os.path.dirname(os.__file__) + os.sep
_SAPWOOD = os.path.dirname(__file__) + os.sep
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
_ENGINE = os.path.join(_TORCH, "autograd", "graph.py")

_MOST_LINES = 3
"""A helper that wraps the collective, its caller, and the loop. More would bury the comparison of the ranks."""

COMPILING = "compiling"
DEBUGGING = "in the debugger"
EXPLAINING = "explaining a fault"
IMPORTING = "importing"
SAVING = "saving or loading a checkpoint"
_CHORES = {
    DEBUGGING: (os.path.join(_STDLIB, "bdb.py"), os.path.join(_STDLIB, "cmd.py")),
    EXPLAINING: (os.path.join(_SAPWOOD, "guard", "explain"), os.path.join(_SAPWOOD, "guard", "page.py")),
    COMPILING: (
        os.path.join(_TORCH, "_dynamo", "convert_frame.py"),
        os.path.join(_TORCH, "_inductor", "compile_fx.py"),
        os.path.join(_TORCH, "_inductor", "async_compile.py"),
        os.path.join(_TORCH, "utils", "cpp_extension.py"),
    ),
    SAVING: (
        os.path.join(_TORCH, "serialization.py"),
        os.path.join(_TORCH, "distributed", "checkpoint"),
        os.path.join(_SAPWOOD, "run", "checkpoints"),
    ),
    IMPORTING: ("<frozen importlib",),
}


class StackEntry(NamedTuple):
    """A frame as plain data. A stack is a list of them, the innermost first."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        place = f"{printable(os.path.basename(self.file))}:{self.line}"
        if self.function == "<module>":
            return place
        return f"{place} in {printable(self.function)}"


def frames_of(thread: int) -> list[FrameType]:
    """List the frames of a running thread, the innermost first. They keep its variables alive, so do not keep them."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return []
    return [each for each, _ in traceback.walk_stack(frame)]


def stack_of(frames: Iterable[FrameType]) -> list[StackEntry]:
    return [StackEntry(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames]


def stack_of_error(error: BaseException) -> list[StackEntry]:
    entries = traceback.walk_tb(error.__traceback__)
    return [StackEntry(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in entries][::-1]


def users_lines(stack: list[StackEntry]) -> tuple[str, ...]:
    """Give the innermost lines of the user's. Of the installed packages that they call, only the last line counts."""
    calls = [call for call in stack if _is_outside_the_machinery(call.file)]
    # The watch makes a call from a frame that has the line of the user's, so that line comes twice.
    calls = [next(same) for _, same in itertools.groupby(calls, lambda call: (call.file, call.line))]
    shown = calls[:1] + [call for call in calls[1:] if "-packages" not in call.file]
    return tuple(map(str, shown[:_MOST_LINES]))


def collective_in(stack: list[StackEntry]) -> str | None:
    """Name the function of `torch.distributed` that the stack has called, such as "barrier"."""
    names = [call.function for call in stack if call.file == _C10D and not call.function.startswith(("_", "<"))]
    return names[-1] if names else None


def is_in_backward(stack: list[StackEntry]) -> bool:
    return any(call.file == _ENGINE for call in stack)


def is_in_loader(stack: list[StackEntry]) -> bool:
    return any(call.file.startswith(os.path.join(_TORCH, "utils", "data", "dataloader.py")) for call in stack)


def chore_in(stack: list[StackEntry]) -> str | None:
    """Name the slow but ordinary work that the stack is doing, if any."""
    for chore, files in _CHORES.items():
        calls = [call for call in stack if call.file.startswith(files)]
        if chore == DEBUGGING:  # `python -m pdb` is at the bottom of the stack all the while
            calls = [call for call in calls if call.function == "cmdloop"]
        if calls:
            return chore
    return None


def _is_outside_the_machinery(file: str) -> bool:
    if file.startswith((_TORCH, _SAPWOOD, "<frozen", "<string>")):
        return False
    return "-packages" in file or not file.startswith(_STDLIB)
