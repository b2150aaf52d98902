"""`Guard`, and the decorator that it is."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from sapwood import _torch, tree
from sapwood._files import PathLike
from sapwood._loop.listeners import guarded_by, paused
from sapwood._loop.training import Training
from sapwood.guard.core.read import Core
from sapwood.guard.core.verify import verify
from sapwood.guard.driver import Driver
from sapwood.guard.finding import Finding
from sapwood.guard.history.spikes import Spike
from sapwood.guard.history.steps import Step as HistoryStep
from sapwood.guard.options import CoreWeights, OnFault, OnSpike, Options
from sapwood.guard.replay.replayer import is_replaying
from sapwood.guard.replay.updates import Stop
from sapwood.guard.step.client import Client
from sapwood.guard.step.discovery import scaler_among, surroundings
from sapwood.guard.step.inputs import Arguments, Source, Step
from sapwood.guard.step.iterators import Draws, drawing_from_lists, iterators_among

P = ParamSpec("P")
R = TypeVar("R")


class Guard:
    """Decorates a training step, and explains it when it goes NaN or Inf, or raises over a value.

    `model` and `optimizer` may be lists. `state` names other objects that the step reads or advances: anything with
    `state_dict()`, a dict of plain values, or a random generator. On a fault the guard raises `NonFiniteError`. With
    `on_fault="skip"` it logs the fault and returns None, up to `max_skips` times in a row; with "drop" the step runs
    to its end without its gradients; with "warn" it is explained, and does just what it would have done.

    `ignore` has dotted paths in the result that may be NaN or Inf. The first and the newest of this run's cores stay
    in `core_dir`, `keep` in all; with `core_weights="trainable"` they hold only checksums of frozen weights. `snapshot`
    copies the weights at each step, to undo and explain a fault born in the optimizer. `every_op` traces the live
    step, for faults that will not come twice. `dump_errors` writes a core for any other exception too.

    A finite loss or gradient norm far above the usual one is logged; with `on_spike="skip"` its update is left out.
    With `rollback=n`, a run whose weights are damaged or have diverged goes on from those of n to 2n updates ago.
    `on_finding` is called with each finding, before anything is raised.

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
        on_fault: OnFault = "raise",
        max_skips: int = 10,
        core_dir: PathLike | None = "cores",
        keep: int = 3,
        snapshot: bool = False,
        every_op: bool = False,
        dump_errors: bool = False,
        ignore: Iterable[str] = (),
        core_weights: CoreWeights = "all",
        on_spike: OnSpike = "warn",
        rollback: int | None = None,
        process_group: Any = None,
        on_finding: Callable[[Finding], object] | None = None,
    ) -> None:
        if on_finding is not None and not callable(on_finding):
            raise TypeError(f"on_finding: expected a function that takes a Finding, found {on_finding!r}")
        options = Options(
            on_fault=on_fault,
            max_skips=max_skips,
            core_dir=core_dir,
            keep=keep,
            snapshot=snapshot,
            every_op=every_op,
            dump_errors=dump_errors,
            ignore=ignore,
            core_weights=core_weights,
            on_spike=on_spike,
            rollback=rollback,
        )
        self.driver = Driver(Training.of(model, optimizer, scaler, state, process_group), options)
        """What the decorator and the integrations begin and end steps with. It is not part of the public contract."""
        self.findings: list[Finding] = self.driver.findings
        """Every finding so far, also those that stopped nothing."""
        self.spikes: list[Spike] = self.driver.spikes
        """The first spike of each episode, and every one that was skipped."""
        if on_finding is not None:
            self.driver.findings.readers.append(on_finding)

    @property
    def history(self) -> list[HistoryStep]:
        """The latest 1,000 steps, oldest first."""
        return self.driver.history

    def __call__(self, step: Callable[P, R]) -> Callable[P, R]:
        """Give `step`, guarded. Under `on_fault="skip"`, a skipped call returns None."""
        if not callable(step) or inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step):
            raise TypeError(f"expected a function that runs one step when it is called, found {step!r}")
        driver, is_first = self.driver, True

        def stop() -> None:
            raise Stop(driver)

        runs_to_its_end = driver.options.on_fault in ("drop", "warn")
        client = Client(returns_loss=True, on_stop=None if runs_to_its_end else stop)

        @functools.wraps(step, updated=() if isinstance(step, nn.Module) else functools.WRAPPER_UPDATES)
        @_torch.passing_through
        def guarded(*args: P.args, **kwargs: P.kwargs) -> Any:
            nonlocal is_first
            if _passes_through(driver):
                return step(*args, **kwargs)
            result = None
            try:
                given, named = _begin(driver, client, step, (args, kwargs), is_first)
                is_first = False
                try:
                    result = step(*given, **named)
                except Stop as stopped:
                    if stopped.args[0] is not driver:
                        raise
                is_kept = driver.end(result)
            except BaseException as error:
                if driver.abort(error, can_skip=True):
                    return None
                raise
            return result if is_kept or runs_to_its_end else None

        return guarded

    def replay(self, core: Core | PathLike, step: Callable[..., Any]) -> Finding | None:
        """Run `step` on the inputs and state in `core`, then put the live state back. None: the fault is gone."""
        driver = self.driver
        with guarded_by(driver), paused():
            loaded = core if isinstance(core, Core) else Core.load(core)
            _find_scaler(driver, step, ((), {}))
            drawing = drawing_from_lists(step, loaded.contents.get("iterators", ()), {})
            return verify(driver.training, driver.results, driver.on_purpose(), loaded, drawing)

    def state_dict(self) -> dict[str, Any]:
        """The count of steps, and all else that the guard has learnt of the run, for a checkpoint."""
        return self.driver.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.driver.load_state_dict(state)


@_torch.uncompiled
def _passes_through(driver: Driver) -> bool:
    """Tell whether a call is to run unguarded: in a replay, in another call of this guard's, or into a CUDA graph."""
    _torch.leave_graph()
    return is_replaying() or driver.is_in_step() or _torch.is_capturing()


@_torch.uncompiled
def _begin(driver: Driver, client: Client, step: Step, arguments: Arguments, is_first: bool) -> Arguments:
    """Open the step, and give the arguments that it is to have."""
    _torch.leave_graph()
    if is_first:
        _find_scaler(driver, step, arguments)
    rerun = driver.rerun_of(step, arguments)
    source: Source = rerun
    if keys := iterators_among(arguments):
        source = Draws(step, rerun.inputs, driver.index(), keys)
        arguments = source.recording(arguments)
    driver.begin(source, client=client, live=(step, arguments))
    return arguments


def _find_scaler(driver: Driver, step: Step, arguments: Arguments) -> None:
    """Look for a scaler that the guard was not given, among what the step refers to."""
    if driver.training.scaler is None:
        near = [*surroundings(step).values(), *driver.training.state.values(), *tree.leaves(arguments)]
        if (scaler := scaler_among(near)) is not None:
            driver.add_scaler(scaler)
