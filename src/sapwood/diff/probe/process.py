"""Sets up the probe in one process, for the rest of its life. Each part waits for the import that it needs."""

import os
import sys
from collections.abc import Callable

from sapwood._imports import AfterImport
from sapwood.diff.plan import VARIABLE, Plan
from sapwood.diff.probe.entropy import Entropy
from sapwood.diff.probe.journal import Journal


def attach() -> None:
    if VARIABLE not in os.environ:
        return
    plan = Plan.from_json(os.environ[VARIABLE])
    journal = Journal(plan.folder)
    entropy = Entropy(plan, journal)

    def follow_torch() -> None:
        entropy.pin_torch()
        _listen(plan, journal)

    _after_import("random", entropy.pin_python, journal)
    _after_import("numpy.random", entropy.pin_numpy, journal)
    _after_import("torch", follow_torch, journal, idle="sapwood")


def _after_import(module: str, then: Callable[[], None], journal: Journal, idle: str | None = None) -> None:
    def once() -> None:
        if finder not in sys.meta_path:
            return
        sys.meta_path.remove(finder)
        try:
            then()
        except Exception as error:  # such as that of a torch that is too old
            journal.write_failure(error)

    finder = AfterImport(module, once, idle=idle)
    sys.meta_path.insert(0, finder)
    if module in sys.modules:
        once()


def _listen(plan: Plan, journal: Journal) -> None:
    from sapwood._loop.listeners import Subscription
    from sapwood.diff.probe.steps import StepReader

    reader = StepReader(plan, journal)
    Subscription(reader).start()

    def listen_in_fork() -> None:
        """Follow a rank that is forked before the training. A later fork is a loader's worker, or the like."""
        if not reader.has_begun:
            Subscription(reader).start()

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=listen_in_fork)
