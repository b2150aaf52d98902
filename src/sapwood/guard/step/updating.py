"""What has to be read just before an optimizer's update. It changes no step."""

from torch import Tensor
from torch.optim import Optimizer

from sapwood._loop.index import parameters_of
from sapwood.guard.step import optimizers
from sapwood.guard.step.company import Company
from sapwood.guard.step.progress import Progress, Subject
from sapwood.guard.step.readings import UpdateRequest


def request(
    subject: Subject,
    progress: Progress,
    company: Company,
    optimizer: Optimizer,
    parameters: list[Tensor],
    own: list[Optimizer],
    *,
    doubts_updates: bool,
    is_eager: bool,
) -> UpdateRequest:
    """List the gradients of `parameters`, and all that can be read in the same wait for the device.

    `own` are all the step's optimizers. With `doubts_updates`, the weights will be read after an update that might
    spoil them. With `is_eager`, any bad gradient stops its own optimizer, so those of the others are not read ahead.
    """
    training, plan, _ = subject
    with_gradients, gradients = [], []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            with_gradients.append(parameter)
            gradients.append(gradient)
    others = []
    if len(own) > 1 and progress.is_unread and not is_eager:
        others = progress.new_gradients(p for other in own if other is not optimizer for p in parameters_of(other))
    clippings = []
    if progress.clippings:
        ids = set(map(id, with_gradients))
        clippings = [clipping for clipping in progress.clippings if not ids.isdisjoint(clipping.parameter_ids)]

    is_certain = optimizers.cannot_fail(optimizer, with_gradients)
    is_plain_step = not (plan.is_learning or plan.is_thorough or plan.writes_after_update or plan.reads_result)
    reads_ahead = company.group is not None or plan.index.is_on_accelerator
    return UpdateRequest(
        optimizer=optimizer,
        parameters=with_gradients,
        gradients=gradients,
        losses=progress.losses.unread,
        clippings=clippings,
        scaler=training.scaler,
        other_gradients=others,
        buffers=plan.buffers() if reads_ahead else None,
        is_certain=is_certain,
        expects_more=not is_plain_step or len(own) > 1 or (doubts_updates and not is_certain),
        is_sharded=bool(plan.index.sharded),
        shared=company.shared_numbers(),
    )
