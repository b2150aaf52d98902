"""Listens to a training loop, and writes a record of each step.

A step is some backward passes and the updates that follow them, so several optimizers of one loss make one step. Its
gradients are read just before the update. Its weights are read when the next backward pass begins. By then the script
has done whatever it does to them by hand, and has undone any swap for an evaluation.
"""

import multiprocessing.util
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sapwood import _ranks, _torch
from sapwood._loop import events, naming
from sapwood._loop.by_hand import graph_of, leaves_of
from sapwood._loop.events import Event, Listener
from sapwood._loop.index import gradients_of
from sapwood.diff.plan import Plan
from sapwood.diff.probe.journal import Journal, current_place
from sapwood.diff.probe.models import Models
from sapwood.diff.probe.precision import Autocast, stored_rounding
from sapwood.diff.probe.readings import StepReadings, Weights
from sapwood.diff.probe.shaking import Shaker
from sapwood.diff.probe.tracing import Tracer
from sapwood.diff.records import FLOAT32_ROUNDING, Clipping, Step


class StepReader(Listener):
    wants = frozenset(
        {events.Batch, events.Forward, events.Backward, events.Clip, events.LoadState, events.Scaling, events.Update}
    )

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._number, self._marks = journal.earlier_progress()
        self._autocast = Autocast(is_allowed=not plan.without_autocast)
        self._models, self._weights, self._shaker = Models(), Weights(), Shaker(plan)
        self._in_models_called = WeakIdKeyDictionary()
        self._step = self._new_step()
        self._marks_at_update: int | None = None
        """None until the present step has had an update."""
        self._rank = 0
        self._rounding = FLOAT32_ROUNDING
        self._has_loaded = False
        self._has_optimizer = False
        self._loss_scale = 1.0
        self._skipped_updates = 0
        self._has_failed = False
        self.has_begun = False
        """Whether a backward pass has been seen."""
        self._tracer = Tracer(self._models)
        self._trace_if_due()

    def before(self, event: Event) -> None:
        if self._has_failed:
            return
        with _torch.unwatched():
            match event:
                case events.Forward():
                    self._before_forward(event)
                case events.Backward(trains=True):
                    self._before_backward(event)
                case events.Clip():
                    self._step.clipping = Clipping(event.by, float(event.limit), current_place())
                case events.LoadState():
                    self._before_load()
                case events.Scaling(method="scale"):
                    self._loss_scale = event.scaler.get_scale()
                case events.Scaling(method="update") if self._marks_at_update is None:
                    self._skipped_updates += 1
                    self._step.losses.clear()
                case events.Update(optimizer=torch.optim.Optimizer(), outer=None, is_repeat=False):
                    self._before_update(event)

    def after(self, event: Event, result: Any) -> None:
        if self._has_failed:
            return
        with _torch.unwatched():
            match event:
                case events.Batch():
                    self._tracer.note_batch(event.iterator, result)
                    return
                case events.Backward(trains=True):
                    self._after_backward(event, result)
                case events.Update(optimizer=torch.optim.Optimizer(), outer=None):
                    self._after_update(event)
                case _:
                    return
        self._trace_if_due()

    def failed(self, error: Exception) -> None:
        self._has_failed = True
        self._journal.write_failure(error)
        raise SystemExit(1)

    def _before_forward(self, event: events.Forward) -> None:
        if (named := self._models.register_module(event.module, event.call.frame)) is not None:
            self._tracer.note_model(named)
            self._has_optimizer = self._has_optimizer or bool(naming.optimizers_of(named.model, event.call.frame))
            for _, buffer in self._models.named_buffers(named):
                self._weights.read_buffer(buffer, sketched=False)
        if self._plan.shake or self._tracer.is_on:
            self._find_update_by_hand()
        self._tracer.note_forward(event.module, (event.call.args[1:], event.call.kwargs))
        if self._plan.shake and torch.is_grad_enabled():
            weights = list(event.module.parameters())
            self._in_models_called.update(dict.fromkeys(weights))
            self._shaker.shake_weights(weights, self._coming_number())

    def _before_backward(self, event: events.Backward) -> None:
        self._find_update_by_hand()
        self._end_step()
        if self._number >= self._plan.steps:
            raise SystemExit(0)
        if not self.has_begun:
            self._begin_training(event)
        self._rank = _ranks.rank()
        self._step.losses.append(sum(_torch.local(loss).item() for loss in event.losses))
        self._tracer.begin_backward(event.losses or event.roots, self._loss_scale * _ranks.world_size())

    def _begin_training(self, event: events.Backward) -> None:
        self.has_begun = True
        # Unlike `atexit`, this also runs at the end of a forked rank.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)
        # FSDP2 may compute with 16-bit copies of float32 weights, and only the graph shows those.
        leaves = [leaf for leaf in leaves_of(graph_of(event.roots)) if isinstance(leaf, nn.Parameter)]
        self._rounding = stored_rounding(leaves, ())

    def _after_backward(self, event: events.Backward, result: Any) -> None:
        self._marks += 1
        self._tracer.end_backward()
        if self._marks_at_update is not None:  # the optimizers have stepped inside the pass
            self._marks_at_update = self._marks
        if not self._has_optimizer:
            self._read_gradients_by_hand(event, result)

    def _read_gradients_by_hand(self, event: events.Backward, result: Any) -> None:
        """Read the gradients now, since nothing will announce an update that the script makes by itself."""
        weights = event.inputs or leaves_of(graph_of(event.roots))
        gradients = [weight.grad for weight in weights] if event.accumulates else result
        pairs = [(w, g) for w, g in zip(weights, gradients, strict=True) if g is not None]
        self._read_models([weight for weight, _ in pairs])
        self._shaker.shake_gradients((gradient for _, gradient in pairs), self._number)
        for weight, gradient in pairs:
            self._step.read_gradient(weight, gradient, scale=1 / self._loss_scale)
        self._tracer.note_gradients(pairs)

    def _find_update_by_hand(self) -> None:
        """Look at the bits, since a write through `.data` shows in nothing else."""
        if self._has_optimizer or self._marks_at_update is not None or not self._step.has_moved():
            return
        self._marks_at_update = self._marks
        if self._number == self._plan.steps - 1:
            self._tracer.begin_update()
        self._shake_loose([each.weight for each in self._step.updated.values()])

    def _before_update(self, event: events.Update) -> None:
        assert event.optimizer is not None
        if not self._has_optimizer:
            self._has_optimizer = True
            self._step.updated.clear()
        if _is_skipped(event.optimizer):
            return
        self._tracer.note_gradients((weight, weight.grad) for weight in event.parameters if weight.grad is not None)
        self._tracer.begin_update()
        self._read_models(event.parameters)
        self._shaker.shake_gradients(gradients_of(event.parameters), self._number)
        self._step.read_optimizer(event.optimizer)

    def _after_update(self, event: events.Update) -> None:
        assert event.optimizer is not None
        self._marks += 1
        self._tracer.end_update()
        if self._step.updated and not _is_skipped(event.optimizer):
            self._marks_at_update = self._marks
            self._shake_loose(event.parameters)

    def _read_models(self, weights: list[Tensor]) -> None:
        if any(id(weight) not in self._step.names for weight in weights):
            self._models.register_parameters(weights, sys._getframe())
            self._step.read_models(self._models, weights)

    def _shake_loose(self, weights: list[Tensor]) -> None:
        """Shake the weights that no call of a module will. The others wait, so that a checkpoint gets them unshaken."""
        loose = [weight for weight in weights if weight not in self._in_models_called]
        self._shaker.shake_weights(loose, self._coming_number())

    def _before_load(self) -> None:
        self._find_update_by_hand()
        self._end_step()
        self._weights.forget()
        self._has_loaded = True

    def _coming_number(self) -> int:
        """Give the number of the step that a forward pass would now belong to."""
        return self._number + (self._marks_at_update is not None)

    def _end_step(self) -> None:
        """Write the record of the present step, if it has had its update."""
        if self._marks_at_update is None:
            return
        step = self._step
        weights = [weight for _, weight in step.names.values()]
        models = [named.model for named in self._models.holding(weights)]
        record = Step(
            marks=self._marks_at_update,
            parameters=step.read_parameters(),
            groups=step.groups,
            buffers=step.buffers,
            losses=step.losses,
            clipping=step.clipping,
            random=step.random,
            stored_rounding=max(self._rounding, stored_rounding(weights, models)),
            autocast_rounding=self._autocast.rounding,
            has_loaded=self._has_loaded,
            skipped_updates=self._skipped_updates,
        )
        if self._tracer.is_on and self._number == self._plan.steps - 1:
            self._journal.write_trace(self._tracer.finish(dict(step.names.values())), self._rank)
        self._journal.write_step(record, self._rank)
        self._number += 1
        self._step, self._marks_at_update, self._has_loaded = self._new_step(), None, False

    def _new_step(self) -> StepReadings:
        start = self._plan.sketch_from
        return StepReadings(self._weights, is_sketched=start is not None and self._number >= start)

    def _trace_if_due(self) -> None:
        if self._marks == self._plan.trace_after:
            self._tracer.start()

    def _at_exit(self) -> None:
        if self._has_failed or self._number >= self._plan.steps:
            return
        try:
            with _torch.unwatched():
                self._find_update_by_hand()
                self._end_step()
        except Exception as error:
            self._journal.write_failure(error)


def _is_skipped(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether a scaler has told a fused optimizer to leave this update out. It does not call any other at all."""
    return bool(getattr(optimizer, "found_inf", False))
