"""The numbers of a step. Each function here waits for the device once at most, and makes one collective at most.

A sum of squares is finite only if every value is, so a healthy step needs nothing more. With a `group`, every rank must
add the same names to the reading, also those for which it has no tensor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._finite import exact
from sapwood._finite.reading import Numbers, Reading
from sapwood._ranks import Group
from sapwood.guard.step.results import Items, loss_among

_NUMBERS = (float, int, Tensor)
"""What a learning rate can be read from. Another package's optimizer may have a function there, or nothing."""


class Clipping(NamedTuple):
    """One call of `clip_grad_norm_`: the ids of its parameters, and the norm that their gradients had before."""

    parameter_ids: set[int]
    norm: Tensor


class Shared(NamedTuple):
    """The ranks' sums after a backward pass, in the order of `to_share`."""

    loss: float
    ranks_with_a_loss: float
    gradients: float
    buffers: float


class UpdateRequest(NamedTuple):
    """What is to be read before an update."""

    optimizer: Optimizer
    parameters: list[Tensor]
    gradients: list[Tensor]
    losses: list[Tensor]
    clippings: list[Clipping]
    scaler: torch.amp.GradScaler | None
    other_gradients: list[Tensor]
    """Those that wait for another optimizer."""
    buffers: list[Tensor] | None
    """Given where a reading of their own, at the end of the step, would cost another wait or collective."""
    is_certain: bool
    """Whether the update cannot fail on moderate gradients."""
    expects_more: bool
    """Whether this rank will have more to read at the end of the step."""
    is_sharded: bool
    shared: Tensor | None


class UpdateNumbers(NamedTuple):
    squares: list[float]
    """This rank's sum of squares for each gradient, still under any loss scale."""
    norm: float
    """The norm of the gradients that the optimizer gets, unscaled."""
    unclipped_norm: float
    own_losses: list[float]
    loss: float | None
    """The sum of the losses, as a mean over the ranks where those are known."""
    rates: list[float]
    """The learning rate of each group that has one."""
    scale: float | None
    has_overflowed: bool
    """Whether a scaler has told a fused optimizer to change nothing."""
    gradients_are_finite: bool
    others_are_finite: bool
    buffers_are_finite: bool
    """False too if they were not read."""
    any_expects_more: bool
    shared: Shared | None


def before_update(request: UpdateRequest, group: Group | None) -> UpdateNumbers:
    """Read the gradients, and all else that the history and the verdict need of an update."""
    optimizer, reading = request.optimizer, Reading()
    reading.add("gradients", request.gradients)
    if request.losses or group:
        reading.add_values("losses", request.losses)
    if request.other_gradients or group:
        reading.add("others", request.other_gradients)
    if request.clippings or group:
        reading.add_values("clipped", [clipping.norm for clipping in request.clippings])
    rates = [settings.get("lr") for settings in optimizer.param_groups]
    reading.add_values("rates", [rate for rate in rates if isinstance(rate, _NUMBERS)])
    if request.scaler is not None:
        scale = _torch.scale_in(vars(request.scaler))
        found_inf = getattr(optimizer, "found_inf", None)
        grad_scale = getattr(optimizer, "grad_scale", None)
        reading.add_values("scaler", [scale, _or_else(found_inf, 0.0), _or_else(grad_scale, 1.0)])
    if request.buffers is not None:
        reading.add("buffers", request.buffers)
    if group is not None:
        reading.add_values("has a loss", [bool(request.losses)])
        reading.add_values("expects more", [request.expects_more])
    elif request.shared is not None:
        reading.add_values("shared", request.shared.unbind())
    return _update_numbers(request, reading.fetch(group), group.size if group else 1)


def _update_numbers(request: UpdateRequest, numbers: Numbers, ranks: int) -> UpdateNumbers:
    own, total = numbers
    scale, found_inf, grad_scale = own.get("scaler", (None, 0.0, 1.0))
    shared = Shared(*own["shared"]) if "shared" in own else None

    loss = None
    if shared is not None and shared.ranks_with_a_loss:
        loss = shared.loss / shared.ranks_with_a_loss
    elif total.get("has a loss", len(request.losses)):
        loss = total["losses"] / total.get("has a loss", 1)

    copies = 1 if request.is_sharded else ranks  # under DDP, each rank has added the same gradients
    norm = math.sqrt(total["gradients"] / copies) / (grad_scale or 1.0)
    if request.is_sharded and shared is not None:  # which were summed before any clipping or unscaling
        unclipped_norm = math.sqrt(shared.gradients) / (scale or 1.0)
    elif total.get("clipped") and ranks > 1:
        unclipped_norm = total["clipped"] / ranks
    elif total.get("clipped"):
        unclipped_norm = _norm_before(request, own["clipped"], own["gradients"])
    else:
        unclipped_norm = norm

    return UpdateNumbers(
        squares=own["gradients"],
        norm=norm,
        unclipped_norm=unclipped_norm,
        own_losses=own.get("losses", []),
        loss=loss,
        rates=own["rates"],
        scale=scale,
        has_overflowed=bool(found_inf),
        gradients_are_finite=math.isfinite(total["gradients"]),
        others_are_finite=math.isfinite(total.get("others", 0.0)),
        buffers_are_finite=math.isfinite(total.get("buffers", math.nan)),
        any_expects_more=bool(total.get("expects more", request.expects_more)),
        shared=shared,
    )


def _norm_before(request: UpdateRequest, clipped_norms: list[float], squares: list[float]) -> float:
    """Work out the norm before clipping: that of the parts which were clipped, with the rest as it is now."""
    clipped = set().union(*(clipping.parameter_ids for clipping in request.clippings))
    rest = sum(square for p, square in zip(request.parameters, squares, strict=True) if id(p) not in clipped)
    return math.hypot(*clipped_norms, math.sqrt(rest))


class EndRequest(NamedTuple):
    """What is to be read at the end of a step. In most steps on an accelerator, all of it is empty."""

    items: Items
    """The leaves of the result. One that was read before the update is a number by now."""
    gradients: list[Tensor]
    losses: list[Tensor]
    buffers: list[Tensor]
    weights: list[Tensor]
    state: list[Tensor]
    scales: Sequence[Tensor | float]
    """The scaler's scale when the step began, and now."""
    has_trained: bool
    shared: Tensor | None


class EndNumbers(NamedTuple):
    are_finite: bool
    own_returned: float | None
    returned: float | None
    """The loss in the result, as a mean over the ranks that took this reading."""
    own_losses: list[float]
    loss: float | None
    """The sum of the losses that no update has read, as such a mean."""
    weights: list[float]
    """The sum of the squares of each."""
    all_weights: float
    largest: float
    """The largest norm of a weight or of an optimizer's state."""
    scales: list[float]
    has_trained: bool
    shared: Shared | None


def at_end(request: EndRequest, group: Group | None) -> EndNumbers:
    """Read what a step has left behind."""
    reading = Reading()
    loss_name, returned = loss_among(request.items) or (None, None)
    if returned is not None or group:
        reading.add_values("returned", [] if returned is None else [returned])
    others = [leaf for name, leaf in request.items if name != loss_name]
    if others or group:
        reading.add("result", [leaf for leaf in others if isinstance(leaf, Tensor)])
        reading.add_values("numbers", [math.nan] if any(map(exact.is_non_finite_number, others)) else [])
    if request.gradients or group:
        reading.add("gradients", request.gradients)
    if request.buffers or group:
        reading.add("buffers", request.buffers)
    if request.weights or request.state or group:
        reading.add("weights", request.weights)
        reading.add("state", request.state)
    if request.losses or group:
        reading.add_values("losses", request.losses)
    if request.scales or group:
        reading.add_values("scales", request.scales)
    if group is not None:
        reading.add_values("has trained", [request.has_trained])
    elif request.shared is not None:
        reading.add_values("shared", request.shared.unbind())

    fetched = reading.fetch(group)
    own, total = fetched
    ranks = group.size if group else 1
    return EndNumbers(
        are_finite=fetched.are_finite,
        own_returned=None if returned is None else own["returned"][0],
        returned=total["returned"] / ranks if returned is not None or total.get("returned") else None,
        own_losses=own.get("losses", []),
        loss=total["losses"] / ranks if request.losses else None,
        weights=own.get("weights", []),
        all_weights=total.get("weights", 0.0),
        largest=math.sqrt(max([0.0, *own.get("weights", ()), *own.get("state", ())])),
        scales=own.get("scales", []),
        has_trained=bool(total.get("has trained", request.has_trained)),
        shared=Shared(*own["shared"]) if "shared" in own else None,
    )


def to_share(losses: list[Tensor], gradients: list[Tensor], buffers: list[Tensor], device: torch.device) -> Tensor:
    """Put this rank's part of `Shared` on `device`, without waiting for it."""
    reading = Reading()
    reading.add_values("loss", losses)
    reading.add_values("ranks with a loss", [bool(losses)])
    reading.add("gradients", gradients)
    reading.add("buffers", buffers)
    return reading.sums_on(device)


def _or_else(value: Tensor | None, default: float) -> Tensor | float:
    return default if value is None else value
