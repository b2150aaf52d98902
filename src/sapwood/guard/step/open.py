"""One guarded step, from what is kept when it begins to the verdict when it ends.

A healthy step is read once, just before its update. If the gradients are bad there, a strict guard stops the update. A
watch stops it only if the run would be lost, since many scripts deal with a NaN by themselves:

    loss.backward()
    if not clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.zero_grad()
        continue

So a watch also reads gradients that the loop is about to clear or overwrite, and if they are bad, it holds a doubt.
Where something that it does not know may go on to use them, it copies the weights first, and looks at them afterwards.
A doubt ends in one of two ways. The weights are spoilt, so they are put back and the step is stopped. Or the bad
gradients are gone, and the fault is one that the run has survived.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import _ranks, _torch
from sapwood._finite.reading import may_hold_non_finite, squares_of
from sapwood._loop.events import Backward, Clip, Event, Forward, Update, Write, ZeroGrad
from sapwood._loop.index import gradients_of, parameters_of
from sapwood._loop.training import Training
from sapwood._ranks import Group, on_any
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard.options import Options
from sapwood.guard.step import damage, judge, optimizers, readings
from sapwood.guard.step.client import Client
from sapwood.guard.step.damage import DamagedTensors, OnPurpose
from sapwood.guard.step.gradients import DroppedGradients, GradientMark, zeroed
from sapwood.guard.step.inputs import CachedSource, Source
from sapwood.guard.step.losses import Losses
from sapwood.guard.step.plan import Plan
from sapwood.guard.step.readings import Clipping, EndNumbers, EndRequest, Shared, UpdateNumbers, UpdateRequest
from sapwood.guard.step.record import AppliedUpdate, Measure, StepRecord
from sapwood.guard.step.results import Items, Results
from sapwood.guard.step.slopes import Slopes
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.guard.step.verdict import Fault, Healthy, Survival, Verdict


class Subject(NamedTuple):
    """What a step trains, and what the guard has learnt of that."""

    training: Training
    plan: Plan
    on_purpose: OnPurpose


class Survived(NamedTuple):
    """A fault that the step goes on from. `weights` are those on which it came, if they may have changed since."""

    record: StepRecord
    weights: WeightSnapshot | None


@dataclass
class _Doubt:
    """Bad gradients or losses that the script may yet deal with."""

    found: DamagedTensors
    weights: WeightSnapshot | None = None
    """A copy from before the script could use them."""
    is_in_grad: bool = True
    """False for the results of `autograd.grad`, of which there is no telling when the script has dropped them."""


class OpenStep:
    """Hears the events of one step, and alone holds what is known of it.

    It calls nobody. After each event, the driver looks at `stopped` and takes `survived`. `screen` says whether an
    update with finite gradients is to be left out.
    """

    def __init__(
        self,
        subject: Subject,
        source: Source,
        number: int,
        *,
        client: Client,
        options: Options,
        results: Results,
        screen: Callable[[Measure], bool] | None,
    ) -> None:
        self.source, self.number = source, number
        self._client, self._options, self._results, self._screen = client, options, results, screen
        self._stops_at_once = options.stops_at_once(is_strict=client.is_strict)
        self.start = StartState(subject.training, subject.plan.index, subject.plan.kept(), subject.plan.budget)
        self._snapshot: WeightSnapshot | None = None
        self._first_gradients: list[tuple[Tensor, Tensor]] = []
        self._take_up(subject)

        self.stopped = False
        """Whether bad gradients have been kept from the weights."""
        self.survived: Survived | None = None
        self.written: list[Tensor] = []
        """While the plan learns: the parameters that the step itself had changed before their update."""
        self._losses = Losses(keeps_originals=options.every_op)
        self._slopes: Slopes | None = None
        self._clippings: list[Clipping] = []
        self._updates: list[AppliedUpdate] = []
        self._measures: list[Measure] = []
        self._damaged: DamagedTensors = {}
        self._dropped = DroppedGradients()
        self._doubt: _Doubt | None = None
        self._source_of_fault: Source | None = None
        self._reached = 0
        self._overflowed = self._left_out = self._has_warned = False
        self._loss: float | None = None
        self._scale: float | None = None
        self._has_backward = False
        self._read_since_backward: set[int] = set()
        """The ids of the optimizers whose gradients have been read since the latest backward pass."""
        self._is_unread = False
        """Whether there has been a backward pass, and no reading since."""
        self._has_forward_since_backward = False
        self._latest: UpdateNumbers | None = None
        self._sizes_after_update: list[float] | None = None

    def include(self, subject: Subject) -> None:
        """Go on with the models, optimizers and scaler that the loop has shown since the step began."""
        self.start.include(subject.training, subject.plan.index, subject.plan.kept(), subject.plan.budget)
        self._take_up(subject)

    def _take_up(self, subject: Subject) -> None:
        self.training, self.plan, self._on_purpose = subject
        index = self.plan.index
        self._group = self.training.group(index) if self._client.peers is None else None
        self._old_gradients = [GradientMark(p, p.grad) for p in index.unowned if p.grad is not None]
        if self._options.snapshot or index.has_lbfgs:
            if self._snapshot is None:
                self._first_gradients = [(p, p.grad.detach().clone()) for p in index.parameters if p.grad is not None]
            self._snapshot = None  # before the next is taken, so that there are never two
            self._snapshot = WeightSnapshot(index.parameters, self.training.optimizers)

    @property
    def has_doubt(self) -> bool:
        return self._doubt is not None

    @property
    def has_losses(self) -> bool:
        return bool(self._losses.unread)

    @property
    def group(self) -> Group | None:
        """Give the ranks that are known to be in this step now."""
        return self._group

    def take_survived(self) -> Survived | None:
        survived, self.survived = self.survived, None
        return survived

    def is_finite_so_far(self) -> bool:
        """Read the gradients and losses that have been accumulated."""
        index = self.plan.index
        tensors = gradients_of(index.parameters) + index.unreduced_gradients() + self._losses.unread
        return self._doubt is None and not may_hold_non_finite(tensors)

    def numbers_to_share(self, device: torch.device) -> Tensor:
        gradients = gradients_of(self.plan.index.parameters)
        return readings.to_share(self._losses.unread, gradients, self.plan.buffers(), device)

    # Events

    def before(self, event: Event) -> None:
        if type(event) is Update:
            self._before_update(event)
        elif type(event) is Backward and event.trains:
            self._before_backward(event)
        elif type(event) is Forward:
            self._before_forward()
        elif type(event) is ZeroGrad:
            self._read_unused_gradients(may_reach_weights=False)
        elif type(event) is Write:
            self._read_unused_gradients(may_reach_weights=event.to == "weights")

    def after(self, event: Event, result: Any) -> None:
        if type(event) is Backward and event.trains:
            self._after_backward(event, result)
        elif type(event) is Update and event.optimizer is not None:
            self._after_update()
        elif type(event) is Clip:
            if event.by == "L2 norm" and (norm := event.norm(result)) is not None:
                self._clippings.append(Clipping(set(map(id, event.parameters)), norm.detach()))
        elif type(event) is ZeroGrad and self._losses.unread and not gradients_of(self.plan.index.parameters):
            self._losses.drop()  # no update will use them

    # An optimizer's update

    def _before_update(self, event: Update) -> None:
        optimizer = event.optimizer
        if optimizer is None:  # it was made by hand, and is over
            return self.look_at_weights()
        own = list(self.training.optimizers)
        if optimizer not in own or event.outer in own:
            return None
        if self._doubt is not None and self._doubt.weights is not None:
            if event.is_repeat:  # LBFGS goes on from a bad point, and may yet step back
                return None
            self.look_at_weights()
        if self.stopped or self._left_out:  # the step has caught `Stop`, or that was not raised
            return self._drop_gradients(optimizer)

        request = self._update_request(optimizer, event.parameters, own)
        if self.plan.is_learning and not event.is_repeat:
            self._learn_before_update(request)
        is_certain = optimizers.cannot_fail(optimizer, request.parameters)
        request = request._replace(expects_more=self._expects_more(is_certain, len(own)))
        numbers = readings.before_update(request, self._group)
        if self._is_worth_meeting(optimizer, numbers) and self._meet("update"):
            numbers = readings.before_update(request._replace(buffers=self.plan.buffers()), self._group)
        self._note_reading(optimizer, numbers, own)
        if numbers.has_overflowed:
            self._overflowed = True
            return None

        self._reached += 1
        position = own.index(optimizer)
        goes_ahead = self._judge_gradients(request, numbers, position)
        if goes_ahead and request.parameters:
            self._let_update_run(request, numbers, position, is_certain=is_certain, is_repeat=event.is_repeat)
        return None

    def _update_request(self, optimizer: Optimizer, parameters: list[Tensor], own: list[Optimizer]) -> UpdateRequest:
        with_gradients, gradients = [], []
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                with_gradients.append(parameter)
                gradients.append(gradient)
        others = []
        if len(own) > 1 and self._is_unread and not self._stops_at_once:
            others = [g for other in own if other is not optimizer for g in gradients_of(parameters_of(other))]
        clippings = self._clippings
        if clippings:
            ids = set(map(id, with_gradients))
            clippings = [clipping for clipping in clippings if not ids.isdisjoint(clipping.parameter_ids)]
            self._clippings = [clipping for clipping in self._clippings if ids.isdisjoint(clipping.parameter_ids)]
        reads_ahead = self._group is not None or self.plan.index.is_on_accelerator
        return UpdateRequest(
            optimizer=optimizer,
            parameters=with_gradients,
            gradients=gradients,
            losses=self._losses.unread,
            clippings=clippings,
            scaler=self.training.scaler,
            other_gradients=others,
            buffers=self.plan.buffers() if reads_ahead else None,
            expects_more=True,
            is_sharded=bool(self.plan.index.sharded),
            shared=self._shared_numbers(),
        )

    def _learn_before_update(self, request: UpdateRequest) -> None:
        """Drop the copies of trained parameters that the step has not written to: an update is a run's peak."""
        self.plan.note_update(request.gradients)
        trained = set(map(id, request.parameters))
        self.written += [p for p, saved in self.start.parameters if id(p) in trained and not p.equal(saved)]
        self.start.release(trained - set(map(id, self.written)))

    def _expects_more(self, is_certain: bool, optimizer_count: int) -> bool:
        """Tell whether the end of this step is likely to have something to read."""
        plan = self.plan
        if plan.is_learning or plan.is_thorough or plan.writes_after_update or plan.reads_result:
            return True
        return optimizer_count > 1 or (not is_certain and self._reads_after_uncertain_updates())

    def _note_reading(self, optimizer: Optimizer, numbers: UpdateNumbers, own: list[Optimizer]) -> None:
        self._latest, self._scale = numbers, numbers.scale
        self._read_since_backward.add(id(optimizer))
        if self._is_unread and not self._stops_at_once:  # the others' gradients were a part of this reading
            self._read_since_backward.update(map(id, own))
        self._is_unread = False
        self._losses.note_values(numbers.own_losses)
        if numbers.loss is not None and not self._waits_for_returned_loss():
            self._loss = numbers.loss

    def _judge_gradients(self, request: UpdateRequest, numbers: UpdateNumbers, position: int) -> bool:
        """Act on what was read before an update, and return whether it goes ahead as a healthy one does."""
        found: DamagedTensors = {}
        has_bad_gradients = has_bad_loss = False
        loss_is_finite = self._client.returns_loss or math.isfinite(numbers.loss or 0.0)
        if not (numbers.gradients_are_finite and loss_is_finite):  # a sum can overflow, so make sure
            gradients = damage.in_gradients(self.training, request.gradients)
            losses = {} if self._client.returns_loss else damage.in_losses(request.losses)
            found = gradients | losses
            has_bad_gradients, has_bad_loss = on_any(self._group, bool(gradients), bool(losses))
        if found and not self._measures and len(self.training.optimizers) > 1:
            self._measures.append(Measure(position))  # so that the history knows whose it is

        if (has_bad_gradients or has_bad_loss) and self._stops_at_once:
            self._stop(found, request.optimizer)
            return False
        self._losses.drop()
        if has_bad_gradients:
            self._meet_bad_gradients(found, request.optimizer)
            return False
        if self._doubt is not None and numbers.others_are_finite:
            self._survive(self._doubt.found | found, Survival.HANDLED)
        elif has_bad_loss:
            self._survive(found, Survival.LOSS_ALONE)
        if not numbers.others_are_finite and (others := damage.in_gradients(self.training, request.other_gradients)):
            self._doubt = self._doubt or _Doubt(others)
        return True

    def _meet_bad_gradients(self, found: DamagedTensors, optimizer: Optimizer) -> None:
        """Stop the update if it is sure to spoil the weights. Otherwise let it run, with a copy to go back to."""
        if self._options.on_fault == "warn":
            self._survive(found, Survival.WARNED, is_fatal=optimizers.passes_bad_gradients_on(optimizer))
        elif optimizers.passes_bad_gradients_on(optimizer):
            self._stop(found, optimizer)
        else:
            self._doubt = _Doubt(found, WeightSnapshot((), [optimizer], on_host=True))

    def _let_update_run(
        self, request: UpdateRequest, numbers: UpdateNumbers, position: int, *, is_certain: bool, is_repeat: bool
    ) -> None:
        optimizer = request.optimizer
        if not is_repeat:  # the further points of LBFGS lie along a line search, and are no steps of the history
            measure = Measure(
                optimizer=position,
                loss=None if self._waits_for_returned_loss() else numbers.loss,
                norm=numbers.unclipped_norm,
                lr=numbers.rates[0] if numbers.rates else None,
                parameters=request.parameters,
                squares=numbers.squares,
            )
            self._measures.append(measure)
            if self._screen is not None and self._screen(measure):
                self._left_out = True
                self._drop_gradients(optimizer)
                return
        settings = {}
        if not is_certain:
            settings = optimizers.odd_settings(optimizer) or {"lr": sum(numbers.rates)}
            is_first = self._snapshot is None and not self._updates
            if is_first and self._options.on_fault != "warn" and optimizers.is_dangerous(optimizer, numbers.rates):
                self._snapshot = WeightSnapshot((), self.training.optimizers, on_host=True)
        is_certain = is_certain and numbers.norm < optimizers.LARGE
        self._updates.append(AppliedUpdate(optimizer, request.parameters, numbers.norm, is_certain, settings))

    def _after_update(self) -> None:
        if self._doubt is not None and self._doubt.weights is not None:
            self.look_at_weights()
            if self._doubt is not None:
                self._survive(self._doubt.found, Survival.HANDLED)
        elif self.plan.is_learning and self._updates:
            self._sizes_after_update = squares_of(self.plan.index.parameters)

    def _waits_for_returned_loss(self) -> bool:
        """Tell whether the history is to have the loss that the step returns.

        That comes too late to leave an update out by, and with ranks it would cost a second collective.
        """
        return self._client.returns_loss and self._options.on_spike != "skip" and self._group is None

    # What the loop does by hand

    def _before_backward(self, event: Backward) -> None:
        self._losses.add(event.losses)
        if self.training.scaler is not None:
            self._slopes = self._slopes or Slopes()
            for loss in event.losses:
                self._slopes.add(loss)

    def doubt_loss(self, loss: Tensor) -> None:
        self._doubt = self._doubt or _Doubt(damage.in_losses([loss]))

    def _after_backward(self, event: Backward, result: Any) -> None:
        self._has_backward = self._is_unread = True
        self._has_forward_since_backward = False
        self._read_since_backward.clear()
        self._clippings = []
        self._latest = None
        has_no_update_to_stop = not self.training.optimizers and self.training.scaler is None
        if has_no_update_to_stop and self._group is None:
            self._read_for_update_by_hand(event, result)

    def _read_for_update_by_hand(self, event: Backward, result: Any) -> None:
        """Read the gradients of a loop that has no optimizer. It may use them at any time from now on."""
        if event.accumulates:
            pairs = [(p, p.grad) for p in self.plan.index.parameters if p.grad is not None]
        else:
            pairs = [(p, g) for p, g in zip(event.inputs, result, strict=False) if g is not None]
        gradients = [gradient for _, gradient in pairs]
        squares = squares_of(gradients)
        self._is_unread = False
        self._measures[:] = [Measure(0, None, math.sqrt(sum(squares)), None, [p for p, _ in pairs], squares)]
        found = {} if math.isfinite(sum(squares)) else damage.in_gradients(self.training, gradients)

        self.look_at_weights()
        if self.stopped or (found and self._stops_at_once):
            self._stop_by_hand(found, gradients)
        elif found and self._options.on_fault == "warn":
            self._survive(found, Survival.WARNED)
        elif found and self._doubt is None:
            self._doubt = _Doubt(found, self._copy_of_trained_weights(), is_in_grad=event.accumulates)
            self._losses.drop()
        elif not found and self._doubt is not None:
            self._survive(self._doubt.found, Survival.HANDLED)

    def _read_unused_gradients(self, *, may_reach_weights: bool) -> None:
        """Read the gradients that the loop is about to clear, to overwrite, or to step along as SAM does."""
        if self.stopped or self.training.scaler is not None:  # under a scaler, bad gradients are routine
            return
        if self._is_unread:
            gradients = gradients_of(self.plan.index.parameters)
            if may_hold_non_finite(gradients + self._losses.unread):
                found = damage.in_gradients(self.training, gradients) | damage.in_losses(self._losses.unread)
                if found and self._stops_at_once and (may_reach_weights or self._client.is_strict):
                    return self._stop_by_hand(found, gradients)
                if found:
                    self._doubt = self._doubt or _Doubt(found)
                    self._losses.drop()
            self._is_unread = False
            self._read_since_backward.update(map(id, self.training.optimizers))
        if may_reach_weights and self._doubt is not None and self._doubt.weights is None:
            if self._options.on_fault == "warn":
                return self._survive(self._doubt.found, Survival.WARNED)
            self._doubt.weights = self._copy_of_trained_weights()
        return None

    def _before_forward(self) -> None:
        """End a doubt if the bad gradients are gone, or if the update that could have used them has passed.

        Only the first forward pass after a backward pass will do. After that, DDP would take a replay's backward pass
        for the one that it waits for.
        """
        is_first, self._has_forward_since_backward = not self._has_forward_since_backward, True
        if self._doubt is None:
            return
        self.look_at_weights()
        if self._doubt is None or not is_first:
            return
        index = self.plan.index
        unowned = set(map(id, index.unowned)) if self.training.optimizers else set()
        waiting = gradients_of(p for p in index.parameters if id(p) not in unowned)
        if not self._doubt.is_in_grad or not damage.in_gradients(self.training, waiting):
            self._survive(self._doubt.found, Survival.HANDLED)
        elif self._updates:
            self._survive(self._doubt.found, Survival.UNUSED)

    def conclude(self) -> None:
        """End any doubt, since the loop is over."""
        if not self._stops_at_once:
            self._read_unused_gradients(may_reach_weights=False)
        self.look_at_weights()
        if self._doubt is not None:
            self._survive(self._doubt.found, Survival.UNUSED if self._doubt.weights is None else Survival.HANDLED)

    def look_at_weights(self) -> None:
        """If the script has been left to use bad gradients, see whether they have reached the weights."""
        doubt = self._doubt
        if doubt is None or doubt.weights is None:
            return
        spoilt = damage.in_parameters(self.training, self._on_purpose)
        is_spoilt = any(each.name not in self._on_purpose.at_first for each in spoilt)
        if on_any(self._group, is_spoilt)[0]:
            doubt.weights.restore()
            self._stop(doubt.found, None)

    def _copy_of_trained_weights(self) -> WeightSnapshot:
        """Copy what the loop may update by hand. It will have gone on to its next batch, so the step is kept too."""
        self._source_of_fault = self.source.rerun()
        trained = [parameter for parameter in self.plan.index.parameters if parameter.requires_grad]
        return WeightSnapshot(trained, (), on_host=True)

    # Stopping, and going on

    def _stop(self, found: DamagedTensors, optimizer: Optimizer | None) -> None:
        self._damaged = found | self._damaged
        self._doubt = None
        self.stopped = True
        if optimizer is None:
            self._meet("stop")
        self._drop_gradients(optimizer)

    def _stop_by_hand(self, found: DamagedTensors, gradients: list[Tensor]) -> None:
        """Stop a step whose gradients the loop goes on to use itself. It would fail on None, so they become zeros."""
        if not self.stopped and self._client.on_stop is None and not self._client.relays_events:
            self._snapshot = self._snapshot or WeightSnapshot(self.plan.index.parameters, ())  # for its weight decay
        self._damaged = found | self._damaged
        self.stopped = True
        self._dropped.drop(self.plan.index, are_static=True)
        self._dropped.also_zero(gradients)
        if self._client.on_stop is None:
            self._dropped.put_back()
        self._meet("stop")

    def _drop_gradients(self, optimizer: Optimizer | None) -> None:
        index = self.plan.index
        if optimizer is not None and self._may_reduce_by_itself(optimizer):
            for parameter in index.parameters:
                if parameter.grad is not None:
                    parameter.grad = zeroed(parameter.grad)
            trained = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
            self._updates.append(AppliedUpdate(optimizer, trained, 0.0, False, {}))
            return
        # With no backward pass in the step, the gradients were written by the replay of a CUDA graph.
        self._dropped.drop(index, are_static=self.plan.keeps_gradients or not self._has_backward)

    def _may_reduce_by_itself(self, optimizer: Optimizer) -> bool:
        """Tell whether other ranks may be waiting inside this update, as they do in nanochat's optimizers.

        This rank must then take part, so it gives zeros in the place of its bad gradients.
        """
        is_alone = self._group is None and _ranks.world_size() > 1
        return is_alone and self._client.on_stop is None and not is_torchs_own(optimizer)

    def give_gradients_back(self) -> None:
        """Once no update can follow, give zeros to a loop that cannot do without its gradients."""
        self._dropped.put_back()

    def _survive(self, found: DamagedTensors, how: Survival, *, is_fatal: bool = False) -> None:
        weights = None if self._doubt is None else self._doubt.weights
        self._doubt = None
        self._has_warned |= how is Survival.WARNED
        fault = Fault(tuple(found), survival=how, is_fatal=is_fatal)
        self.survived = Survived(self._record(fault, dict.fromkeys(found), self._group), weights)
        self._loss = self._source_of_fault = None

    # Other ranks, under a watch

    def _shared_numbers(self) -> Tensor | None:
        peers = self._client.peers
        return None if peers is None or self._group is not None else peers.shared_numbers()

    def _is_worth_meeting(self, optimizer: Optimizer, numbers: UpdateNumbers) -> bool:
        """Tell whether the other ranks have seen trouble too, so that they will be looking for this one."""
        if self._client.peers is None or self._group is not None or numbers.has_overflowed:
            return False
        if numbers.shared is not None:
            return self._shows_trouble(numbers.shared)
        if numbers.gradients_are_finite or self._options.on_fault == "warn":
            return False
        return self._stops_at_once or optimizers.passes_bad_gradients_on(optimizer)

    def _shows_trouble(self, shared: Shared) -> bool:
        gradients = shared.gradients if self.training.scaler is None else 0.0  # which may overflow on one rank alone
        return not math.isfinite(shared.loss + gradients + shared.buffers)

    def _meet(self, point: str) -> bool:
        """Try to bring the ranks together for the rest of the step, and return whether they are."""
        if self._client.peers is not None and self._group is None:
            self._group = self._client.peers.meet(point)
        return self._group is not None

    def _meet_for_replays(self, point: str) -> Group | None:
        """Give the ranks that replay together. Those that share no numbers know nothing of each other's faults."""
        peers = self._client.peers
        if peers is not None and peers.is_sharing:
            self._meet(point)
        return self._group

    # The end

    def abort(self, error: BaseException, *, has_device: bool) -> StepRecord:
        """End a step that raised. No other rank is asked: they may be fine, and in the middle of the step."""
        found = damage.in_gradients(self.training, gradients_of(self.plan.index.parameters)) if has_device else {}
        return self._record(Fault(tuple(found), error=error), self._damaged, None)._replace(meet=_alone)

    def close(self, result: Any) -> StepRecord:
        """Read what the step has left behind, as far as that was not read before its update."""
        items = self._results.items(result)
        if self._reached and self._results.metrics:
            items = [item for item in items if item[0] not in self._results.metrics]
        request = self._end_request(items)
        group = None if self._is_settled() else self._group
        numbers = readings.at_end(request, group)
        if numbers.shared is not None and self._shows_trouble(numbers.shared) and self._meet("end"):
            group = self._group
            numbers = readings.at_end(request, group)
        self._note_end(numbers, group)

        overflowed = self._overflowed
        if numbers.scales:
            self._scale, scale_now = numbers.scales
            overflowed |= scale_now < self._scale
        accumulated = bool(request.gradients and self.training.optimizers and not self._updates)
        is_large = not numbers.all_weights < optimizers.LARGE**2
        if self._has_warned or (numbers.are_finite and not (self.stopped or overflowed or is_large)):
            if self._sizes_after_update not in (None, numbers.weights):
                self.plan.writes_after_update = True
            return self._record(Healthy(accumulated), {}, group, numbers.largest)

        found = self._find_damage(request, items, overflowed)
        if self.training.scaler is not None and not self.stopped:
            overflowed |= any(each.kind == "gradient" for each in found)
        trains = overflowed or self._reached > 0 or self._has_backward
        results = [each for each in found if each.kind == "result"]
        facts = judge.Facts(
            damage=found,
            roles={each: self._results.role(each, items, overflowed) if trains else "loss" for each in results},
            stopped=self.stopped,
            overflowed=overflowed,
            accumulated=accumulated,
            scale=self._scale,
            is_strict=self._client.is_strict,
        )
        verdict = judge.verdict_of(facts, judge.Claims(*on_any(group, *judge.claims_of(facts))))
        if isinstance(verdict, Healthy):
            self.plan.find_masks()
        found = {each: found.get(each) for each in getattr(verdict, "damage", ())}
        return self._record(verdict, found, group, numbers.largest)

    def _is_settled(self) -> bool:
        """Tell whether all ranks found the latest update healthy, and said that they would have nothing to add."""
        latest = self._latest
        if latest is None or self.stopped or latest.any_expects_more or latest.has_overflowed:
            return False
        return latest.buffers_are_finite and latest.norm < optimizers.LARGE and math.isfinite(latest.loss or 0.0)

    def _end_request(self, items: Items) -> EndRequest:
        plan, training = self.plan, self.training
        items = [(name, self._losses.value_of(leaf)) for name, leaf in items]
        gradients = [] if self.stopped else self._unread_gradients()
        plan.reads_result = bool(gradients) or any(isinstance(leaf, Tensor) for _, leaf in items)

        weights, state = [], []
        if self._reads_weights():
            weights = plan.index.parameters if plan.index.is_current() else training.index().parameters
        if plan.is_thorough or self._may_have_spoilt_state():
            state = damage.state_tensors(self._on_purpose.optimizers(training))
        has_read_buffers = self._latest is not None and self._latest.buffers_are_finite
        scales: list[Any] = []
        if training.scaler is not None and self.start.scaler and len(self._updates) < len(training.optimizers):
            scales = [_torch.scale_in(self.start.scaler), _torch.scale_in(vars(training.scaler))]
        return EndRequest(
            items=items,
            gradients=gradients,
            losses=self._losses.unread,
            buffers=[] if has_read_buffers and plan.index.is_on_accelerator else plan.buffers(),
            weights=weights,
            state=state,
            scales=scales,
            has_trained=self._has_backward,
            shared=None if self._reached else self._shared_numbers(),
        )

    def _unread_gradients(self) -> list[Tensor]:
        """List the gradients of this step that no reading has covered."""
        if not self._has_backward:
            return []
        index, parameters = self.plan.index, []
        # A watch cannot tell what the script does with gradients that are no optimizer's.
        if index.unowned and (self._stops_at_once or self._is_unread):
            untouched = {id(mark.parameter) for mark in self._old_gradients if mark.is_current()}
            parameters = [parameter for parameter in index.unowned if id(parameter) not in untouched]
        for optimizer in self.training.optimizers:
            if id(optimizer) not in self._read_since_backward:
                parameters += parameters_of(optimizer)
        unreduced = [] if self._updates else index.unreduced_gradients()
        return gradients_of(parameters) + unreduced

    def _reads_weights(self) -> bool:
        plan = self.plan
        if plan.is_thorough or plan.writes_after_update or self._snapshot or not self.training.optimizers:
            return True
        for update in self._updates:
            if plan.is_learning or not update.norm < optimizers.LARGE:
                return True
            if not update.is_certain and self._reads_after_uncertain_updates():
                return True
        return False

    def _may_have_spoilt_state(self) -> bool:
        for update in self._updates:
            if update.is_certain or optimizers.stays_in_range(update.optimizer, update.parameters, update.norm):
                continue
            if self._reads_after_uncertain_updates() or self._snapshot or not update.norm < optimizers.LARGE:
                return True
        return False

    def _reads_after_uncertain_updates(self) -> bool:
        """Tell whether to read the weights after each update that might have spoilt them.

        On an accelerator that is a second wait in each step. Weights that are spoilt show in the next step's gradients
        anyway, so it is worth it only where a copy of them is about to be taken for a good one.
        """
        return not self.plan.index.is_on_accelerator or self._options.rollback is not None

    def _note_end(self, numbers: EndNumbers, group: Group | None) -> None:
        """Give the step its loss, and its last measure too, unless that has one or only this rank knows it."""
        self._losses.note_values(numbers.own_losses)
        if not self._measures and numbers.has_trained:
            self._measures.append(Measure(0 if len(self.training.optimizers) < 2 else -1))
        agreed = numbers.loss
        if self._client.returns_loss:
            is_known_to_all = group is not None or self._group is None
            agreed = numbers.returned if is_known_to_all else None
        if agreed is not None and not self._client.returns_loss:
            self._loss = agreed
        elif self._loss is None:
            self._loss = numbers.own_returned if agreed is None else agreed
        if self._measures and self._measures[-1].loss is None and agreed is not None:
            self._measures[-1] = self._measures[-1]._replace(loss=agreed)

    def _find_damage(self, request: EndRequest, items: Items, overflowed: bool) -> DamagedTensors:
        training, on_purpose = self.training, self._on_purpose
        found = self._damaged | damage.in_gradients(training, request.gradients)
        if not self._client.returns_loss or (training.scaler is not None and (overflowed or found)):
            found |= damage.in_losses(request.losses)
        found |= damage.in_result(items)
        found |= damage.in_buffers(training, self.start, on_purpose)
        found |= damage.in_parameters(training, on_purpose)
        if self._updates or self.plan.is_thorough:
            found |= damage.in_optimizer_state(training, on_purpose)
        if not self.stopped:
            on_purpose.excuse(found)
        return found

    def _record(self, verdict: Verdict, found: DamagedTensors, group: Group | None, largest: float = 0.0) -> StepRecord:
        if self.start.parameters:
            self.start.release({id(parameter) for update in self._updates for parameter in update.parameters})
        self._damaged = {}  # a replay needs their memory
        return StepRecord(
            training=self.training,
            number=self.number,
            source=self._source_of_fault or CachedSource(self.source),
            results=self._results,
            on_purpose=self._on_purpose,
            start=self.start,
            snapshot=self._snapshot,
            gradients=self._first_gradients,
            group=group,
            meet=self._meet_for_replays,
            updates=self._updates[:],
            has_backward=self._has_backward,
            reached=self._reached,
            loss=self._loss,
            backward_loss=self._losses.largest,
            slopes=self._slopes,
            scale=self._scale,
            verdict=verdict,
            damaged=found,
            measures=self._measures[:],
            left_out=self._left_out,
            largest=largest,
        )


def _alone(point: str) -> None:
    """Stand for the meeting of ranks in a step that has raised, and so can wait for none."""
