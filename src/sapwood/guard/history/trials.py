"""Replays that ask about a finite step: which samples made it spike, and how it would have gone on other weights."""

import contextlib
import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from sapwood import _ranks, _torch
from sapwood._finite.reading import squares_of
from sapwood._loop.index import gradients_of
from sapwood.guard.history.series import What
from sapwood.guard.history.spikes import Excess
from sapwood.guard.replay.layouts import Layouts
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.report import errors
from sapwood.guard.samples.outliers import OutlierSearch
from sapwood.guard.samples.search import Samples
from sapwood.guard.step.inputs import Arguments
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.results import loss_among


class Trial:
    """Measures the loss or the gradient norm of a step, on this rank, with its updates left out."""

    def __init__(self, record: StepRecord, what: What) -> None:
        self.record, self.what = record, what
        self.layouts = Layouts()
        self.replayer: Replayer | None = None
        self._result: Any = None

    def measure(self, arguments: Arguments | None = None) -> float | None:
        """None if the step raised, or shows no such number."""
        if self.replayer is None:
            plain = Replayer.of(self.record)
            rerun = plain.rerun._replace(step=lambda *a, **k: self._keep(plain.rerun.step(*a, **k)))
            self.replayer = dataclasses.replace(plain, rerun=rerun, hold=True)
        squares: dict[int, float] = {}

        def read(parameter: Tensor) -> None:  # as each gradient comes, since the step may go on to clip them
            with _torch.unwatched():
                squares[id(parameter)] = sum(squares_of(gradients_of([parameter])))

        self._result = None
        with contextlib.ExitStack() as hooks:
            for parameter in self.record.training.index().parameters if self.what == "gradient" else ():
                if parameter.requires_grad and parameter.is_leaf:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(read))
            with self.replayer.run(arguments=self.replayer.arguments(arguments)) as outcome:
                result, self._result, self.layouts = self._result, None, outcome.layouts
                if outcome.error is not None or any(d.kind in ("gradient", "loss") for d in outcome.damaged):
                    return None
                if self.what == "gradient":
                    return math.sqrt(sum(squares.values())) if squares else None
                _, loss = loss_among(self.record.results.items(result)) or ("", None)
                return _torch.local(loss).item() if isinstance(loss, Tensor) else loss

    def on_each_rank(self) -> list[float] | None:
        """Every rank's number for its own batch. All ranks call this."""
        value, group = None, self.record.group
        with contextlib.suppress(Exception):
            value = self.measure()
        assist(group, self.replayer)
        values = [value] if group is None else group.gather(value)
        known = [value for value in values if value is not None and math.isfinite(value)]
        return known if len(known) == len(values) else None

    def _keep(self, result: Any) -> Any:
        self._result = result
        return result


def were_better(record: StepRecord, earlier: AbstractContextManager[None], loss: float, usual: float) -> bool:
    """Whether the `earlier` weights take this step's `loss` half way back to the `usual` one. All ranks call this."""
    now = Trial(record, "loss").on_each_rank()
    with earlier:
        then = Trial(record, "loss").on_each_rank()
    if now is None or then is None:  # the loss cannot be had again, or has overflowed since
        return then is not None
    return bool(sum(now)) and loss * sum(then) / sum(now) < (loss + usual) / 2


def samples_of(record: StepRecord, excess: Excess) -> tuple[int, Samples]:
    """The rank whose batch is the highest, and the samples that make it so. All ranks call this."""
    trial, group = Trial(record, excess.what), record.group
    values = trial.on_each_rank()
    ratio = sum(values) / len(values) / excess.value if values and excess.value else 0.0
    if values is None or not ratio > 0:
        return _ranks.rank(), Samples(lines=("not known, since the replay did not show the spike",))
    found = None
    if group is None or group.gather(_ranks.rank())[values.index(max(values))] == _ranks.rank():
        assert trial.replayer is not None
        # The replay's number may be a multiple of the live one, under a loss scale or with accumulation.
        usual, limit = (ratio * value for value in excess.band)
        try:
            found = _ranks.rank(), OutlierSearch(trial.replayer.rerun, trial.measure, usual, limit, trial.layouts).run()
        except Exception as error:
            found = _ranks.rank(), Samples(lines=(f"the search failed with {errors.summary(error)}",))
    assist(group, trial.replayer)
    return next(filter(None, [found] if group is None else group.gather(found)))
