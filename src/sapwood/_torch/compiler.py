"""Keeping `torch.compile` out of our own functions."""

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])

SCRIPTS_A_MODULE = torch.jit._recursive, "create_script_module"
"""The owner and the name of the function that every way of scripting a module goes through."""


def uncompiled(function: F, *, callees: bool = True) -> F:
    """Keep `torch.compile` out of `function`, and its `callees`. Unlike `compiler.disable`, it costs nothing a call."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))
        return function

    @functools.wraps(function)
    def with_compiler_off(*args: Any, **kwargs: Any) -> Any:  # torch 2.6 can skip a frame, but not its callees
        if torch.compiler.is_compiling():  # not `leave_graph`, whose own frame would be compiled
            torch._dynamo.graph_break()
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    chosen: Any = with_compiler_off if callees else function
    frames.skip_code(chosen.__code__)  # type: ignore[attr-defined]
    return cast(F, chosen)


def caller() -> FrameType:
    """In an `uncompiled` function, the frame that has called it."""
    frame = sys._getframe(2)
    return sys._getframe(3) if frame.f_code.co_filename == __file__ else frame


def passing_through(function: F) -> F:
    """Keep `torch.compile` out of `function` alone, and not of what it calls."""
    return uncompiled(function, callees=False)


def leave_graph() -> None:
    """Where `torch.compile` has traced into one of our functions, make it give up on that function at once."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether `code` is that of the function that `torch.compile` returns."""
    return code.co_qualname.startswith("_TorchDynamoContext.__call__.<locals>.")
