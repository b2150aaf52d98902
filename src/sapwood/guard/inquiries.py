"""Gathers what the explainers need to know of a step that has failed."""

import functools
import os

from sapwood import _signals
from sapwood.guard.blame.trace import Trace
from sapwood.guard.core.write import CoreDirectory
from sapwood.guard.explain import Failure, Inquiry
from sapwood.guard.explain.evidence.usual import Usual
from sapwood.guard.explain.evidence.witness import Witness
from sapwood.guard.history.monitor import Monitor
from sapwood.guard.options import Options
from sapwood.guard.running import Running
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.verdict import Fault


class Inquiries:
    """Keeps what outlasts one step: the folder of cores, and what healthy steps have looked like."""

    def __init__(self, options: Options, monitor: Monitor) -> None:
        self._options, self._monitor = options, monitor
        self.witness: Witness | None = None
        """That of a front end whose steps are no functions."""
        self.usual = Usual()
        self._cores = None
        if options.core_dir is not None:
            path = os.fspath(options.core_dir)
            self._cores = CoreDirectory(path, options.keep, options.core_weights, monitor.stored_history)

    def note_usual(self, running: Running, steps: int) -> None:
        """Take in a healthy step, for a later error to be compared with."""
        with _signals.errors_ignored():
            self.usual.note(self._witness(running), steps)

    def about(self, running: Running, record: StepRecord, live: Trace | None = None) -> Inquiry:
        """Open an inquiry into the fault in `record`. `live` is the trace that `every_op` has made of the step."""
        fault = record.verdict
        assert isinstance(fault, Fault)
        failure = Failure(
            record=record,
            fault=fault,
            cores=self._cores,
            with_history=functools.partial(self._monitor.with_history, record.training),
            was_cut_short=fault.error is not None or (fault.stopped and running.client.on_stop is not None),
            began_damaged=running.began_damaged,
            live=live,
            may_undo=self._options.on_fault != "warn",
            dumps_errors=self._options.dump_errors,
            history=self._monitor.history,
            witness=self._witness(running),
            usual=self.usual,
        )
        return Inquiry(failure)

    def _witness(self, running: Running) -> Witness:
        return self.witness or Witness(running.step.source, running.live)
