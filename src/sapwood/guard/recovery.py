"""Takes a failed step back, as far as what was kept of its beginning allows."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from sapwood import _torch
from sapwood._loop.training import Training
from sapwood._signals import signals_held
from sapwood.guard.step import damage
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.verdict import Fault


@dataclass(frozen=True)
class Recovery:
    still_damaged: bool
    """Whether weights or optimizer state hold a NaN or Inf."""
    put_back: set[int] = field(default_factory=set)
    """The ids of the parameters that went back without a snapshot, as buffers do."""


def undo(record: StepRecord, fault: Fault, *, was_cut_short: bool) -> Recovery:
    """Drop the gradients, and put back buffers, and the weights of which there is a copy."""
    training, on_purpose = record.training, record.on_purpose
    record.damaged.clear()  # they hold the gradients, and a replay needs that memory
    if training.optimizers or record.group or any(d.kind == "gradient" for d in fault.damage):
        training.index().drop_gradients()  # else this is an evaluation, and they are the training's
    if fault.error is not None:
        _torch.recover_fsdp(training.index().modules)
    wrote_nan = fault.in_weights or bool(fault.error and damage.in_parameters(training, on_purpose))
    record.start.undo(flags=was_cut_short, parameters=wrote_nan)
    if record.snapshot is not None:
        record.snapshot.restore()
    if not wrote_nan:
        return Recovery(False)
    still_damaged = bool(damage.in_parameters(training, on_purpose) | damage.in_optimizer_state(training, on_purpose))
    return Recovery(still_damaged, {id(parameter) for parameter, _ in record.start.parameters})


def is_hit_by_update(record: StepRecord) -> bool:
    """Tell whether the damage lies in what an optimizer has just written."""
    stepped = {id(parameter) for update in record.updates for parameter in update.parameters}
    # One that the step itself is known to write, such as a table of centroids, has a copy to go back to.
    stepped -= {id(parameter) for parameter, _ in record.start.parameters}
    return any(d.kind == "optimizer state" or id(tensor) in stepped for d, tensor in record.damaged.items())


@contextlib.contextmanager
def schedule_kept(training: Training) -> Iterator[None]:
    """Keep the learning rates through a snapshot's undo, so that a scheduler goes on from where the step left it."""
    rates = [(group, group["lr"]) for o in training.optimizers for group in o.param_groups if "lr" in group]
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate


@contextlib.contextmanager
def weights_rewound(record: StepRecord) -> Iterator[None]:
    """Go back to the snapshot for a while, where an update has run since. Signals wait until the weights are back."""
    with signals_held(), contextlib.ExitStack() as stack:
        if record.snapshot is not None and record.updates:
            stack.enter_context(record.snapshot.in_place())
        yield
