"""What the Python stack says about the operator or hook that is running."""

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from sapwood._observe.sites import is_sapwoods, is_torchs, users_frame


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


def here(start: FrameType | None = None) -> Place:
    """The user's current line. Under a framework, it is the line that called the framework."""
    start = start or sys._getframe(1)
    frame = users_frame(start, installed=False) or users_frame(start)
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place()
