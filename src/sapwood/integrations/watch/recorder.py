"""Puts on a tape each torch call that one thread makes outside any module."""

import logging
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from sapwood import _torch
from sapwood._observe.calls import tensors_in
from sapwood.guard.tape.entries import Entry, Kind, tensors_of
from sapwood.guard.tape.places import Places
from sapwood.guard.tape.tape import Escape, Tape
from sapwood.integrations.watch.functions import Function, stacks_samples, takes_all_rows

log = logging.getLogger("sapwood")

_PART_OF_A_WEIGHT = {"data": "weight", "detach": "weight", "grad": "gradient"}


class Listener(Protocol):
    """Is told of the calls that begin and end a step."""

    def before_backward(self, roots: list[Tensor], frame: FrameType) -> None: ...

    def around_backward(self) -> AbstractContextManager[Any]: ...

    def after_backward(self, gradients: Sequence[Tensor] | None) -> None: ...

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
            if what.effect in ("backward", "grad"):
                return self._backward(what, function, args, kwargs, frame)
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
    def finish(self, entry: Entry | None, result: Any, role: str = "data") -> None:
        try:
            if entry is not None:
                self.tape.finish(entry, result, role)
        except Exception as error:
            log.debug("the result of %r was not recorded: %r", entry and entry.function, error)

    @_torch.passing_through
    def run(self, entry: Entry | None, function: Any, args: Any, kwargs: Any, frame: FrameType | None = None) -> Any:
        """Make the call that `entry` stands for, as from `frame`."""
        try:
            result = self.places.at(frame).call(None, function, args, kwargs) if frame else function(*args, **kwargs)
        except BaseException as error:
            if entry is not None:
                self.tape.fail(entry, error)
            raise
        self.finish(entry, result)
        return result

    @_torch.uncompiled
    def _call(self, what: Function, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any:
        tape = self.tape
        if written := what.written(args, kwargs):
            kind: Kind = "call"
            if any(map(self._is_weight, written)):
                if what.effect != "set":  # a replay uses the weights as they are by then
                    self.listener.before_write()
                    return self.run(None, function, args, kwargs, frame)
                kind = "effect" if what.name != "register_hook" else kind
            entry = self.begin(function, args, kwargs, frame, kind, written=written, draws=what.draws)
            return self.run(entry, function, args, kwargs, frame)
        if what.draws:
            return self.run(
                self.begin(function, args, kwargs, frame, "call", draws=True), function, args, kwargs, frame
            )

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
        first: Any = args[0] if args else None
        if result is first:
            return
        is_move = what.name in ("to", "cuda", "pin_memory") and result.dtype == first.dtype
        rows, keeps_rows = self.tape.rows_of(first), what.keeps_rows
        takes = is_move and not result.requires_grad
        if what.effect == "index":  # a step begins from a loader's whole batch, whose rows have known indices
            keeps_rows = takes_all_rows(args[1])
            takes = not (keeps_rows or rows or first.requires_grad)
        elif what.name == "stack" and not result.requires_grad and stacks_samples(args, kwargs):
            takes = not any(map(self.tape.rows_of, first))
        is_weight = self._is_weight(first)
        entry = self.begin(function, args, kwargs, frame, "selection" if takes and not is_weight else "call")
        self.finish(entry, result, _PART_OF_A_WEIGHT.get(what.name, "data") if is_weight else "data")
        if keeps_rows and rows and result.shape[:1] == first.shape[:1]:
            self.tape.set_rows(result, rows)

    @_torch.uncompiled
    def _backward(self, what: Function, function: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        roots = list(tensors_in(args[0]))
        has_seed = any(kwargs.get(name) is not None for name in ("gradient", "grad_tensors"))
        trains = what.effect == "backward"
        self.listener.before_backward(roots if trains and not has_seed else [], frame)
        entry = self.begin(function, args, kwargs, frame, "effect" if trains else "call", draws=True)
        with self.listener.around_backward():
            result = self.run(entry, function, args, kwargs, frame)
        frees = not (kwargs.get("retain_graph") or kwargs.get("create_graph"))
        if trains or (frees and all(map(self._is_weight, tensors_in(args[1])))):
            self.tape.differentiated(filter(None, map(self.tape.known, roots)), frees=frees)
            self.listener.after_backward(None if trains else [g for g in result if g is not None])
        return result

    def _is_weight(self, tensor: Any) -> bool:
        if isinstance(tensor, nn.Parameter):
            return True
        if not isinstance(tensor, Tensor):
            return False
        slot = self.tape.known(tensor)
        is_trained = tensor.requires_grad and tensor.is_leaf and tensor.grad is not None
        return is_trained or (slot is not None and slot.role == "weight")
