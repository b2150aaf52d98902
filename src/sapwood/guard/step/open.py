"""One guarded step, from what is kept when it begins to the verdict when it ends.

A healthy step is read once, just before its update. If the gradients are bad there, a strict guard stops the update. A
watch stops it only if the run would be lost, and otherwise holds a `Doubt`, since many scripts deal with a NaN by
themselves. `updating.py` and `ending.py` say what is read, and `gradients.py` keeps gradients from a stopped update.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood._finite.reading import may_hold_non_finite, squares_of
from sapwood._loop.events import Backward, Clip, Event, Forward, Update, Write, ZeroGrad
from sapwood._loop.index import gradients_of
from sapwood._ranks import Group, on_any
from sapwood.guard.options import Options
from sapwood.guard.step import damage, ending, judge, optimizers, readings, updating
from sapwood.guard.step.client import Client
from sapwood.guard.step.company import Company, shows_trouble
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.doubt import Doubt
from sapwood.guard.step.gradients import DroppedGradients
from sapwood.guard.step.inputs import CachedSource, Source
from sapwood.guard.step.losses import Losses
from sapwood.guard.step.progress import GradientMark, Progress, Subject
from sapwood.guard.step.readings import Clipping, EndNumbers, UpdateNumbers, UpdateRequest
from sapwood.guard.step.record import AppliedUpdate, Measure, StepRecord
from sapwood.guard.step.results import Results
from sapwood.guard.step.slopes import Slopes
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.guard.step.verdict import Fault, Healthy, Survival, Verdict


class Survived(NamedTuple):
    """A fault that the step goes on from. `weights` are those on which it came, if they may have changed since."""

    record: StepRecord
    weights: WeightSnapshot | None


class OpenStep:
    """Hears the events of one step, and alone changes what is known of it.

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
        self.number = number
        self.survived: Survived | None = None
        self.written: list[Tensor] = []
        """While the plan learns: the parameters that the step itself had changed before their update."""
        self.source, self._client, self._options = source, client, options
        self._results, self._screen = results, screen
        self._stops_at_once = options.stops_at_once(is_strict=client.is_strict)
        self._doubt: Doubt | None = None
        self._dropped: DroppedGradients | None = None
        self._has_forward_since_backward = False
        plan = subject.plan
        start = StartState(subject.training, plan.index, plan.kept(), plan.budget)
        self._progress = Progress(start, Losses(keeps_originals=options.every_op))
        self._take_up(subject)

    def include(self, subject: Subject) -> None:
        """Go on with the models, optimizers and scaler that the loop has shown since the step began."""
        plan = subject.plan
        self._progress.start.include(subject.training, plan.index, plan.kept(), plan.budget)
        self._take_up(subject)

    def _take_up(self, subject: Subject) -> None:
        self._subject, self.training, self.plan = subject, subject.training, subject.plan
        progress, index, peers = self._progress, subject.plan.index, self._client.peers
        self._company = Company(self.training.group(index) if peers is None else None, peers)
        # The loss that a step returns comes too late to leave an update out by, and would cost ranks a collective.
        is_alone = self._company.group is None
        self._waits_for_result = self._client.returns_loss and is_alone and self._options.on_spike != "skip"
        # On an accelerator, reading the weights after an update is a second wait in each step. Spoilt ones show in the
        # next gradients anyway, so it is worth it only where a copy of them may be taken for a good one.
        self._doubts_updates = not index.is_on_accelerator or self._options.rollback is not None
        if not progress.has_backward:
            may_stand_idle = index.parameters if len(self.training.optimizers) > 1 else index.unowned
            progress.old_gradients = [GradientMark(p, p.grad) for p in may_stand_idle if p.grad is not None]
        if self._options.snapshot or index.has_lbfgs:
            if progress.snapshot is None:
                progress.first_gradients = [
                    (p, p.grad.detach().clone()) for p in index.parameters if p.grad is not None
                ]
            progress.snapshot = None  # before the next is taken, so that there are never two
            progress.snapshot = WeightSnapshot(index.parameters, self.training.optimizers)

    # What the driver asks

    @property
    def stopped(self) -> bool:
        return self._progress.stopped

    @property
    def has_doubt(self) -> bool:
        return self._doubt is not None

    @property
    def has_losses(self) -> bool:
        return bool(self._progress.losses.unread)

    @property
    def group(self) -> Group | None:
        return self._company.group

    def take_survived(self) -> Survived | None:
        survived, self.survived = self.survived, None
        return survived

    def name_loss(self, loss: Tensor) -> None:
        if self._progress.has_backward:  # otherwise the step has left its batch out, and no update will use the loss
            self._progress.losses.add([loss])

    def is_finite_so_far(self) -> bool:
        """Read the gradients and losses that have been accumulated."""
        index = self.plan.index
        tensors = gradients_of(index.parameters) + index.unreduced_gradients() + self._progress.losses.unread
        return self._doubt is None and not may_hold_non_finite(tensors)

    def numbers_to_share(self, device: torch.device) -> Tensor:
        gradients = gradients_of(self.plan.index.parameters)
        return readings.to_share(self._progress.losses.unread, gradients, self.plan.buffers(), device)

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
        progress = self._progress
        if type(event) is Backward and event.trains:
            self._after_backward(event, result)
        elif type(event) is Update and event.optimizer is not None:
            self._after_update()
        elif type(event) is Clip and event.by == "L2 norm" and (norm := event.norm(result)) is not None:
            progress.clippings.append(Clipping(set(map(id, event.parameters)), norm.detach()))
        elif type(event) is ZeroGrad and progress.losses.unread and not gradients_of(self.plan.index.parameters):
            progress.losses.drop()  # no update will use them

    def _before_backward(self, event: Backward) -> None:
        progress, has_scaler = self._progress, self.training.scaler is not None
        # On an accelerator the loss is read with the gradients, so that the one which is returned costs no wait.
        is_read_early = has_scaler or not self._waits_for_result or self.plan.index.is_on_accelerator
        if is_read_early and not self._client.names_loss:
            progress.losses.add(event.losses)
        if has_scaler:
            progress.slopes = progress.slopes or Slopes()
            for loss in event.losses:
                progress.slopes.add(loss)

    def _after_backward(self, event: Backward, result: Any) -> None:
        progress = self._progress
        progress.has_backward = progress.is_unread = True
        progress.read_optimizers.clear()
        progress.clippings.clear()
        progress.latest = None
        self._has_forward_since_backward = False
        has_no_update_to_stop = not self.training.optimizers and self.training.scaler is None
        if has_no_update_to_stop and self._company.group is None:
            self._read_for_update_by_hand(event, result)

    # An optimizer's update

    def _before_update(self, event: Update) -> None:
        progress, optimizer = self._progress, event.optimizer
        if optimizer is None:  # it was made by hand, and is over
            self.look_at_weights()
            return
        own = list(self.training.optimizers)
        if optimizer not in own or event.outer in own:
            return
        if self._doubt is not None and self._doubt.weights is not None:
            if event.is_repeat:  # LBFGS goes on from a bad point, and may yet step back
                return
            self.look_at_weights()
        if progress.stopped or progress.left_out:  # the step has caught `Stop`, or that was not raised
            self._drop_gradients(optimizer)
            return

        request = updating.request(
            self._subject,
            progress,
            self._company,
            optimizer,
            event.parameters,
            own,
            doubts_updates=self._doubts_updates,
            is_eager=self._stops_at_once,
        )
        if self.plan.is_learning and not event.is_repeat:
            self._learn_before_update(request)
        numbers = self._read_before_update(request, own)
        if numbers.has_overflowed:
            progress.overflowed = True
            return
        progress.reached += 1
        position = own.index(optimizer)
        if self._judge_gradients(request, numbers, position) and request.parameters:
            self._let_update_run(request, numbers, position, is_repeat=event.is_repeat)

    def _learn_before_update(self, request: UpdateRequest) -> None:
        """Drop the copies of trained parameters that the step has not written to: an update is a run's peak."""
        start, trained = self._progress.start, set(map(id, request.parameters))
        self.plan.note_update(request.gradients)
        self.written += [p for p, saved in start.parameters if id(p) in trained and not p.equal(saved)]
        start.release(trained - set(map(id, self.written)))

    def _read_before_update(self, request: UpdateRequest, own: list[Optimizer]) -> UpdateNumbers:
        progress, company = self._progress, self._company
        numbers = readings.before_update(request, company.group)
        if company.may_meet and self._others_will_meet(request.optimizer, numbers) and company.meet("update"):
            numbers = readings.before_update(request._replace(buffers=self.plan.buffers()), company.group)
        progress.latest, progress.scale = numbers, numbers.scale
        progress.read_optimizers.add(id(request.optimizer))
        if request.other_gradients:
            progress.read_optimizers.update(map(id, own))
        progress.is_unread = False
        if numbers.own_losses:
            progress.losses.note_values(numbers.own_losses)
        if numbers.loss is not None and not self._waits_for_result:
            progress.loss = numbers.loss
        return numbers

    def _others_will_meet(self, optimizer: Optimizer, numbers: UpdateNumbers) -> bool:
        """Tell whether the other ranks have seen trouble too, so that they will be looking for this one."""
        if numbers.has_overflowed:
            return False
        if numbers.shared is not None:
            return shows_trouble(numbers.shared, has_scaler=self.training.scaler is not None)
        if numbers.gradients_are_finite or self._options.on_fault == "warn":
            return False
        return self._stops_at_once or optimizers.passes_bad_gradients_on(optimizer)

    def _judge_gradients(self, request: UpdateRequest, numbers: UpdateNumbers, position: int) -> bool:
        """Act on what was read before an update, and return whether it goes ahead as a healthy one does."""
        progress, found = self._progress, {}
        has_bad_gradients = has_bad_loss = False
        loss_is_finite = self._client.returns_loss or math.isfinite(numbers.loss or 0.0)
        if not (numbers.gradients_are_finite and loss_is_finite):  # a sum can overflow, so make sure
            gradients = damage.in_gradients(self.training, request.gradients)
            losses = {} if self._client.returns_loss else damage.in_losses(request.losses)
            found = gradients | losses
            has_bad_gradients, has_bad_loss = on_any(self._company.group, bool(gradients), bool(losses))
        if (has_bad_gradients or has_bad_loss) and not progress.measures and len(self.training.optimizers) > 1:
            progress.measures.append(Measure(position))  # so that the history knows whose it is

        if (has_bad_gradients or has_bad_loss) and self._stops_at_once:
            self._stop(found, request.optimizer)
            return False
        progress.losses.drop()
        if has_bad_gradients:
            self._meet_bad_gradients(found, request.optimizer)
            return False
        if self._doubt is not None and numbers.others_are_finite:
            self._survive(self._doubt.found | found, Survival.HANDLED)
        elif has_bad_loss:
            self._survive(found, Survival.LOSS_ALONE)
        if not numbers.others_are_finite and (others := damage.in_gradients(self.training, request.other_gradients)):
            self._doubt = self._doubt or Doubt(others, self.training)
        return True

    def _meet_bad_gradients(self, found: DamagedTensors, optimizer: Optimizer) -> None:
        """Stop the update if it is sure to spoil the weights. Otherwise let it run, with a copy to go back to."""
        is_fatal = optimizers.passes_bad_gradients_on(optimizer)
        if self._options.on_fault == "warn":
            self._survive(found, Survival.WARNED, is_fatal=is_fatal)
        elif is_fatal:
            self._stop(found, optimizer)
        else:
            self._doubt = Doubt(found, self.training)
            self._doubt.copy_weights_of(optimizer)

    def _let_update_run(
        self, request: UpdateRequest, numbers: UpdateNumbers, position: int, *, is_repeat: bool
    ) -> None:
        progress, optimizer = self._progress, request.optimizer
        if not is_repeat:  # the further points of LBFGS lie along a line search, and are no steps of the history
            measure = Measure(
                optimizer=position,
                loss=None if self._waits_for_result else numbers.loss,
                norm=numbers.unclipped_norm,
                lr=numbers.rates[0] if numbers.rates else None,
                parameters=request.parameters,
                squares=numbers.squares,
                rates=numbers.rates,
            )
            progress.measures.append(measure)
            if self._screen is not None and self._screen(measure):
                progress.left_out = True
                self._drop_gradients(optimizer)
                return
        settings = {}
        if not request.is_certain:
            settings = optimizers.odd_settings(optimizer) or {"lr": sum(numbers.rates)}
            may_undo = progress.snapshot is None and not progress.updates and self._options.on_fault != "warn"
            if may_undo and optimizers.is_dangerous(optimizer, numbers.rates):
                progress.snapshot = WeightSnapshot((), self.training.optimizers, on_host=True)
        is_certain = request.is_certain and numbers.norm < optimizers.LARGE
        progress.updates.append(AppliedUpdate(optimizer, request.parameters, numbers.norm, is_certain, settings))

    def _after_update(self) -> None:
        if self._doubt is not None and self._doubt.weights is not None:
            self.look_at_weights()
            if self._doubt is not None:
                self._survive(self._doubt.found, Survival.HANDLED)
        elif self.plan.is_learning and self._progress.updates:
            self._progress.sizes_after_update = squares_of(self.plan.index.parameters)

    # Doubts

    def _read_for_update_by_hand(self, event: Backward, result: Any) -> None:
        """Read the gradients of a loop that has no optimizer. It may use them at any time from now on."""
        progress = self._progress
        if event.accumulates:
            pairs = [(p, p.grad) for p in self.plan.index.parameters if p.grad is not None]
        else:
            pairs = [(p, gradient) for p, gradient in zip(event.inputs, result, strict=False) if gradient is not None]
        gradients = [gradient for _, gradient in pairs]
        squares = squares_of(gradients)
        norm = math.sqrt(sum(squares))
        progress.is_unread = False
        progress.measures[:] = [Measure(0, norm=norm, parameters=[p for p, _ in pairs], squares=squares)]
        found = {} if math.isfinite(norm) else damage.in_gradients(self.training, gradients)

        self.look_at_weights()
        if progress.stopped or (found and self._stops_at_once):
            self._stop_by_hand(found, gradients)
        elif found and self._options.on_fault == "warn":
            self._survive(found, Survival.WARNED)
        elif found and self._doubt is None:
            self._doubt = Doubt(found, self.training, is_in_grad=event.accumulates)
            self._doubt.copy_trained_weights(self.plan.index, self.source)
            progress.losses.drop()
        elif not found and self._doubt is not None:
            self._survive(self._doubt.found, Survival.HANDLED)

    def _read_unused_gradients(self, *, may_reach_weights: bool) -> None:
        """Read the gradients that the loop is about to clear, to overwrite, or to step along as SAM does."""
        progress = self._progress
        if progress.stopped or self.training.scaler is not None:  # under a scaler, bad gradients are routine
            return
        if progress.is_unread:
            progress.is_unread = False
            progress.read_optimizers.update(map(id, self.training.optimizers))
            gradients, losses = progress.new_gradients(self.plan.index.parameters), progress.losses.unread
            found = {}
            if may_hold_non_finite(gradients + losses):
                found = damage.in_gradients(self.training, gradients) | damage.in_losses(losses)
            if found and self._stops_at_once and (may_reach_weights or self._client.is_strict):
                self._stop_by_hand(found, gradients)
            elif found:
                self._doubt = self._doubt or Doubt(found, self.training)
                progress.losses.drop()
        if may_reach_weights and self._doubt is not None and self._doubt.weights is None:
            if self._options.on_fault == "warn":
                self._survive(self._doubt.found, Survival.WARNED)
            else:
                self._doubt.copy_trained_weights(self.plan.index, self.source)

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
        if (survival := self._doubt.survival(self._subject, self._progress)) is not None:
            self._survive(self._doubt.found, survival)

    def conclude(self) -> None:
        """End any doubt, since the loop is over."""
        if not self._stops_at_once:
            self._read_unused_gradients(may_reach_weights=False)
        self.look_at_weights()
        if self._doubt is not None:
            self._survive(self._doubt.found, Survival.UNUSED)

    def look_at_weights(self) -> None:
        """If the script has been left to use bad gradients, see whether they have reached the weights."""
        doubt = self._doubt
        if doubt is not None and doubt.restore_if_spoilt(self._subject, self._company.group):
            self.source = doubt.source or self.source
            self._company.meet("stop")
            self._stop(doubt.found, None)

    def _survive(self, found: DamagedTensors, how: Survival, *, is_fatal: bool = False) -> None:
        doubt, self._doubt = self._doubt or Doubt(found, self.training), None
        fault = Fault(tuple(found), survival=how, is_fatal=is_fatal)
        record = self._record(fault, dict.fromkeys(found), self._company.group)
        if doubt.source is not None:
            record = record._replace(source=doubt.source)
        self.survived = Survived(record, doubt.weights)
        self._progress.has_warned |= how is Survival.WARNED
        self._progress.loss = None

    # Stopping

    def _stop(self, found: DamagedTensors, optimizer: Optimizer | None) -> None:
        self._progress.damaged = found | self._progress.damaged
        self._progress.stopped = True
        self._doubt = None
        self._drop_gradients(optimizer)

    def _stop_by_hand(self, found: DamagedTensors, gradients: list[Tensor]) -> None:
        """Stop a step whose gradients the loop goes on to use itself."""
        progress, client = self._progress, self._client
        runs_to_its_end = client.on_stop is None and not client.relays_events
        if runs_to_its_end and progress.snapshot is None:  # its weight decay would still move the weights
            progress.snapshot = WeightSnapshot(self.plan.index.parameters, ())
        progress.damaged = found | progress.damaged
        progress.stopped = True
        self._doubt = None
        self._dropped = self._dropped or DroppedGradients(client)
        self._dropped.keep_from_the_loop(gradients, self.plan.index)
        self._company.meet("stop")

    def _drop_gradients(self, optimizer: Optimizer | None) -> None:
        # With no backward pass in the step, the gradients were written by the replay of a CUDA graph.
        are_static = self.plan.keeps_gradients or not self._progress.has_backward
        self._dropped = self._dropped or DroppedGradients(self._client)
        update = self._dropped.keep_from(optimizer, self.plan.index, self._company, are_static=are_static)
        if update is not None:
            self._progress.updates.append(update)

    def give_gradients_back(self) -> None:
        """Once no update can follow, give zeros to a loop that cannot do without its gradients."""
        if self._dropped is not None:
            self._dropped.put_back()

    # The end

    def abort(self, error: BaseException, *, has_device: bool) -> StepRecord:
        """End a step that raised. No other rank is asked: they may be fine, and in the middle of the step."""
        found = damage.in_gradients(self.training, gradients_of(self.plan.index.parameters)) if has_device else {}
        record = self._record(Fault(tuple(found), error=error), self._progress.damaged, None)
        return record._replace(meet=Company(None, None).for_replays)

    def close(self, result: Any) -> StepRecord:
        """Read what the step has left behind, as far as that was not read before its update."""
        progress, company, results = self._progress, self._company, self._results
        items = results.items(result)
        if progress.reached and results.metrics:
            items = [item for item in items if item[0] not in results.metrics]
        request = ending.request(
            self._subject,
            progress,
            progress.losses.with_known_values(items),
            None if progress.reached else company.shared_numbers(),
            doubts_updates=self._doubts_updates,
            is_eager=self._stops_at_once,
        )
        group = company.group
        if group is not None:
            self.plan.reads_result = bool(request.gradients) or any(isinstance(v, Tensor) for _, v in request.items)
            group = None if ending.is_settled(progress) else group
        numbers = readings.at_end(request, group)
        has_scaler = self.training.scaler is not None
        if numbers.shared is not None and shows_trouble(numbers.shared, has_scaler=has_scaler) and company.meet("end"):
            group = company.group
            numbers = readings.at_end(request, group)
        self._note_end(numbers, group)

        is_plain = numbers.are_finite and numbers.all_weights < optimizers.LARGE**2
        if progress.has_warned or (is_plain and not (progress.stopped or progress.overflowed)):
            if progress.sizes_after_update not in (None, numbers.weights):
                self.plan.writes_after_update = True
            healthy = Healthy(ending.has_accumulated(self._subject, progress, request))
            return self._record(healthy, {}, group, numbers.largest)

        facts, found = ending.facts(self._subject, progress, request, items, self._client, results)
        verdict = judge.verdict_of(facts, judge.Claims(*on_any(group, *judge.claims_of(facts))))
        if isinstance(verdict, Healthy):
            self.plan.find_masks()
            return self._record(verdict, {}, group, numbers.largest)
        return self._record(verdict, {each: found.get(each) for each in verdict.damage}, group, numbers.largest)

    def _note_end(self, numbers: EndNumbers, group: Group | None) -> None:
        """Give the step its loss, and its last measure too, unless that has one or only this rank knows it."""
        progress = self._progress
        if numbers.own_losses:
            progress.losses.note_values(numbers.own_losses)
        if numbers.scales:
            progress.scale, scale_now = numbers.scales
            progress.overflowed |= scale_now < progress.scale
        if not progress.measures and numbers.has_trained:
            progress.measures.append(Measure(0 if len(self.training.optimizers) < 2 else -1))

        agreed = numbers.loss
        if self._client.returns_loss:
            is_known_to_all = group is not None or self._company.group is None
            agreed = numbers.returned if is_known_to_all else None
        if agreed is not None and not self._client.returns_loss:
            progress.loss = agreed
        elif progress.loss is None:
            progress.loss = numbers.own_returned if agreed is None else agreed
        if progress.measures and progress.measures[-1].loss is None and agreed is not None:
            progress.measures[-1] = progress.measures[-1]._replace(loss=agreed)

    def _record(self, verdict: Verdict, found: DamagedTensors, group: Group | None, largest: float = 0.0) -> StepRecord:
        progress = self._progress
        progress.damaged = {}  # a replay needs their memory
        return StepRecord(
            training=self.training,
            number=self.number,
            source=CachedSource(self.source),
            results=self._results,
            on_purpose=self._subject.on_purpose,
            start=progress.start,
            snapshot=progress.snapshot,
            gradients=progress.first_gradients,
            group=group,
            meet=self._company.for_replays,
            updates=progress.updates[:],
            has_backward=progress.has_backward,
            reached=progress.reached,
            loss=progress.loss,
            backward_loss=progress.losses.largest,
            slopes=progress.slopes,
            scale=progress.scale,
            verdict=verdict,
            damaged=found,
            measures=progress.measures[:],
            left_out=progress.left_out,
            largest=largest,
        )
