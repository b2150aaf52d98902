"""Copies of good weights in CPU memory, and the rules for going back to them."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._loop.index import ModelIndex
from sapwood._loop.training import Training
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard.history.levels import Level
from sapwood.guard.history.spikes import Detector
from sapwood.guard.step.record import Measure
from sapwood.guard.step.snapshots import WeightSnapshot, put_back

MOST_IN_A_ROW = 3
"""How many roll-backs may follow each other with no progress between them."""
MOST_HELD = 30
"""How many updates may be left out, between two stretches of progress, while a learning rate is too high."""

_PROGRESS = 50
"""Progress is this many updates beyond the point that the last roll-back went back from."""


class Copy:
    """Weights, buffers and optimizer state on the CPU. A module given as `state`, such as an EMA, is among them."""

    def __init__(self, training: Training) -> None:
        others = [value for value in training.state.values() if isinstance(value, nn.Module)]
        index = ModelIndex([*training.models, *others], training.optimizers, training.loose)
        self.training = dataclasses.replace(training, models=[*training.models], optimizers=[*training.optimizers])
        self._outline = WeightSnapshot((), self.training.optimizers, values=False)
        self._tables = [(table, dict(table.items())) for table in index.buffer_tables]
        state = tree.leaves([list(optimizer.state.values()) for optimizer in training.optimizers])
        tensors = {id(t): t for t in (*index.parameters, *index.buffers(), *state) if isinstance(t, Tensor)}.values()
        self._values = [
            (t, _torch.local(t.detach()).to("cpu", copy=True))
            for t in tensors
            if not (nn.parameter.is_lazy(t) or t.is_meta)
        ]

    def restore(self) -> None:
        """Schedules go on from where they are. Only an optimizer that is not torch's may keep state in its groups."""
        settings = [
            (group, {key: value for key, value in group.items() if key == "lr" or is_torchs_own(optimizer)})
            for optimizer in self.training.optimizers
            for group in optimizer.param_groups
        ]
        self._outline.restore()
        for group, kept in settings:
            group.update(kept)
        for table, buffers in self._tables:
            for name, buffer in buffers.items():
                table[name] = buffer
        for tensor, values in self._values:
            put_back(tensor, values.to(tensor.device))
        torch.clear_autocast_cache()


class GoodState(NamedTuple):
    """The run as it was before `step`, after `updates` updates."""

    copy: Copy
    step: int
    updates: int
    scale: float | None
    detector: dict[str, Any]


class SafeRate(NamedTuple):
    """The highest learning rate with which a parameter group is updated again."""

    group: int
    rate: float


class Rollback:
    """Keeps two good states, `every` updates apart, and takes no new one while the run is in trouble."""

    def __init__(self, every: int) -> None:
        self.every = every
        self.states: list[GoodState] = []
        """The older first. It is the one to go back to."""
        self.updates = 0
        """Those that the weights have had, less those that were undone."""
        self.in_a_row = self.held = 0
        self.safe_rates: dict[int, SafeRate] = {}
        """By optimizer: after a roll-back, its updates are left out while its learning rate is above this."""
        self.levels: defaultdict[int, Level] = defaultdict(Level)
        self._reached = 0

    def keep(self, training: Training, step: int, scale: float | None, detector: Detector) -> None:
        """Take a copy, if one is due."""
        if self.states:
            if self.updates > self._reached + _PROGRESS:
                self.in_a_row = self.held = 0
            is_due = self.updates - self.states[-1].updates >= self.every
            if not (is_due and detector.is_calm and not any(level.above for level in self.levels.values())):
                return
            training = self.states[-1].copy.training
        del self.states[:-1]  # before the next is taken, so that there are never three
        self.states.append(GoodState(Copy(training), step, self.updates, scale, detector.state_dict()))

    def lacks(self, training: Training) -> bool:
        """Whether the run now trains something of which there is no copy. A watch may lose sight of the rest."""
        copied = [state.copy.training for state in self.states[:1]]
        return any({*(training.optimizers or training.models)} - {*c.optimizers, *c.models} for c in copied)

    def holds(self, measure: Measure) -> bool:
        """Whether to leave an update out, because its learning rate is still the one that led to a roll-back."""
        if (safe := self.safe_rates.get(measure.optimizer)) is None or measure.lr is None:
            return False
        rate = measure.rates[safe.group] if safe.group < len(measure.rates) else measure.lr
        if rate <= safe.rate or self.held >= MOST_HELD:
            del self.safe_rates[measure.optimizer]
            return False
        self.held += 1
        return True

    @contextlib.contextmanager
    def tried(self) -> Iterator[None]:
        """A block in which the weights are the good ones."""
        now = Copy(self.states[0].copy.training)
        try:
            self.states[0].copy.restore()
            yield
        finally:
            now.restore()

    def go_back(self, training: Training) -> tuple[GoodState, int]:
        """The state that the run is in now, and how many updates were undone."""
        del self.states[1:]
        state, undone = self.states[0], self.updates - self.states[0].updates
        state.copy.restore()
        training.index().drop_gradients()
        if training.scaler is not None and state.scale is not None:  # it would take thousands of steps to grow back
            training.scaler.load_state_dict(training.scaler.state_dict() | {"scale": state.scale})
        self.updates, self._reached = state.updates, self.updates
        self.in_a_row += 1
        self.levels.clear()
        return state, undone
