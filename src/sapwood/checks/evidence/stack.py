"""What the Python stack says about the operator or hook that is running."""

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from sapwood._observe.sites import is_sapwoods, is_torchs, is_users, users_frame
from sapwood._torch.dispatching import DISPATCH_WRAPPERS

_ON_THE_WAY = ("torch.nn.functional", *DISPATCH_WRAPPERS)


class Place(NamedTuple):
    file: str | None = None
    line: int | None = None


def frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def torch_caller(*names: str) -> FrameType | None:
    """The frame of the function of torch's, with one of these qualified names, that the user's code has called."""
    inside = itertools.takewhile(lambda frame: is_torchs(frame.f_code) or is_sapwoods(frame.f_code), frames())
    return [None, *(frame for frame in inside if frame.f_code.co_qualname in names)][-1]


def direct_caller() -> FrameType | None:
    """Give the user's frame, if it has called the running operator itself or through `torch.nn.functional`."""
    for frame in frames():
        if is_users(frame.f_code):
            return frame
        if not is_sapwoods(frame.f_code) and not frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
            return None
    return None


def here(start: FrameType | None = None) -> Place:
    """The user's current line. Under a framework, it is the line that called the framework."""
    start = start or sys._getframe(1)
    frame = users_frame(start, installed=False) or users_frame(start)
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place()
