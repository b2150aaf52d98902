"""What has to be read at the end of a step, and what damage a suspicious reading stands for. It changes no step."""

import math
from typing import Any

from torch import Tensor

from sapwood import _torch
from sapwood._loop.index import parameters_of
from sapwood.guard.step import damage, judge
from sapwood.guard.step.client import Client
from sapwood.guard.step.damage import Damage, DamagedTensors
from sapwood.guard.step.optimizers import LARGE, stays_in_range
from sapwood.guard.step.progress import Progress, Subject
from sapwood.guard.step.readings import EndRequest
from sapwood.guard.step.results import Items, Results, Role


def is_settled(progress: Progress) -> bool:
    """Tell whether all ranks found the latest update healthy, and said that they would have nothing to add."""
    latest = progress.latest
    if latest is None or progress.stopped or latest.any_expects_more or latest.has_overflowed:
        return False
    return latest.buffers_are_finite and latest.norm < LARGE and math.isfinite(latest.loss or 0.0)


def request(
    subject: Subject, progress: Progress, items: Items, shared: Tensor | None, *, doubts_updates: bool, is_eager: bool
) -> EndRequest:
    """List what the readings before the updates have not covered.

    With `doubts_updates`, the weights are read after each update that might have spoilt them. With `is_eager`,
    gradients that no optimizer has are read too.
    """
    training, plan, on_purpose = subject
    gradients, weights, state = [], [], []
    if progress.has_backward and not progress.stopped:
        gradients = _unread_gradients(subject, progress, with_unowned=is_eager or progress.is_unread)
    if _reads_weights(subject, progress, doubts_updates):
        weights = plan.index.parameters if plan.index.is_current() else training.index().parameters
    if plan.is_thorough or _may_have_spoilt_state(progress, doubts_updates):
        state = damage.state_tensors(on_purpose.optimizers(training))

    has_read_buffers = progress.latest is not None and progress.latest.buffers_are_finite
    buffers = [] if has_read_buffers and plan.index.is_on_accelerator else plan.buffers()

    scales: list[Any] = []
    if training.scaler is not None and progress.start.scaler and len(progress.updates) < len(training.optimizers):
        scales = [_torch.scale_in(progress.start.scaler), _torch.scale_in(vars(training.scaler))]
    return EndRequest(
        items=items,
        gradients=gradients,
        losses=progress.losses.unread,
        buffers=buffers,
        weights=weights,
        state=state,
        scales=scales,
        has_trained=progress.has_backward,
        shared=shared,
    )


def _unread_gradients(subject: Subject, progress: Progress, *, with_unowned: bool) -> list[Tensor]:
    index = subject.plan.index
    parameters = list(index.unowned) if with_unowned else []
    for optimizer in subject.training.optimizers:
        if id(optimizer) not in progress.read_optimizers:
            parameters += parameters_of(optimizer)
    gradients = progress.new_gradients(parameters) if parameters else []
    return gradients if progress.updates else gradients + index.unreduced_gradients()


def _reads_weights(subject: Subject, progress: Progress, doubts_updates: bool) -> bool:
    plan = subject.plan
    if plan.is_thorough or plan.writes_after_update or progress.snapshot or not subject.training.optimizers:
        return True
    for update in progress.updates:
        if plan.is_learning or not update.norm < LARGE or (doubts_updates and not update.is_certain):
            return True
    return False


def _may_have_spoilt_state(progress: Progress, doubts_updates: bool) -> bool:
    for update in progress.updates:
        if update.is_certain or stays_in_range(update.optimizer, update.parameters, update.norm):
            continue
        if doubts_updates or progress.snapshot or not update.norm < LARGE:
            return True
    return False


def facts(
    subject: Subject, progress: Progress, read: EndRequest, items: Items, client: Client, results: Results
) -> tuple[judge.StepFacts, DamagedTensors]:
    """Find out exactly what is damaged, once a sum has shown that something may be."""
    training, plan, on_purpose = subject
    found = progress.damaged | damage.in_gradients(training, read.gradients)
    overflowed = progress.overflowed
    if training.scaler is not None and found and not progress.stopped:
        overflowed = True
    if overflowed or not client.returns_loss:  # no scale cures a loss that is bad before it is scaled
        found |= damage.in_losses(read.losses)
    found |= damage.in_result(items)
    found |= damage.in_buffers(training, progress.start, on_purpose)
    found |= damage.in_parameters(training, on_purpose)
    if progress.updates or plan.is_thorough:
        found |= damage.in_optimizer_state(training, on_purpose)
    if not progress.stopped:
        on_purpose.excuse(found)

    is_evaluation = not (overflowed or progress.reached or progress.has_backward)
    roles: dict[Damage, Role] = {}
    for each in found:
        if each.kind == "result":
            roles[each] = "loss" if is_evaluation else results.role(each, items, overflowed)
    known = judge.StepFacts(
        damage=found,
        roles=roles,
        stopped=progress.stopped,
        overflowed=overflowed,
        accumulated=has_accumulated(subject, progress, read),
        scale=progress.scale,
        is_strict=client.is_strict,
    )
    return known, found


def has_accumulated(subject: Subject, progress: Progress, read: EndRequest) -> bool:
    """Tell whether the step has left gradients that no update has used."""
    return bool(read.gradients and not progress.updates and subject.training.optimizers)
