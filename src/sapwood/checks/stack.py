"""What the Python stack says about the operator or hook that is running."""

import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import torch

from sapwood import _torch
from sapwood._observe.sites import is_sapwoods, is_torchs, is_users, users_frame


class Place(NamedTuple):
    file: str | None = None
    line: int | None = None


def frames() -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def user_frames() -> Iterator[FrameType]:
    return (frame for frame in frames() if is_users(frame.f_code))


def torch_caller(*names: str) -> FrameType | None:
    """The frame of the function of torch's, with one of these qualified names, that the user's code has called."""
    inside = itertools.takewhile(lambda frame: is_torchs(frame.f_code) or is_sapwoods(frame.f_code), frames())
    return [None, *(frame for frame in inside if frame.f_code.co_qualname in names)][-1]


def here() -> Place:
    """The user's current line. Under a framework, it is the line that called the framework."""
    frame = users_frame(next(frames()), installed=False) or users_frame(next(frames()))
    return Place(frame.f_code.co_filename, frame.f_lineno) if frame else Place()


def modules() -> list[torch.nn.Module]:
    """The modules that are being called, from the outermost inwards."""
    return [frame.f_locals["self"] for frame in frames() if frame.f_code is _torch.MODULE_CALL_CODE][::-1]
