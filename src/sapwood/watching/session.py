"""`watch`: puts the hooks and wrappers in, and takes every one of them out again."""

import contextlib
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import handle_torch_function

from sapwood import _torch
from sapwood._observe.sites import is_sapwoods, is_torchs
from sapwood.guard.driver import Driver
from sapwood.guard.finding import NonFiniteError
from sapwood.guard.guard import Guard
from sapwood.watching import ranks
from sapwood.watching.loop import Loop
from sapwood.watching.tape.places import is_stand_in
from sapwood.watching.wrappers import Handler, replaced, wrapped, wrapping_its_result

_TRANSFORMS = ("grad", "grad_and_value", "vmap", "jacrev", "jacfwd", "hessian")


def watch(**options: Any) -> "Watch":
    """Guard whatever training runs in the block. `options` are those of `Guard`, and the block gets a `Guard`.

    >>> model = nn.Linear(2, 1, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with watch(on_fault="skip", core_dir=None) as guard:
    ...     for x in torch.ones(2, 2), torch.tensor([[1.0, 2.0], [0.0, 0.0]]):
    ...         model(x).square().sqrt().sum().backward()
    ...         optimizer.step()
    >>> [(finding.step, finding.op, finding.rows) for finding in guard.findings]
    [(1, 'sqrt', [1])]
    """
    return Watch(Guard([], **options))


class Watch:
    """A block in which the calls of the thread that enters it are recorded, and its updates are guarded."""

    _open: ClassVar[list["Watch"]] = []

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.loop = Loop(guard.driver)
        self.own_steps = 0
        """How many steps the script's own guards have watched, which this one has then left alone."""
        self._undo = contextlib.ExitStack()
        self._yielded: dict[Driver, contextlib.ExitStack] = {}

    def __enter__(self) -> Guard:
        if self in self._open or self.loop.recorder.thread is None:
            raise RuntimeError("a watch can be entered once; call sapwood.watch() again for another block")
        with contextlib.ExitStack() as stack:
            for outer in (each for each in self._open[-1:] if each.loop.recorder.is_ours):
                stack.enter_context(outer._aside())
                stack.callback(outer._count, self)
            self._install(stack)
            self._open.append(self)
            stack.callback(self._open.remove, self)
            _stop_in_forked_processes()
            ranks.announce()
            self.loop.recorder.start()
            stack.callback(self.loop.recorder.stop)
            self._undo = stack.pop_all()
        return self.guard

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_ours = self.loop.recorder.is_ours
        with self._undo:
            self.loop.recorder.stop()
            try:
                if is_ours:
                    self.loop.leave(error)
            finally:
                self.loop.step_aside()
                _drop_our_frames(error)

    def _install(self, stack: contextlib.ExitStack) -> None:
        loop, recorder = self.loop, self.loop.recorder
        handlers: list[tuple[Any, str, Handler]] = [
            (nn.Module, "__call__", loop.module),
            (nn.Module, "train", loop.effect),
            (nn.Module, "zero_grad", loop.zero_grad),
            (nn.Module, "state_dict", loop.unseen),
            (nn.Module, "load_state_dict", loop.unseen),
            (Optimizer, "zero_grad", loop.zero_grad),
            (torch.autograd.Function, "apply", loop.opaque),
            (torch.func, "functional_call", loop.module),
            (nn.utils, "clip_grad_norm_", loop.clip),
            (nn.utils, "clip_grad_value_", loop.clip),
            *((torch.amp.GradScaler, name, loop.scaler) for name in ("scale", "unscale_", "step", "update")),
            *((torch.distributions.Distribution, name, loop.validation) for name in _torch.VALIDATIONS),
            (_torch.LoaderIterator, "__next__", loop.next_batch),
            (Guard, "replay", loop.unseen),
            (gc, "collect", self._collect),
        ]
        if torch.distributed.is_available():
            handlers.append((torch.distributed, "init_process_group", loop.new_ranks))
        for owner, name, handler in handlers:
            stack.enter_context(replaced(owner, name, functools.partial(wrapped, recorder, handler=handler)))
        for owner, name in ((torch, "compile"), (torch, "vmap"), *((torch.func, name) for name in _TRANSFORMS)):
            wrap = functools.partial(wrapping_its_result, recorder, handler=loop.opaque)
            stack.enter_context(replaced(owner, name, wrap))
        stack.enter_context(replaced(_torch.LoaderIterator, _torch.NEXT_INDEX, _torch.noting_indices))
        for name in ("begin", "end", "abort"):
            stack.enter_context(replaced(Driver, name, functools.partial(self._yielding, begins=name == "begin")))
        stack.enter_context(register_optimizer_step_pre_hook(loop.before_step))
        stack.enter_context(register_optimizer_step_post_hook(loop.after_step))
        stack.enter_context(register_module_parameter_registration_hook(self._new_parameter))

    def _collect(self, function: Callable[..., Any], args: Any, kwargs: Any, frame: Any) -> Any:
        self.loop.release()
        return function(*args, **kwargs)

    def _new_parameter(self, *_: object) -> None:
        """A new model may need the memory of an old one."""
        recorder = self.loop.recorder
        if not torch.compiler.is_compiling() and recorder.is_recording and self.loop.training.models:
            recorder.pause()
            try:
                self.loop.release()
            finally:
                recorder.resume()

    def _count(self, inner: "Watch") -> None:
        self.own_steps += inner.loop.updates

    def _aside(self) -> contextlib.ExitStack:
        """Leave the thread to another guard, until the result is closed."""
        recorder, stack = self.loop.recorder, contextlib.ExitStack()
        recorder.pause()
        stack.callback(recorder.resume)
        self.loop.step_aside()
        stack.callback(setattr, recorder, "is_busy", recorder.is_busy)
        recorder.is_busy = True
        return stack

    def _yielding(self, method: Callable[..., Any], begins: bool) -> Callable[..., Any]:
        """A method of `Driver`. This watch stands aside from another guard's `begin` until its `end` or `abort`."""

        @functools.wraps(method)
        @_torch.uncompiled
        def wrapper(driver: Driver, *args: Any, **kwargs: Any) -> Any:
            _torch.leave_graph()
            recorder = self.loop.recorder
            if driver is self.guard.driver or recorder.thread != threading.get_ident():
                return method(driver, *args, **kwargs)
            if begins and not recorder.is_busy:
                self.own_steps += 1
                with self._aside() as aside:
                    call = method(driver, *args, **kwargs)
                    self._yielded[driver] = aside.pop_all()
                return call
            with self._yielded.pop(driver) if driver in self._yielded and not begins else contextlib.nullcontext():
                return method(driver, *args, **kwargs)

        return wrapper


@functools.cache
def _stop_in_forked_processes() -> None:
    """A loader's worker inherits the hooks, and must not record. This cannot be undone, and is idle without a watch."""

    def stop() -> None:
        for each in Watch._open:
            each.loop.recorder.stop()

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=stop)


def _drop_our_frames(error: BaseException | None) -> None:
    """Make the traceback what it would be without the watch."""
    kept: list[TracebackType] = []
    entry = error.__traceback__ if error is not None else None
    while entry is not None:
        code = entry.tb_frame.f_code
        if code is handle_torch_function.__code__ and entry.tb_next and is_sapwoods(entry.tb_next.tb_frame.f_code):
            del kept[-1:]  # the function that handed itself over comes again
        elif not kept or not (is_sapwoods(code) or is_stand_in(code)):
            kept.append(entry)
        entry = entry.tb_next
    while isinstance(error, NonFiniteError) and len(kept) > 1 and is_torchs(kept[-1].tb_frame.f_code):
        kept.pop()  # which only called our hook
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following
