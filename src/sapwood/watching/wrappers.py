"""The functions of torch's that are wrapped while a watch is open, since a mode does not see them as one call."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from sapwood import _torch
from sapwood.watching.recorder import Recorder

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any], FrameType], Any]
"""Makes a call, given the original function, its arguments and the caller's frame. The recorder is paused."""


def wrapped(recorder: Recorder, original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    """`original`, through `handler` where the recorder would see it, and untouched anywhere else."""

    @_torch.uncompiled
    def take_over() -> Handler | None:
        if not recorder.is_recording:
            return None
        recorder.pause()
        return handler

    @_torch.uncompiled
    def hand_back() -> None:
        recorder.resume()

    # It refers to plain functions alone, since `torch.compile` fails on anything else in a `super().__init__`.
    @functools.wraps(original)
    @_torch.passing_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (handle := take_over()) is None:
            return original(*args, **kwargs)
        try:
            return handle(original, args, kwargs, sys._getframe(1))
        finally:
            hand_back()

    return wrapper


def wrapping_its_result(recorder: Recorder, original: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    """For `torch.compile`, `vmap` and their like, which make a function: each call of that is one entry."""

    @functools.wraps(original)
    @_torch.passing_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if torch.compiler.is_compiling() or not (inspect.isfunction(made) and args and recorder.is_recording):
            return made
        return wrapped(recorder, made, handler)

    return wrapper


@contextlib.contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = inspect.getattr_static(owner, name)
    stand_in = classmethod(wrap(original.__func__)) if isinstance(original, classmethod) else wrap(original)
    if inspect.ismodule(owner) and inspect.isfunction(stand_in):  # where pickle will look for it
        stand_in.__module__, stand_in.__qualname__ = owner.__name__, name
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if inspect.getattr_static(owner, name) is stand_in:  # else other code has wrapped ours, which is idle by now
            setattr(owner, name, original)
