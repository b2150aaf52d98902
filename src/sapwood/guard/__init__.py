"""The guard: catches a NaN or Inf, names its origin, keeps the weights and leaves a core."""

from sapwood.guard.core.read import Core
from sapwood.guard.finding import Finding, NonFiniteError
from sapwood.guard.guard import Guard
from sapwood.guard.history.spikes import Spike

__all__ = ["Core", "Finding", "Guard", "NonFiniteError", "Spike"]
