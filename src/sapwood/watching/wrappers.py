"""The functions that only the tape needs wrapped. They say nothing of the loop, but a mode does not see them whole."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sapwood import _torch
from sapwood._loop import hooks
from sapwood._loop.events import Forward, Invocation, Opaque
from sapwood._loop.tracker import Tracker, current
from sapwood._patches import Patch, replaced
from sapwood.watching.recorder import TapeRecorder
from sapwood.watching.release import Releaser

_TRANSFORMS = ("grad", "grad_and_value", "vmap", "jacrev", "jacfwd", "hessian")
_WITH_A_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
"""Their `forward` leaves its fast path under any function mode, and then gives other values."""


@contextlib.contextmanager
def installed(recorder: TapeRecorder, releaser: Releaser) -> Iterator[None]:
    """Wrap them all for the length of a block."""
    wraps: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.autograd.Function, "apply", functools.partial(hooks.reporting, _read_computation)),
        (nn.Module, "train", functools.partial(hooks.reporting, _read_change_of_state)),
        (nn.Module, "state_dict", functools.partial(hooks.reporting, _read_other)),
        (nn.Module, "load_state_dict", functools.partial(hooks.reporting, _read_other)),
        (torch, "compile", _reporting_its_result),
        (torch, "vmap", _reporting_its_result),
        *((torch.func, name, _reporting_its_result) for name in _TRANSFORMS),
        *((torch.distributions.Distribution, name, _off_the_tape(recorder)) for name in _torch.VALIDATIONS),
        (gc, "collect", _preceded_by(releaser.release_if_idle)),
        (torch.utils, "swap_tensors", _preceded_by(releaser.forget_tensors)),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, wrap in wraps:
            stack.enter_context(replaced(owner, name, wrap))
        stack.enter_context(_direct_forwards_reported())
        # A new model may need the memory of an old one that only the collector can free.
        stack.enter_context(register_module_parameter_registration_hook(_on_new_parameter(releaser)))
        yield


def _opaque(does: Literal["compute", "change state", "other"], tracker: Tracker, call: Invocation) -> Opaque | None:
    return Opaque(does, call) if tracker.forward is None else None


_read_computation = functools.partial(_opaque, "compute")
_read_change_of_state = functools.partial(_opaque, "change state")
_read_other = functools.partial(_opaque, "other")


def _reporting_its_result(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `torch.compile`, `vmap` or their like, which make a function: each call of that is one entry."""

    @functools.wraps(original)
    @_torch.passing_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        if torch.compiler.is_compiling() or not (inspect.isfunction(made) and args and _is_loops_own_call()):
            return made
        return hooks.reporting(_read_computation, made)

    return wrapper


@_torch.uncompiled
def _is_loops_own_call() -> bool:
    return current.tracker is not None and current.tracker.forward is None and not _torch.is_tracing()


def _off_the_tape(recorder: TapeRecorder) -> Callable[..., Any]:
    """Wrap a distribution's check of its arguments, which is half the calls of a rollout.

    One that fails is made again on the tape, so that its exception can be explained.
    """

    @_torch.uncompiled
    def has_passed(original: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        if not recorder.is_recording:
            return False
        try:
            recorder.pause(original)
            original(*args, **kwargs)
        except ValueError:
            return False
        finally:
            recorder.resume(original)
        return True

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        # It refers to plain functions alone, since `torch.compile` fails on anything else in a `super().__init__`.
        @functools.wraps(original)
        @_torch.passing_through
        def wrapper(*args: Any, **kwargs: Any) -> None:
            if torch.compiler.is_compiling() or not has_passed(original, args, kwargs):
                original(*args, **kwargs)

        return wrapper

    return wrap


def _preceded_by(prepare: Callable[[], None]) -> Callable[..., Any]:
    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        @_torch.passing_through
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                prepare()
            return original(*args, **kwargs)

        return wrapper

    return wrap


def _on_new_parameter(releaser: Releaser) -> Callable[..., None]:
    def hook(*_: object) -> None:
        if not torch.compiler.is_compiling():
            releaser.release_if_idle()

    return hook


def _read_direct_forward(tracker: Tracker, call: Invocation) -> Forward | None:
    return Forward(call.args[0], call) if tracker.forward is None and call.args else None


@contextlib.contextmanager
def _direct_forwards_reported() -> Iterator[None]:
    """Take `encoder.forward(x)` for a call of the module, so that the recorder is off in it.

    TorchScript would compile the wrapper in the place of `forward`, so it is taken out while a module is scripted.
    """
    wrap = functools.partial(hooks.reporting, _read_direct_forward)
    patches = [Patch(cls, "forward", wrap) for cls in _WITH_A_FAST_PATH]
    is_open = True

    def unwrapped(script: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(script)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            applied = [patch for patch in patches if patch.is_applied()]
            try:
                for patch in applied:
                    patch.undo()
                return script(*args, **kwargs)
            finally:
                for patch in applied if is_open else []:
                    patch.apply()

        return wrapper

    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.callback(patch.undo)
            patch.apply()
        stack.enter_context(replaced(*_torch.SCRIPTS_A_MODULE, unwrapped))
        try:
            yield
        finally:
            is_open = False
