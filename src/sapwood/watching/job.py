"""What a watch does for the job as a whole: it reports stalls and lost processes, and keeps the record."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any, Literal

from sapwood import _messages, _ranks, _signals
from sapwood._loop.listeners import listening
from sapwood._text import counted
from sapwood.guard.core.contents import masked_finding
from sapwood.guard.finding import Finding, NonFiniteError, noted
from sapwood.guard.history.spikes import Spike
from sapwood.watching.ending import ending_of
from sapwood.watching.record import RunRecord
from sapwood.watching.stalls import lost
from sapwood.watching.stalls.monitor import StallMonitor
from sapwood.watching.stalls.progress import Activity
from sapwood.watching.stalls.workers import Workers
from sapwood.watching.steps import Steps

HangAfter = float | Literal["auto"] | None

_FINDINGS_FIELDS = ("phase", "op", "file", "line", "module", "rows", "indices", "weights", "error", "survived")


class Job:
    def __init__(self, loop: Steps, hang_after: HangAfter) -> None:
        _check(hang_after)
        self._loop, self._hang_after = loop, hang_after
        self.progress = Activity()
        self.record = RunRecord(loop.driver.options.core_dir, lambda: loop.driver.history)
        self.ending = ending_of(None)
        self.is_whole_process = False
        """Whether the process ends with the block, so that other ranks may be told that it has left."""
        self.stalls: list[int] = []
        """The step of each that this process has reported."""
        self.rank = _ranks.rank()
        """The latest that this process has had. It stays when the group is destroyed."""
        self._trainers_steps: dict[int, int] = {}
        self._workers = Workers()
        self._monitor: StallMonitor | None = None
        self._looking = contextlib.ExitStack()
        self._is_inner = False

    @property
    def step(self) -> int:
        """Give the number of the step that is running, or is next."""
        if self._loop.gave_up is not None:  # then it has stopped counting
            return self.progress.updates
        return self._loop.updates + self._loop.steps_of_others + self._loop.driver.resumed_at

    def step_named(self, step: int) -> str:
        """Name a step, with the trainer's own count where that was seen to differ, as it does after a resume."""
        trainers = self._trainers_steps.get(step, step)
        return f"step {step}" if trainers == step else f"step {step}, the trainer's step {trainers}"

    def delegate(self) -> None:
        """Hear that the script has started other processes to train in."""
        if self._monitor is not None:
            self._monitor.delegate()

    @contextlib.contextmanager
    def attended(self, outer: "Job | None") -> Iterator[None]:
        """Attend to the job for the length of a block. Inside another watch, that one goes on looking for stalls."""
        driver = self._loop.driver
        with contextlib.ExitStack() as stack:
            stack.enter_context(listening(self.progress))
            stack.enter_context(_including(driver.findings.editors, self._with_trainers_step))
            stack.enter_context(_including(driver.findings.readers, self._record_finding))
            stack.enter_context(_including(driver.spikes.readers, self._record_spike))
            if outer is None:
                stack.enter_context(self._workers.followed())
            else:
                self._workers, self._monitor, self._is_inner = outer._workers, outer._monitor, True
            self._look_for_stalls(stack.enter_context(self._looking))
            yield

    def _look_for_stalls(self, stack: contextlib.ExitStack) -> None:
        if self._hang_after is None or (self._is_inner and self._hang_after == "auto"):
            return
        seconds = None if self._hang_after == "auto" else float(self._hang_after)
        if self._monitor is not None:
            stack.enter_context(self._monitor.standing_aside())
        self._monitor = StallMonitor(self.progress, self._workers, seconds, self._report_stall, self._report_resume)
        stack.enter_context(self._monitor.running())

    def end(self, error: BaseException | None) -> None:
        """Note how the block has ended, and explain an error that tells of a lost process, in a note on it."""
        self._looking.close()
        self.ending = ending_of(error)
        self._note_trainers_step(self.step)
        if not self._is_inner:
            with _signals.errors_ignored():
                self._explain_losses(error)
        if self.record.has_entries:
            self._record("end", self.step, f"the script {self.ending.words} at {self.step_named(self.step)}")

    def _explain_losses(self, error: BaseException | None) -> None:
        found = []
        if isinstance(error, Exception) and not isinstance(error, NonFiniteError):
            found += [lost.of_workers(error, self._workers), lost.of_unused_parameters(error)]
        if self.is_whole_process or lost.tells_of_another_rank(error):
            found.append(lost.of_ranks(None if self.ending.is_normal else error, self.ending.words, self.progress))
        for text in filter(None, found):
            assert error is not None
            error.add_note(f"\nSapwood: {text}")
            self._record("error", self.step, text)

    def _note_trainers_step(self, step: int) -> None:
        with _signals.errors_ignored():
            if (trainers := self.progress.trainers_step()) is not None:
                self._trainers_steps.setdefault(step, trainers)

    def _with_trainers_step(self, finding: Finding) -> Finding:
        self._note_trainers_step(finding.step)
        trainers = self._trainers_steps.get(finding.step, finding.step)
        if trainers == finding.step:
            return finding
        return noted(finding, f"by the trainer's own count, this is global step {trainers}")

    def _record_finding(self, finding: Finding) -> None:
        if finding.rank != _ranks.rank() and self._loop.peers.rank is not None:
            return  # the rank at fault records it
        details = {name: getattr(finding, name) for name in _FINDINGS_FIELDS}
        details |= {"core": finding.core_path and str(finding.core_path), "rolled_back_to": finding.rolled_back_to}
        kind = "finding" if finding.rolled_back_to is None else "rollback"
        self._record(kind, finding.step, str(masked_finding(finding)), **details)

    def _record_spike(self, spike: Spike) -> None:
        self._note_trainers_step(spike.step)
        if spike.rank == _ranks.rank() and (spike.skipped or self._loop.peers.rank in (None, 0)):
            details = dataclasses.asdict(spike)
            del details["step"], details["rank"], details["samples"]
            self._record("spike", spike.step, str(spike), **details)

    def _report_stall(self, seconds: float, body: str) -> None:
        step = self.step
        self._note_trainers_step(step)
        self.stalls.append(step)
        headline = f"no progress for {_duration(seconds)}, at {self.step_named(step)}. The run has not been stopped."
        _messages.say(f"{headline}\n\n{body}")
        self._record("hang", step, f"{headline}\n\n{body}", seconds=round(seconds, 1))

    def _report_resume(self, seconds: float) -> None:
        text = f"the run is moving again, after {_duration(seconds)}."
        _messages.say(text)
        self._record("resumed", self.step, text, seconds=round(seconds, 1))

    def _record(self, kind: str, step: int, text: str, **details: object) -> None:
        if _ranks.is_distributed():
            self.rank = _ranks.rank()
        self.record.add(kind, self.rank, step, text, trainer_step=self._trainers_steps.get(step), **details)


def _check(hang_after: object) -> None:
    if hang_after is None or hang_after == "auto":
        return
    if isinstance(hang_after, bool) or not isinstance(hang_after, numbers.Real):
        raise TypeError(f"hang_after: expected a number of seconds, 'auto' or None, found {hang_after!r}")
    if not 0 < float(hang_after) < math.inf:
        raise ValueError(f"hang_after: expected seconds above 0, found {hang_after}; for no report, pass None")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return counted(round(seconds / 60), "minute")


@contextlib.contextmanager
def _including(items: list[Any], item: object) -> Iterator[None]:
    items.append(item)
    try:
        yield
    finally:
        items.remove(item)
