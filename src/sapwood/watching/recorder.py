"""Puts on a tape each torch call that one thread makes outside any module."""

import logging
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from sapwood import _torch
from sapwood.watching.functions import Function, takes_all_rows
from sapwood.watching.tape.entries import Entry, Kind, tensors_of
from sapwood.watching.tape.places import Places
from sapwood.watching.tape.tape import Escape, Tape

log = logging.getLogger("sapwood")

_PART_OF_A_WEIGHT = {"data": "weight", "detach": "weight", "grad": "gradient"}
_MOVES = ("to", "cuda", "pin_memory")


class Listener(Protocol):
    """Is told of the calls that begin and end a step."""

    def backward(self, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any: ...

    def before_write(self) -> None: ...

    def tape_is_full(self) -> None: ...


class Recorder(TorchFunctionMode):
    """While it is paused, it is not on torch's stack of modes at all, so that code runs just as it does without it."""

    def __init__(self, tape: Tape, listener: Listener) -> None:
        super().__init__()
        self.tape, self.listener, self.places = tape, listener, Places()
        self.thread: int | None = threading.get_ident()
        self.pauses = 1
        self.is_busy = False
        """Whether a guard, this one or another, is at work."""
        self._functions: dict[Any, Function] = {}
        self._is_on = False

    @property
    def is_recording(self) -> bool:
        return not self.pauses and self.thread == threading.get_ident()

    @property
    def is_ours(self) -> bool:
        """Whether what this thread does now is the loop's doing, recorded or not."""
        return self.thread == threading.get_ident() and not self.is_busy

    def start(self) -> None:
        self.thread = threading.get_ident()
        self.resume()

    def stop(self) -> None:
        self.thread = None
        self.pause()

    def pause(self) -> None:
        self.pauses += 1
        if self._is_on and _torch.take_off_stack(self):
            self._is_on = False

    def resume(self) -> None:
        self.pauses -= 1
        if not self.pauses and not self._is_on and self.thread is not None:
            self._is_on = True
            _torch.put_on_stack(self)

    @_torch.passing_through
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.is_recording:
            return function(*args, **kwargs)
        what = self._functions.get(function) or self._functions.setdefault(function, Function.of(function))
        if what.effect == "none" or _torch.is_in_transform():
            return function(*args, **kwargs)
        frame: Any = sys._getframe(1)
        if frame.f_code is handle_torch_function.__code__:  # which `function` itself has called
            frame = frame.f_back.f_back or frame
        self.pauses += 1
        try:
            if what.effect == "backward":
                return self.listener.backward(function, args, kwargs, frame)
            return self._call(what, function, args, kwargs, frame)
        finally:
            self.pauses -= 1

    @_torch.uncompiled
    def begin(self, function: Any, args: Any, kwargs: Any, frame: FrameType, kind: Kind, **how: Any) -> Entry | None:
        """`Tape.begin`. A call that cannot be recorded costs the replay, and never the run."""
        try:
            if self.tape.is_full:
                self.listener.tape_is_full()
            return self.tape.begin(function, args, kwargs, self.places.of_user(frame), kind, **how)
        except Exception as error:
            log.debug("a call of %r was not recorded: %r", function, error)
            return None

    @_torch.uncompiled
    def _finish(self, entry: Entry, result: Any) -> None:
        try:
            self.tape.finish(entry, result)
        except Exception as error:
            log.debug("the result of %r was not recorded: %r", entry.function, error)

    @_torch.passing_through
    def run(self, entry: Entry | None, function: Any, args: Any, kwargs: Any, frame: FrameType | None = None) -> Any:
        """Make the call that `entry` stands for, as from `frame`."""
        try:
            result = self.places.at(frame).call(None, function, args, kwargs) if frame else function(*args, **kwargs)
        except BaseException as error:
            if entry is not None:
                self.tape.fail(entry, error)
            raise
        if entry is not None:
            self._finish(entry, result)
        return result

    @_torch.uncompiled
    def _call(self, what: Function, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any:
        tape, written = self.tape, what.written(args, kwargs)
        if written or what.draws:  # what these change must be kept before they run
            is_weight, entry = any(map(tape.is_weight, written)), None
            if is_weight and what.effect != "set":  # a replay uses the weights as they are by then
                self.listener.before_write()
            else:
                kind: Kind = "effect" if is_weight and what.name != "register_hook" else "call"
                entry = self.begin(function, args, kwargs, frame, kind, written=written, draws=what.draws)
            return self.run(entry, function, args, kwargs, frame)

        place = self.places.at(frame)
        try:
            result = place.call(None, function, args, kwargs)
        except Exception as error:
            if (entry := self.begin(function, args, kwargs, frame, "call")) is not None:
                tape.fail(entry, error)
            raise
        try:
            if what.effect == "escape":
                if (slot := tape.known(args[0])) is not None:
                    tape.escapes.append(Escape(slot, place, result if isinstance(result, int | float) else None))
            elif isinstance(result, Tensor) or next(tensors_of(result), None) is not None:
                self._record(what, function, args, kwargs, frame, result)
        except Exception as error:
            log.debug("a call of %r was not recorded: %r", function, error)
        return result

    def _record(self, what: Function, function: Any, args: Any, kwargs: Any, frame: FrameType, result: Any) -> None:
        """Add a call that has run, and has neither written nor drawn."""
        tape, first = self.tape, args[0] if args else None
        if result is first:
            return
        field, keeps_rows = tape.fields.get(first), what.keeps_rows
        if what.effect == "index":  # a step begins from a loader's whole batch, whose rows have known indices
            keeps_rows = takes_all_rows(args[1])
            selects = not (keeps_rows or field or args[0].requires_grad)
        else:
            selects = what.name in _MOVES and result.dtype == args[0].dtype and not result.requires_grad
        is_weight = (selects or what.name in _PART_OF_A_WEIGHT) and tape.is_weight(first)
        if entry := self.begin(function, args, kwargs, frame, "selection" if selects and not is_weight else "call"):
            tape.finish(entry, result, _PART_OF_A_WEIGHT.get(what.name, "data") if is_weight else "data")
            if keeps_rows and field and result.shape[:1] == args[0].shape[:1]:
                tape.fields.set(result, field)
                entry.outputs[0].rows = field
