"""Puts on a tape each torch call that one thread makes outside any module."""

import gc
import inspect
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from sapwood import _signals, _torch
from sapwood._loop.tracker import current
from sapwood._observe.sites import is_torchs
from sapwood.watching.functions import Function, takes_all_rows
from sapwood.watching.tape.entries import Entry, Kind, tensors_of
from sapwood.watching.tape.places import CallSite, Places
from sapwood.watching.tape.tape import Escape, Tape

log = logging.getLogger("sapwood")

_PART_OF_A_WEIGHT = {"data": "weight", "detach": "weight", "grad": "gradient"}
_MOVES = ("to", "cuda", "pin_memory")
_MOST_FUNCTIONS = 4096
_originals: dict[CodeType, Any] = {}
"""By their code, the functions of torch's that the script has put a wrapper in the place of."""


class Owner(Protocol):
    """Makes the calls that begin and end a step, and decides what a full tape may forget."""

    def backward(self, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any: ...

    def tape_is_full(self) -> None: ...


class TapeRecorder(TorchFunctionMode):
    """While it is paused, it is not on torch's stack of modes at all, so that code runs just as it does without it."""

    def __init__(self, tape: Tape, owner: Owner) -> None:
        super().__init__()
        self.tape, self.places = tape, Places()
        self._owner = owner
        self._thread: int | None = None
        self._paused_for: object = None
        """What it waits for. A count would go wrong for good when a signal's handler raises at the wrong moment."""
        self._is_in_call = False
        self._functions: dict[Any, Function] = {}

    @property
    def is_recording(self) -> bool:
        """Tell whether the loop's own code is running, in the thread that is watched."""
        return self._paused_for is None and not self._is_in_call and self._thread == threading.get_ident()

    @property
    def is_watched_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def start(self) -> None:
        self._thread = threading.get_ident()
        _torch.put_on_stack(self)

    def stop(self) -> None:
        self._thread = None
        _torch.take_off_stack(self)

    def pause(self, reason: object) -> None:
        """Stop recording until `resume(reason)`. It must be recording now."""
        self._paused_for = reason
        _torch.take_off_stack(self)

    def resume(self, reason: object) -> None:
        """Go on if it was paused for this reason, and otherwise do nothing."""
        if reason is self._paused_for and reason is not None:
            if self._thread is not None:
                _torch.put_on_stack(self)
            self._paused_for = None

    @_torch.passing_through
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        frame: Any = sys._getframe(1)
        what = self._functions.get(function)
        if what is None:
            function, what = self._identify(function, frame)
        if what.effect == "none" or not self._may_record():
            return function(*args, **kwargs)
        if frame.f_code is handle_torch_function.__code__:  # which `function` itself has called
            frame = frame.f_back.f_back or frame
        try:
            self._is_in_call = True
            if what.effect == "backward":
                return self._owner.backward(function, args, kwargs, frame)
            return self._call(what, function, args, kwargs, frame)
        finally:
            self._is_in_call = False

    @_torch.uncompiled
    def _may_record(self) -> bool:
        """Tell whether the call is the loop's own, and is really being run."""
        if self._paused_for is not None or self._is_in_call or self._thread != threading.get_ident():
            return False
        return _torch.is_run_for_real()

    @_torch.uncompiled
    def _identify(self, function: Any, frame: FrameType) -> tuple[Any, Function]:
        """Find which of torch's functions was called, and what it does.

        Torch hands a mode whatever stands under the function's name. If the script has put a wrapper there, that has
        run already, and to call it would run it twice.
        """
        if not _is_torchs_own(function):
            function = _original_of(function, frame)
        what = self._functions.get(function)
        if what is None:
            what = Function.of(function)
            if _is_torchs_own(function) and len(self._functions) < _MOST_FUNCTIONS:
                self._functions[function] = what
        return function, what

    @_torch.uncompiled
    def begin(self, function: Any, args: Any, kwargs: Any, frame: FrameType, kind: Kind, **how: Any) -> Entry | None:
        """Call `Tape.begin`. A call that cannot be recorded costs the replay, and never the run."""
        try:
            if self.tape.is_full:
                self._owner.tape_is_full()
            return self.tape.begin(function, args, kwargs, self.places.of_user(frame), kind, **how)
        except Exception as error:
            _do_without(function, error)
            return None

    @_torch.uncompiled
    def finish(self, entry: Entry, result: Any) -> None:
        try:
            self.tape.finish(entry, result)
        except Exception as error:
            _do_without(entry.function, error)

    @_torch.passing_through
    def run(self, entry: Entry | None, function: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        """Make the call that `entry` stands for, as from `frame`."""
        try:
            result = self.places.at(frame).call(None, function, args, kwargs)
        except BaseException as error:
            if entry is not None:
                self.tape.fail(entry, error)
            raise
        if entry is not None:
            self.finish(entry, result)
        return result

    @_torch.uncompiled
    def _call(self, what: Function, function: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType) -> Any:
        written = what.written(args, kwargs)
        if written or what.draws:  # what these change must be kept before they run
            entry = self._begin_change(what, function, args, kwargs, frame, written)
            return self.run(entry, function, args, kwargs, frame)

        place = self.places.at(frame)
        try:
            result = place.call(None, function, args, kwargs)
        except Exception as error:
            if (entry := self.begin(function, args, kwargs, frame, "call")) is not None:
                self.tape.fail(entry, error)
            raise
        try:
            if what.effect == "escape":
                self._note_escape(args[0], place, result)
            elif isinstance(result, Tensor) or next(tensors_of(result), None) is not None:
                self._record(what, function, args, kwargs, frame, result)
        except Exception as error:
            _do_without(function, error)
        return result

    def _note_escape(self, tensor: Tensor, place: CallSite, result: Any) -> None:
        """Note a tensor that has become a Python value, on which the loop may now branch."""
        if (slot := self.tape.known(tensor)) is not None:
            self.tape.escapes.append(Escape(slot, place, result if isinstance(result, int | float) else None))

    def _begin_change(
        self, what: Function, function: Any, args: Any, kwargs: Any, frame: FrameType, written: list[Tensor]
    ) -> Entry | None:
        """Record a call that writes or draws, and tell the tracker if it writes to weights or gradients."""
        tape, tracker = self.tape, current.tracker
        is_weight = any(map(tape.is_weight, written))
        if is_weight and what.effect != "set":  # a replay uses the weights as they are by then, so this is no entry
            if tracker is not None:
                tracker.note_write(written, "weights")
            return None
        sets_gradient = is_weight and what.name == "grad"
        if tracker is not None and (sets_gradient or any(map(self._is_gradient, written))):
            tracker.note_write(written, "gradients")
        kind: Kind = "effect" if is_weight and what.name != "register_hook" else "call"
        return self.begin(function, args, kwargs, frame, kind, written=written, draws=what.draws)

    def _is_gradient(self, tensor: Any) -> bool:
        slot = self.tape.known(tensor)
        return slot is not None and slot.role == "gradient"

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
        role = "data"
        if selects or what.name in _PART_OF_A_WEIGHT:
            if tape.is_weight(first):
                role, selects = _PART_OF_A_WEIGHT.get(what.name, "data"), False
            elif not selects and self._is_gradient(first):
                role = "gradient"
        if entry := self.begin(function, args, kwargs, frame, "selection" if selects else "call"):
            tape.finish(entry, result, role)
            if keeps_rows and field and result.shape[:1] == args[0].shape[:1]:
                tape.fields.set(result, field)
                entry.outputs[0].rows = field


def _do_without(function: Any, error: Exception) -> None:
    if _signals.came_from_a_handler(error):
        raise error
    log.debug("a call of %r was not recorded: %r", function, error)


def _is_torchs_own(function: Any) -> bool:
    if inspect.isfunction(function):
        return is_torchs(function.__code__)
    return inspect.isroutine(function) or type(function).__module__.partition(".")[0] in ("torch", "builtins")


def _original_of(wrapper: Any, frame: FrameType) -> Any:
    """Find the function of torch's that `wrapper` stands in the place of. `frame` is the one that called the mode."""
    if frame.f_code is handle_torch_function.__code__ and frame.f_back is not None:
        code = frame.f_back.f_code
        if is_torchs(code) and code not in _originals:
            _originals[code] = _function_with(code, wrapper)
        return _originals.get(code) or wrapper
    for name, value in vars(Tensor).items():  # a method in C, which torch has looked up on the class
        if value is wrapper:
            return getattr(Tensor.__mro__[1], name, wrapper)
    return wrapper


def _function_with(code: CodeType, wrapper: Any) -> Any:
    """Find the function that has this code. It has lost its name, but `wrapper` has called it, and so leads to it."""
    seen, waiting = {id(wrapper)}, deque([wrapper])
    while waiting:
        thing = waiting.popleft()
        if type(thing) is FunctionType and thing.__code__ is code:
            return thing
        for referent in gc.get_referents(thing):
            if id(referent) not in seen:
                seen.add(id(referent))
                waiting.append(referent)
    return None
