"""The guard: what it is told, and what it does about a fault."""

import functools
import inspect
import logging
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from sapwood import _torch, tree
from sapwood._files import PathLike
from sapwood.guard.census import Census
from sapwood.guard.core import Core
from sapwood.guard.dump import Folder
from sapwood.guard.finding import Finding, NonFiniteError, noted
from sapwood.guard.inputs import Arguments
from sapwood.guard.inquest import Inquest, dump_error
from sapwood.guard.live import Live
from sapwood.guard.overflow import Overflows
from sapwood.guard.recheck import recheck
from sapwood.guard.replay import Step
from sapwood.guard.subject import Subject
from sapwood.guard.surroundings import surroundings

P = ParamSpec("P")
R = TypeVar("R")

log = logging.getLogger("sapwood")


class Guard:
    """Decorates a training step, and explains it when it goes NaN or Inf.

    `model` and `optimizer` may be lists. `state` names other objects that the step reads or advances: anything with
    `state_dict()`, a dict of plain values, or a random generator. On a fault the guard raises `NonFiniteError`, or
    with `on_fault="skip"` logs it and returns None, up to `max_skips` times in a row. The newest `keep` cores stay in
    `core_dir`. `snapshot` copies the weights at each step, to undo and explain a fault born in the optimizer.
    `every_op` traces the live step, for faults that will not come twice. `dump_errors` writes a core for any other
    exception too.

    >>> model = nn.Linear(2, 1, bias=False)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> guard = Guard(model, optimizer, on_fault="skip", core_dir=None)
    >>> @guard
    ... def step(x):
    ...     model(x).square().sqrt().sum().backward()
    ...     optimizer.step()
    >>> step(torch.tensor([[1.0, 2.0], [0.0, 0.0]]))
    >>> finding = guard.findings[0]
    >>> finding.phase, finding.op, finding.rows, finding.weights
    ('backward', 'sqrt', [1], 'intact')
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
        state: Mapping[str, Any] | None = None,
        on_fault: Literal["raise", "skip"] = "raise",
        max_skips: int = 10,
        core_dir: PathLike | None = "cores",
        keep: int = 3,
        snapshot: bool = False,
        every_op: bool = False,
        dump_errors: bool = False,
    ) -> None:
        if on_fault not in ("raise", "skip"):
            raise ValueError(f"on_fault: expected 'raise' or 'skip', found {on_fault!r}")
        if operator.index(max_skips) < 0:
            raise ValueError(f"max_skips: expected 0 or more, found {max_skips}")
        if operator.index(keep) < 1:
            raise ValueError(f"keep: expected 1 or more, found {keep}; to write no cores, pass core_dir=None")
        self.findings: list[Finding] = []
        """Every finding so far."""
        self._subject = Subject.of(model, optimizer, scaler, state)
        self._max_skips = max_skips if on_fault == "skip" else None
        self._folder = None if core_dir is None else Folder(os.fspath(core_dir), keep)
        self._snapshot, self._every_op, self._dump_errors = snapshot, every_op, dump_errors
        self._overflows = Overflows()
        self._census: Census | None = None
        self._steps = self._skips = 0
        self._weights_read = self._busy = False

    def __call__(self, step: Callable[P, R]) -> Callable[P, R]:
        """`step`, guarded. Under `on_fault="skip"`, a skipped call returns None."""
        if not callable(step) or inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
            raise TypeError(f"expected a function that runs one step when it is called, found {step!r}")
        called = False

        @functools.wraps(step, updated=() if isinstance(step, nn.Module) else functools.WRAPPER_UPDATES)
        @functools.partial(_torch.uncompiled, callees=False)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> Any:
            nonlocal called
            if self._busy:  # inside another call of this guard's, or a replay
                return step(*args, **kwargs)
            if not called:
                called = True
                self._meet(step, (args, kwargs))
            result = None
            live = self._begin(step, (args, kwargs), self._steps)
            try:
                with live:
                    result = step(*args, **kwargs)
            except BaseException as error:
                self._abandon(live, error)
                raise
            return result if self._end(live, result) else None

        return guarded

    def replay(self, core: Core | PathLike, step: Callable[..., Any]) -> Finding | None:
        """Run `step` on the inputs and state in `core`, then put the live state back. None: the fault is gone."""
        loaded = core if isinstance(core, Core) else Core.load(core)
        step = inspect.unwrap(step, stop=lambda f: getattr(f, "__globals__", None) is not globals())  # if guarded
        self._meet(step, ((), {}))
        self._busy = True
        try:
            return recheck(self._subject, loaded, step)
        finally:
            self._busy = False

    def state_dict(self) -> dict[str, int]:
        """The count of steps, and of skips in a row, for a checkpoint."""
        return {"step": self._steps, "skips": self._skips}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._steps, self._skips = operator.index(state["step"]), operator.index(state["skips"])
        self._weights_read = False

    @_torch.uncompiled
    def _meet(self, step: Step, arguments: Arguments) -> None:
        near = surroundings(step) | self._subject.state
        self._subject.adopt([*near.values(), *tree.leaves(arguments)])

    @_torch.uncompiled
    def _begin(self, step: Step, arguments: Arguments, number: int, **options: Any) -> Live:
        first = not self._weights_read
        if first or self._census is None or not self._census.is_current():
            self._census = self._subject.census()
        live = Live(
            self._subject, self._census, step, arguments, number, self._snapshot, self._every_op, first, **options
        )
        self._steps += 1
        self._weights_read = self._busy = True
        return live

    @_torch.uncompiled
    def _end(self, live: Live, result: Any) -> bool:
        """Close a call that has run. It was healthy (True) or is skipped (False), or this raises."""
        try:
            live.attempt.finish(result)
            if not (live.attempt.failed or (live.entry.scaler and self._overflows.is_incurable(live))):
                if not live.attempt.accumulated:  # a window that never reaches its update is no progress
                    self._skips = 0
                return True
            finding = Inquest(live, self._folder).hold()
        finally:
            self._busy = False
        self._skips += 1
        self._weights_read = finding.weights != "damaged"
        if self._max_skips is not None and finding.weights == "damaged":
            finding = noted(finding, "a step that leaves the weights damaged cannot be skipped")
        elif self._max_skips is not None and self._skips > self._max_skips:
            finding = noted(finding, f"this is fault {self._skips} in a row, and max_skips is {self._max_skips}")
        elif self._max_skips is not None:
            self.findings.append(finding)
            log.warning("skipped: %s", finding)
            return False
        self.findings.append(finding)
        raise NonFiniteError(finding)

    @_torch.uncompiled
    def _abandon(self, live: Live, error: BaseException | None) -> None:
        """Close a call that raised `error`."""
        self._busy = False
        if self._dump_errors and self._folder is not None and isinstance(error, Exception):
            try:
                log.error("%s", dump_error(live, self._folder, error))
            except Exception as second:  # after a CUDA error, say, nothing can be copied
                log.error("no core was written for step %d: %s", live.number, second)
