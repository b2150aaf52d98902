"""How a step ended. Ranks that run it together reach the same kind of verdict; the damage is each rank's own."""

import enum
from dataclasses import dataclass

from sapwood.guard.step.damage import Damage


class Survival(enum.Enum):
    """Why a run goes on after a NaN or Inf, in the words of the finding."""

    HANDLED = "The script kept it out of the weights, so the run continues."
    LOSS_ALONE = "The gradients are finite, so the run continues."
    SCALER = "The GradScaler skipped the update, so the run continues."
    UNUSED = "No update has used them."
    WEIGHTS_FINITE = "The weights are finite, so the run continues."
    WARNED = "With on_fault='warn', the step runs unchanged."


@dataclass(frozen=True)
class Healthy:
    accumulated: bool = False
    """Whether the step left gradients that no update has used."""
    metrics: tuple[Damage, ...] = ()
    """Values in the result that are not finite, and are no loss."""


@dataclass(frozen=True)
class Overflow:
    """A scaler met gradients that are not finite, and nothing else is wrong."""

    scale: float
    damage: tuple[Damage, ...] = ()


@dataclass(frozen=True)
class Unclear:
    """The result or a buffer holds values that are not finite, and only a replay can tell whether that is a fault."""

    damage: tuple[Damage, ...]
    overflowed: bool = False


@dataclass(frozen=True)
class Fault:
    """Damage, or an exception, or both."""

    damage: tuple[Damage, ...] = ()
    stopped: bool = False
    """Whether bad gradients were kept from an update."""
    overflowed: bool = False
    """Whether it was a scaler that kept them."""
    in_weights: bool = False
    is_fatal: bool = False
    """Whether the run would be lost if it went on."""
    error: BaseException | None = None
    survival: Survival | None = None
    """Set if the fault is only to be explained, and nothing is to be undone."""


Verdict = Healthy | Overflow | Unclear | Fault
