"""The ranks that a step is run with."""

import math

from torch import Tensor

from sapwood._ranks import Group
from sapwood.guard.step.client import Peers
from sapwood.guard.step.readings import Shared


class Company:
    """Under the decorator, all ranks of the model are in each step. Under a watch, they are only once they have met."""

    def __init__(self, group: Group | None, peers: Peers | None) -> None:
        self.group = group
        """The ranks that are known to be in this step now, and so can make a collective."""
        self._peers = peers

    @property
    def may_meet(self) -> bool:
        return self._peers is not None and self.group is None

    def shared_numbers(self) -> Tensor | None:
        """Give what the ranks have added up after the step's latest backward pass, if they have not met since."""
        if self._peers is None or self.group is not None:
            return None
        return self._peers.shared_numbers()

    def meet(self, point: str) -> bool:
        """Try to bring the ranks together for the rest of the step, and return whether they are."""
        if self._peers is not None and self.group is None:
            self.group = self._peers.meet(point)
        return self.group is not None

    def for_replays(self, point: str) -> Group | None:
        """Give the ranks that replay together. Those that share no numbers know nothing of each other's faults."""
        if self._peers is not None and self._peers.is_sharing:
            self.meet(point)
        return self.group


def shows_trouble(shared: Shared, *, has_scaler: bool) -> bool:
    """Tell whether some rank has a NaN or Inf. All ranks get the same answer, so all will come to a meeting."""
    gradients = 0.0 if has_scaler else shared.gradients  # an overflow is routine, and may be one rank's alone
    return not math.isfinite(shared.loss + gradients + shared.buffers)
