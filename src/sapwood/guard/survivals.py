"""Decides which of the faults that a run survives are explained. Each costs replays, and some runs have one a step."""

import weakref

from sapwood._loop.training import Training
from sapwood.guard.step.verdict import Fault, Survival

_MOST = 10
"""No more than this many are explained in a whole run, however many models it goes through, as a sweep does."""


class Survivals:
    """Explains the first fault of each kind for each training, and counts them all."""

    def __init__(self) -> None:
        self.count = 0
        self._explained = 0
        self._kinds: weakref.WeakKeyDictionary[Training, set[Survival | None]] = weakref.WeakKeyDictionary()
        self._lost: weakref.WeakSet[Training] = weakref.WeakSet()

    def is_due(self, training: Training, kind: Survival) -> bool:
        if self._explained >= _MOST or training in self._lost:
            return False
        return kind not in self._kinds.get(training, ())

    def note(self, training: Training, fault: Fault, *, was_explained: bool) -> None:
        self.count += 1
        self._explained += was_explained
        self._kinds.setdefault(training, set()).add(fault.survival)
        if fault.is_fatal:  # all that follows comes from this one
            self._lost.add(training)
