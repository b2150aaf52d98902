"""The thread that notices a stall, asks the other ranks where they are, and reports it once.

While the loop moves, the thread only compares a few counters, once a second. It reads the stack when the loop has been
quiet for a while, and looks at the store when this rank has made no collective with all the others for a while.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sapwood import _ranks, _stacks, _threads, _torch
from sapwood._observe.frames import variables_of
from sapwood._text import printable
from sapwood.watching.stalls import report, roll, whereabouts
from sapwood.watching.stalls.clock import Clock
from sapwood.watching.stalls.progress import Activity
from sapwood.watching.stalls.roll import Roll, RollCall
from sapwood.watching.stalls.whereabouts import Whereabouts
from sapwood.watching.stalls.workers import Workers

_LONGEST_TICK = 1.0
_LONGEST_LOOK = 15.0
"""Seconds between the looks at the store of a rank that moves on its own, as in an evaluation."""
_LAST_WORDS = 5.0
"""Seconds that the end of a block waits for the thread, which may be in the middle of a request."""


@dataclass
class _Calls:
    """What this rank knows of the roll calls on the present process group. Times are by the monitor's own count."""

    group: int
    roll: Roll = field(default_factory=Roll)
    begun: int | None = None
    together_at: float = 0.0
    """When this rank last began a collective with all the others."""
    looked_at: float = 0.0
    answered: int = 0
    answered_at: float = 0.0
    may_call_at: float = 0.0
    has_store: bool = True
    was_store_busy: bool = False
    """Whether it has only been slow to answer, so that it is worth trying again once the run has moved."""


class StallMonitor:
    """`on_stall` gets the seconds and the report's body, and `on_resume` the seconds. Both run in the thread."""

    def __init__(
        self,
        progress: Activity,
        workers: Workers,
        hang_after: float | None,
        on_stall: Callable[[float, str], None],
        on_resume: Callable[[float], None],
    ) -> None:
        self._progress, self._workers = progress, workers
        self._on_stall, self._on_resume = on_stall, on_resume
        self._clock = Clock(hang_after)
        self._thread = 0
        self._is_over = threading.Event()
        self._now = 0.0
        self._counts: tuple[int, ...] = ()
        self._stack: list[_stacks.StackEntry] = []
        self._calls: _Calls | None = None
        self._is_told = False
        """Whether some rank has reported the present stall."""
        self._has_spoken = False
        self._is_aside = False
        self._delegated_at: int | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Watch the calling thread for the length of a block."""
        self._thread, process = threading.get_ident(), os.getpid()
        ended = _threads.start(self._run)
        try:
            yield
        finally:
            if os.getpid() == process:  # a fork has no such thread
                self._is_over.set()
                ended.wait(_LAST_WORDS)

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Leave a block to another monitor."""
        self._is_aside = True
        try:
            yield
        finally:
            self._is_aside = False

    def delegate(self) -> None:
        """Hear that the script has started watched processes. Waiting for them is no stall, until it trains itself."""
        self._delegated_at = self._progress.events

    def _run(self) -> None:
        last = time.monotonic()
        while not self._is_over.wait(tick := min(_LONGEST_TICK, self._clock.patience / 10)):
            now = time.monotonic()
            if self._is_aside:
                last = now
                continue
            seconds = min(now - last, tick + _LONGEST_TICK)  # more, and the process was suspended
            with contextlib.suppress(Exception):  # such as a group that is destroyed while it is read
                self._tick(seconds)
            last = time.monotonic()
            self._now += seconds + last - now
            self._clock.advance(last - now, has_moved=False, is_busy=False)
        with contextlib.suppress(Exception):
            if self._has_spoken and self._has_moved():
                self._on_resume(self._clock.quiet)

    def _tick(self, seconds: float) -> None:
        clock, calls = self._clock, self._follow_group()
        has_moved = self._has_moved()
        if has_moved:
            has_spoken, self._is_told, self._has_spoken = self._has_spoken, False, False
            if has_spoken:
                self._on_resume(clock.quiet)
        is_busy = not has_moved and not self._is_told and clock.quiet >= clock.patience / 3 and self._is_busy()
        clock.advance(seconds, has_moved=has_moved, is_busy=is_busy)
        if calls is not None and calls.has_store:
            try:
                self._with_ranks(calls)
            except OSError as error:
                calls.has_store, calls.was_store_busy = False, isinstance(error, TimeoutError)
        elif self._is_due():
            self._tell([self._whereabouts()], has_store=False)

    def _follow_group(self) -> _Calls | None:
        if _ranks.world_size() == 1:
            self._calls = self._clock.timeout = None
            return None
        if self._calls is None or self._calls.group != _ranks.world_id():
            self._clock.timeout = _torch.store_timeout()
            self._calls = _Calls(_ranks.world_id(), together_at=self._now)
        begun = _ranks.collectives_begun()
        if begun != self._calls.begun:
            self._calls.begun, self._calls.together_at = begun, self._now
            self._calls.has_store |= self._calls.was_store_busy
        return self._calls

    def _has_moved(self) -> bool:
        collectives = _torch.collectives_on_all_groups() if _ranks.is_distributed() else 0
        before, self._counts = self._counts, (self._progress.events, self._workers.samples(), collectives)
        return self._counts != before

    def _is_busy(self) -> bool:
        """Tell whether the thread is at slow but ordinary work. A time that the user has chosen allows for less."""
        before, self._stack = self._stack, _stacks.stack_of(_stacks.frames_of(self._thread))
        chore, has_changed = _stacks.chore_in(self._stack), self._stack != before
        if chore in (_stacks.COMPILING, _stacks.EXPLAINING, _stacks.DEBUGGING):
            return True
        if self._clock.hang_after is not None:
            return chore is not None and has_changed
        return chore is not None or has_changed

    def _is_due(self) -> bool:
        if self._is_told or self._clock.left > 0 or _stacks.chore_in(self._stack) == _stacks.DEBUGGING:
            return False
        if _stacks.collective_in(self._stack) is not None:
            return True
        if self._delegated_at == self._progress.events and self._calls is None:
            return False
        # A script that has not begun to train may do anything, for any time.
        return self._clock.hang_after is not None or self._progress.events > 0

    def _with_ranks(self, calls: _Calls) -> None:
        if not self._is_time_to_look(calls):
            return
        calls.looked_at = self._now
        latest = calls.roll.latest()
        if latest.number > calls.answered and not latest.is_told:
            calls.answered, calls.answered_at = latest.number, self._now
            calls.may_call_at = self._now + self._time_to_answer() + self._clock.patience
            calls.roll.answer(latest, self._whereabouts())
        has_stood_still_since = self._now - self._clock.quiet <= calls.answered_at
        if latest == RollCall(calls.answered, is_told=True) and has_stood_still_since:
            self._is_told = True
        if self._is_due() and self._now >= calls.may_call_at:
            call = calls.roll.open(latest)
            if call is not None:
                self._call(calls, call)

    def _is_time_to_look(self, calls: _Calls) -> bool:
        """A rank that makes collectives with all the others keeps none of them waiting, and so need not look."""
        pause = roll.interval(_ranks.world_size())
        if self._clock.quiet < pause:
            pause = self._pause_of_a_moving_rank()
        return self._now - max(calls.looked_at, calls.together_at + pause) >= pause

    def _pause_of_a_moving_rank(self) -> float:
        by_patience = min(_LONGEST_LOOK, self._clock.patience / 12)
        return max(by_patience, roll.interval(_ranks.world_size()))

    def _time_to_answer(self) -> float:
        """Allow for two looks of a rank, and for its workers to give their lines."""
        return 2 * self._pause_of_a_moving_rank() + 5

    def _call(self, calls: _Calls, call: RollCall) -> None:
        calls.answered = call.number
        own = self._whereabouts()
        calls.roll.answer(call, own)
        began = time.monotonic()
        answers = calls.roll.collect(call, _ranks.world_size(), self._time_to_answer(), self._is_over.wait)
        if self._is_over.is_set() or self._progress.events != self._counts[0]:
            return
        left = max((answer.left for answer in answers), default=0.0)
        until_timeout = self._clock.latest - self._clock.quiet
        is_waiting = own.collective is not None or own.in_backward
        if left > 0 and (until_timeout > 0 or not is_waiting or self._clock.latest <= self._clock.patience):
            # Some rank is only slow. Ask again when it would have stalled, or when the timeout is near.
            wait = min(left, until_timeout) if until_timeout > 0 else left
            calls.may_call_at = self._now + max(wait, time.monotonic() - began)
            return
        self._tell(answers, has_store=True)
        calls.roll.close(call)

    def _tell(self, answers: list[Whereabouts], *, has_store: bool) -> None:
        self._is_told = self._has_spoken = True
        self._on_stall(self._clock.quiet, report.describe(answers, _ranks.world_size(), has_store=has_store))

    def _whereabouts(self) -> Whereabouts:
        stack = _stacks.stack_of(_stacks.frames_of(self._thread))
        left = round(max(0.0, self._clock.left), 1)
        loading = self._loading() if _stacks.is_in_loader(stack) and not left else ()
        return whereabouts.of_this_rank(stack, self._progress, left=left, loading=loading)

    def _loading(self) -> tuple[str, ...]:
        for frame in _stacks.frames_of(self._thread):
            index = _torch.fetched_index(frame, variables_of)
            if isinstance(index, int | str):
                return (f"the loader has no workers, and is loading dataset index {printable(repr(index), 80)}",)
        return self._workers.at_work()
