"""One guarded call, from what is kept when it begins to the verdict when it ends."""

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sapwood import _torch
from sapwood._finite.reading import Numbers, Reading, squares_of
from sapwood._loop.index import GradientMark, gradients_of, parameters_of
from sapwood._loop.training import Training
from sapwood._ranks import Group, on_any
from sapwood._state.mismatch import is_torchs_own
from sapwood.guard.step import damage
from sapwood.guard.step.closures import closure_in
from sapwood.guard.step.damage import Damage, DamagedTensors
from sapwood.guard.step.discovery import is_scalar
from sapwood.guard.step.gate import UpdateGate
from sapwood.guard.step.inputs import Source
from sapwood.guard.step.measures import Measurer
from sapwood.guard.step.plan import LARGE, Plan
from sapwood.guard.step.record import StepRecord, Update
from sapwood.guard.step.results import Items, Results
from sapwood.guard.step.snapshots import StartState, WeightSnapshot
from sapwood.guard.step.verdict import Fault, Healthy, Overflow, Unclear, Verdict

_HEALTHY = Healthy()


class GuardedCall:
    """The live run of one step. `keep_weights` takes a snapshot."""

    written: Sequence[Tensor] = ()
    """In the first calls: the parameters that the step itself had changed before their update."""
    _snapshot: WeightSnapshot | None = None
    _found: Sequence[GradientMark] = ()
    _last: GradientMark | None
    _sizes_after_update: list[float] | None = None
    _largest = 0.0

    def __init__(
        self,
        training: Training,
        plan: Plan,
        results: Results,
        source: Source,
        number: int,
        *,
        keep_weights: bool,
        on_stop: Callable[[], None] | None,
        top: FrameType | None,
        watched: bool,
    ) -> None:
        self.training, self.results, self.source, self.number = training, results, source, number
        self.start = StartState(training, plan.index, plan.kept)
        self.measurer = Measurer(training, top)
        self.gate = UpdateGate(self.measurer, plan, training.group(plan.index), on_stop, watched)
        self._keep_weights = keep_weights
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._hooks: list[RemovableHandle] = []
        self._look_at(plan)

    def open(self) -> None:
        training, plan = self.training, self.gate.plan
        if plan.is_learning:
            for optimizer in training.optimizers:
                self._hooks.append(optimizer.register_step_post_hook(self._after_early_update))
                self._hooks.append(early := optimizer.register_step_pre_hook(self._before_early_update))
                # The gate may remove itself from inside an update, which only the last hook may do.
                _torch.step_pre_hooks(optimizer).move_to_end(early.id, last=False)  # type: ignore[attr-defined]
        self.gate.install()

    def watch_backward(self) -> None:
        """Have the gradients read after each backward pass, for a step that has no optimizer to stop."""
        plan = self.gate.plan
        queued: list[bool] = []

        def read() -> None:
            queued.clear()
            self.gate.after_backward()

        def hook(_: Tensor) -> None:
            if not queued:
                queued.append(True)
                _torch.after_backward(read)

        if plan.is_learning or plan.runs_backward:
            for parameter in plan.index.parameters:
                if parameter.requires_grad and parameter.is_leaf and not torch.nn.parameter.is_lazy(parameter):
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def include(self, plan: Plan) -> None:
        """Go on with the models, optimizers and scaler that have been added to the training since the call began."""
        self.start.include(plan.index, plan.kept)
        self.gate.plan, self.gate.group = plan, self.training.group(plan.index)
        self._look_at(plan)
        self.open()

    def leave(self) -> None:
        """Remove the hooks. It may be called again."""
        self.gate.remove()
        for hook in self._hooks:
            hook.remove()

    def abort(self, error: BaseException) -> StepRecord:
        """End a call that raised. No other rank is asked: they may be fine, and in the middle of the step."""
        return self._record(Fault(error=error), self.gate.damaged, None)

    def close(self, result: Any) -> StepRecord:
        """Read what the step has left behind, as far as that was not read before its update."""
        gate, measurer, plan, training = self.gate, self.measurer, self.gate.plan, self.training
        items = self.results.items(result)
        if gate.reached and self.results.metrics:
            items = [item for item in items if item[0] not in self.results.metrics]
        unread = [] if gate.stopped else self._unread_gradients()
        if not unread and self._is_over_with(items):
            return self._record(_HEALTHY, {}, None)
        group = None if measurer.is_settled and not gate.stopped else gate.group
        numbers = self._read(items, unread, group)
        measurer.note_result(numbers, plan, group, gate.group is None)
        if sizes := numbers.own.get("weights", []) + numbers.own.get("state", []):
            self._largest = math.sqrt(max(sizes))
        scale, scale_now = numbers.own.get("scaler", (measurer.scale, measurer.scale))
        measurer.scale = scale
        overflowed = gate.overflowed or bool(scale and scale_now is not None and scale_now < scale)
        accumulated = bool(unread and training.optimizers and not gate.updates)
        is_large = not numbers.total.get("weights", 0) < LARGE**2
        if numbers.are_finite and not (gate.stopped or overflowed or is_large):
            if self._sizes_after_update is not None and self._sizes_after_update != numbers.own.get("weights"):
                plan.writes_after_update = True
            return self._record(Healthy(accumulated), {}, group)

        found = gate.damaged | damage.in_gradients(training, unread)
        overflowed |= bool(training.scaler and found and not gate.stopped)
        found |= damage.in_losses(measurer.losses) | damage.in_result(items) | damage.in_buffers(training, self.start)
        found |= damage.in_parameters(training)
        if gate.updates or plan.is_thorough:
            found |= damage.in_optimizer_state(training)
        verdict = self._judge(found, items, overflowed, accumulated, group)
        if isinstance(verdict, Healthy):
            plan.find_masks()
        return self._record(verdict, found, group)

    def _is_over_with(self, items: Items) -> bool:
        """Whether the result is at most a finite loss, which is then noted, and nothing else is left to read."""
        gate, measurer = self.gate, self.measurer
        if gate.group or gate.stopped or measurer.losses or measurer.scalars or self.training.scaler or len(items) > 1:
            return False
        if not measurer.measures or gate.plan.kept or any(gate.plan.index.buffer_tables) or self._reads_weights():
            return False
        loss = items[0][1] if items else None
        if type(loss) is Tensor and loss.is_cpu and is_scalar(loss):
            loss = loss.item()
        if items and not (isinstance(loss, float) and math.isfinite(loss)):
            return False
        measurer.note_loss(loss, loss)
        return True

    def _reads_weights(self) -> bool:
        gate, plan = self.gate, self.gate.plan
        for update in gate.updates:
            if plan.is_learning or not update.is_certain:
                return True
        return plan.is_thorough or plan.writes_after_update or not self.training.optimizers or bool(self._snapshot)

    def _read(self, items: Items, unread: list[Tensor], group: Group | None) -> Numbers:
        """On an accelerator or with a `group`, what is added here costs a wait or a collective of its own."""
        gate, measurer, plan, training = self.gate, self.measurer, self.gate.plan, self.training
        reading = Reading()
        plan.reads_result = measurer.add_result(reading, items) or bool(unread)
        if unread or group:
            reading.add("gradients", unread)
        if measurer.losses or group:
            reading.add_values("loss", measurer.losses)
        if not measurer.measures or group:
            reading.add_values("trained", [bool(measurer.losses) or (bool(unread) and self._has_run_backward())])
        reading.add("buffers", [] if measurer.all_finite and plan.index.is_on_accelerator else plan.buffers())
        if (reads_weights := self._reads_weights()) or group:
            doubtful = [update for update in gate.updates if not update.is_certain]
            index = plan.index if not reads_weights or plan.index.is_current() else training.index()
            reads_state = plan.is_thorough or not all(map(_is_predictable, doubtful))
            reading.add("weights", index.parameters if reads_weights else [])
            reading.add("state", damage.state_tensors(training) if reads_state else [])
        if training.scaler and self.start.scaler and (group or len(gate.updates) < len(training.optimizers)):
            reading.add_values("scaler", [_torch.scale_in(self.start.scaler), _torch.scale_in(vars(training.scaler))])
        return reading.fetch(group)

    def _judge(
        self, found: DamagedTensors, items: Items, overflowed: bool, accumulated: bool, group: Group | None
    ) -> Verdict:
        gate = self.gate
        trains = overflowed or gate.reached > 0 or self._has_run_backward()
        roles = {d: self.results.role(d, items, overflowed) if trains else "loss" for d in found if d.kind == "result"}
        metrics = tuple(d for d, role in roles.items() if role == "metric")
        for metric in metrics:
            del found[metric]
        harmful = any(roles.get(d) != "unclear" and not (overflowed and d.kind == "gradient") for d in found)
        is_fault, overflowed, unclear, in_weights = on_any(
            group, harmful or gate.stopped, overflowed, "unclear" in roles.values(), any(d.in_weights for d in found)
        )
        if overflowed and not any(d.kind == "gradient" for d in found):
            found[Damage("gradient", "", nan=True)] = None
        if is_fault:
            return Fault(tuple(found), gate.stopped, overflowed, in_weights)
        if unclear:
            return Unclear(tuple(found), overflowed)
        return Overflow(self.measurer.scale or 1.0, tuple(found)) if overflowed else Healthy(accumulated, metrics)

    def _record(self, verdict: Verdict, found: DamagedTensors, group: Group | None) -> StepRecord:
        gate, measurer = self.gate, self.measurer
        if self.start.parameters:
            self.start.release({id(parameter) for update in gate.updates for parameter in update.parameters})
        snapshot = self._snapshot or gate.rescue
        begun = self.training, self.number, self.source, self.results, self.start, snapshot, self._gradients
        gate.damaged, measurer.losses, measurer.scalars = {}, [], []  # a replay needs their memory
        came = gate.updates, gate.reached, measurer.loss, measurer.scale
        return StepRecord(*begun, group, *came, verdict, found, measurer.measures, gate.left_out, self._largest)

    def _look_at(self, plan: Plan) -> None:
        index, optimizers = plan.index, self.training.optimizers
        if index.unowned:
            self._found = [GradientMark(p, p.grad) for p in index.unowned if p.grad is not None]
        self._last = None
        for parameter in reversed(index.parameters):
            if (gradient := parameter.grad) is not None:
                self._last = GradientMark(parameter, gradient)
                break
        if self._keep_weights or index.has_lbfgs:
            if self._snapshot is None:
                self._gradients = [(p, p.grad.detach().clone()) for p in index.parameters if p.grad is not None]
            self._snapshot = None  # before the next is taken, so that there are never two
            self._snapshot = WeightSnapshot(index.parameters, optimizers)

    def _has_run_backward(self) -> bool:
        changed = self._last is None or not self._last.is_current()
        return changed and bool(gradients_of(self.gate.plan.index.parameters))

    def _unread_gradients(self) -> list[Tensor]:
        """The gradients that no update was shown. One that was there before, and is no optimizer's, is not ours."""
        gate, index = self.gate, self.gate.plan.index
        parameters = []
        if index.unowned:
            untouched = {id(mark.parameter) for mark in self._found if mark.is_current()}
            parameters = [p for p in index.unowned if id(p) not in untouched]
        for optimizer in self.training.optimizers:
            if not (optimizer in gate.read and gate.read[optimizer].is_current()):
                parameters += parameters_of(optimizer)
        if gate.updates and not parameters:
            return []
        return gradients_of(parameters) + (index.unreduced_gradients() if not gate.updates else [])

    @_torch.uncompiled
    def _before_early_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Drop the copies of trained parameters that the step has not written to: an update is a run's peak."""
        _torch.leave_graph()
        if closure_in(args, kwargs) is None:
            trained = {id(p) for p in parameters_of(optimizer) if p.grad is not None}
            with _torch.unwatched():
                written = [p for p, saved in self.start.parameters if id(p) in trained and not p.equal(saved)]
            self.written = [*self.written, *written]
            self.start.release(trained - set(map(id, self.written)))

    @_torch.uncompiled
    def _after_early_update(self, *_: object) -> None:
        _torch.leave_graph()
        with _torch.unwatched():
            self._sizes_after_update = squares_of(self.gate.plan.index.parameters)


def _is_predictable(update: Update) -> bool:
    """Whether the state of the optimizer can overflow only through large gradients or weights, and these were not."""
    kind = type(update.optimizer)
    is_half = any(parameter.dtype is torch.float16 for parameter in update.parameters)
    return is_torchs_own(update.optimizer) and kind is not torch.optim.LBFGS and update.norm < LARGE and not is_half
