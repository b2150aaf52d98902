"""What a front end tells the driver about itself: the decorator, the watch, Trainer or Lightning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sapwood._ranks import Group


class Peers(Protocol):
    """The other ranks of a loop that nobody has promised to run in step with this one."""

    is_sharing: bool
    """Whether the ranks add up their numbers after each backward pass that reduces gradients."""

    def shared_numbers(self) -> Tensor | None:
        """Give the sums of `readings.to_share` after this step's latest such pass."""

    def meet(self, point: str) -> Group | None:
        """Wait a little for all ranks to come to this point of the step. They may then make collectives."""


@dataclass(frozen=True)
class Client:
    is_strict: bool = True
    """Whether any NaN or Inf is a fault, also one that the run would survive or that the script has stored."""
    returns_loss: bool = False
    """Whether the step's loss is what it returns. Otherwise it is what its backward passes begin from."""
    names_loss: bool = False
    """Whether the client gives the step's loss to `Driver.name_loss`, in the place of either of those."""
    relays_events: bool = False
    """Whether the client listens to the loop itself, and passes the events on to the driver."""
    on_stop: Callable[[], None] | None = None
    """Raises, to end a step whose update has been stopped. Without it, the step goes on with no gradients."""
    peers: Peers | None = None
    """Without them, all ranks of the model run each step, and take each reading together."""
