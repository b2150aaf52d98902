"""The events of a training loop, and the interface of what listens to them.

An ordinary step gives these, each before it happens and again after:

    Batch, ZeroGrad, Forward, Backward, Clip, OptimizerStep(Update)

An event holds the loop's tensors, so a listener must not keep it.
"""

from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class Invocation(NamedTuple):
    """The call behind an event: torch's own function, its arguments, and the frame that has called it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType


class Batch(NamedTuple):
    """A data loader's iterator is asked for a batch, which is the result."""

    iterator: Any
    call: Invocation


class Forward(NamedTuple):
    """The loop calls a module, from outside any other."""

    module: nn.Module
    call: Invocation
    runs_the_loop: bool = False
    """Whether this one call runs a part of the loop in the place of `forward`, and so cannot be made again."""


class InnerForward(NamedTuple):
    """A module calls another."""

    module: nn.Module
    call: Invocation


class Backward(NamedTuple):
    """A backward pass, by `backward` or by `autograd.grad`, whose gradients are then the result."""

    roots: list[Tensor]
    losses: list[Tensor]
    """The roots that are losses, or under a scaler, the losses as they were before it scaled them."""
    inputs: list[Tensor]
    """The tensors that alone get gradients, if the call names any."""
    accumulates: bool
    """Whether it adds to `.grad`, which `autograd.grad` does not."""
    trains: bool
    """Whether its gradients are meant for an update. Those of a gradient penalty or of an attack are not."""
    frees_graph: bool
    is_nested: bool
    """Whether it runs inside another pass, as that of a reentrant checkpoint does."""
    call: Invocation


class Clip(NamedTuple):
    """The gradients of `parameters` are clipped, by their norm or by their values."""

    parameters: list[Tensor]
    limit: float | Tensor
    by: Literal["L2 norm", "other norm", "value"]
    given_norm: Tensor | None
    """The norm before clipping, if the loop has worked it out by itself. Otherwise it is the result."""
    call: Invocation

    def norm(self, result: Any) -> Tensor | None:
        """Give the norm that the gradients had before, or None if they were clipped by value."""
        if self.given_norm is not None:
            return self.given_norm
        return result if isinstance(result, Tensor) else None


class ZeroGrad(NamedTuple):
    """A module or an optimizer clears its gradients."""

    owner: nn.Module | Optimizer
    call: Invocation


class LoadState(NamedTuple):
    """A call of a module's `load_state_dict`. The result names the missing and the unexpected keys."""

    module: nn.Module
    state: Any
    call: Invocation


class SchedulerStep(NamedTuple):
    """A scheduler of the learning rate is stepped, as it also is when it is made."""

    scheduler: torch.optim.lr_scheduler.LRScheduler
    call: Invocation


class Scaling(NamedTuple):
    """A method of a GradScaler that is enabled."""

    scaler: torch.amp.GradScaler
    method: str
    """One of "scale", "unscale_", "step" and "update"."""
    optimizer: Optimizer | None
    call: Invocation


class OptimizerStep(NamedTuple):
    """A whole call of `optimizer.step()`. An optimizer that this one steps in turn gives no event of this kind."""

    optimizer: Optimizer
    has_closure: bool
    call: Invocation


class Closure(NamedTuple):
    """An optimizer runs the closure that its step was given."""

    optimizer: Optimizer


class Update(NamedTuple):
    """The weights change. Before this event the gradients are final, and after it the weights are written.

    An update by hand has no optimizer. It is known only afterwards, so both halves of its event come late.
    """

    optimizer: Optimizer | None
    parameters: list[Tensor]
    outer: Optimizer | None = None
    """The optimizer that steps this one, as Lookahead steps Adam."""
    is_repeat: bool = False
    """Whether the same step has had gradients before, as LBFGS has after each run of its closure."""


class Write(NamedTuple):
    """After a backward pass, the loop is about to make its first write to weights, or to gradients, by itself.

    No hook shows that. A listener that sees operators tells the tracker, so without one this event never comes.
    """

    to: Literal["weights", "gradients"]


class Opaque(NamedTuple):
    """A call that says nothing of the loop, but that a recorder has to take whole, such as a compiled function's."""

    does: Literal["compute", "change state", "other"]
    call: Invocation


class Capture(NamedTuple):
    """A backward pass or an update goes into a CUDA graph, whose replays give no events."""


class Guarded(NamedTuple):
    """A guard takes the loop in hand, for one step or for a block. A watch around it then stands aside."""

    guard: object


Event = (
    Batch
    | Forward
    | InnerForward
    | Backward
    | Clip
    | ZeroGrad
    | LoadState
    | SchedulerStep
    | Scaling
    | OptimizerStep
    | Closure
    | Update
    | Write
    | Opaque
    | Capture
    | Guarded
)


class Listener:
    """Is told of the events of one thread. Torch is hooked only for the kinds that some listener wants."""

    wants: Collection[type] = ()
    """The kinds of event that it is told of."""

    def wants_updates_by_hand(self) -> bool:
        """Say whether to look for those. It costs a walk through each backward graph until an optimizer is seen."""
        return False

    def before(self, event: Event) -> None:
        pass

    def after(self, event: Event, result: Any) -> None:
        pass

    def raised(self, event: Event, error: BaseException | None) -> None:
        """Hear that an event was cut short. `error` is None for an optimizer's step, whose exception no hook sees.

        An exception can also come from a listener or a signal's handler. So this may follow `after`, or come with no
        `before`, and must do no harm then.
        """

    def failed(self, error: Exception) -> None:
        """Deal with an exception that this listener has raised. By default it goes on to the loop."""
        raise error
