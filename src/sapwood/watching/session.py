"""`watch`: puts the listeners and wrappers in, and takes every one of them out again."""

import contextlib
import functools
import os
import sys
from typing import ClassVar, Unpack

from sapwood._loop.listeners import guarded_by, listening
from sapwood.guard.guard import Guard
from sapwood.guard.options import GuardOptions
from sapwood.watching import wrappers
from sapwood.watching.job import HangAfter, Job
from sapwood.watching.release import Releaser
from sapwood.watching.steps import Steps
from sapwood.watching.tracebacks import drop_our_frames


def watch(*, strict: bool = False, hang_after: HangAfter = "auto", **options: Unpack[GuardOptions]) -> "Watch":
    """Guard whatever training runs in the block. `options` are those of `Guard`, and the block gets a `Guard`.

    It stops a run only when the run would be lost. A NaN that the script deals with is explained once, and the run goes
    on. With `strict`, any NaN or Inf stops it. After `hang_after` seconds with no progress it says where the run waits:
    "auto" goes by the run's own pace, and None says nothing.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with watch(on_fault="skip", core_dir=None) as guard:
    ...     for x in torch.ones(2, 2), torch.tensor([[1.0, 2.0], [0.0, 0.0]]):
    ...         model(x).square().sqrt().sum().backward()
    ...         optimizer.step()
    >>> [(finding.step, finding.op, finding.rows) for finding in guard.findings]
    [(1, 'sqrt', [1])]
    """
    return Watch(Guard([], **options), strict=strict, hang_after=hang_after)


class Watch:
    """A block in which the calls of the thread that enters it are recorded, and its updates are guarded."""

    _open: ClassVar[list["Watch"]] = []

    def __init__(self, guard: Guard, *, strict: bool = False, hang_after: HangAfter = "auto") -> None:
        self.guard = guard
        self.loop = Steps(guard.driver, is_strict=strict)
        self._releaser = Releaser(self.loop)
        self.job = Job(self.loop, hang_after)
        self._pid = os.getpid()
        self._undo: contextlib.ExitStack | None = None

    def __enter__(self) -> Guard:
        if self._undo is not None:
            raise RuntimeError("a watch can be entered once; call sapwood.watch() again for another block")
        _stop_in_forked_processes()
        with contextlib.ExitStack() as stack:
            stack.enter_context(guarded_by(self.loop))  # so that a watch around this one stands aside
            stack.enter_context(self.job.attended(self._outer_job()))
            stack.enter_context(listening(self.loop))
            stack.enter_context(listening(self.loop.peers))
            stack.enter_context(wrappers.installed(self.loop.recorder, self._releaser))
            self._open.append(self)
            stack.callback(self._open.remove, self)
            stack.callback(self.loop.recorder.stop)
            self.loop.recorder.start()
            self._undo = stack.pop_all()
        return self.guard

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._undo is not None
        is_ours = self.loop.recorder.is_watched_thread
        with self._undo:
            self.loop.recorder.stop()
            try:
                if is_ours:
                    self._leave(error)
                elif os.getpid() == self._pid:  # the watch has given up on the loop, and not on the job
                    self.job.end(error)
            finally:
                self._releaser.drop_everything()
                drop_our_frames(error)

    def _leave(self, error: BaseException | None) -> None:
        try:
            self.loop.leave(error)
        except BaseException as found:  # a fault in the last step
            self.job.end(found)
            raise
        self.job.end(error)

    def _outer_job(self) -> Job | None:
        """Find that of the innermost watch which this thread is in already."""
        return next((each.job for each in reversed(self._open) if each.loop.recorder.is_watched_thread), None)

    @classmethod
    def stop_all(cls) -> None:
        for each in cls._open:
            each.loop.recorder.stop()


@functools.cache
def _stop_in_forked_processes() -> None:
    """Keep a loader's worker, which inherits the recorder, from recording. This cannot be undone, and does no harm."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=Watch.stop_all)
