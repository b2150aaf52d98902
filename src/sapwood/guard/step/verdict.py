"""How a step ended. Ranks that run it together reach the same kind of verdict; the damage is each rank's own."""

from dataclasses import dataclass

from sapwood.guard.step.damage import Damage


@dataclass(frozen=True)
class Healthy:
    accumulated: bool = False
    """Whether the call left gradients that no update has used."""
    metrics: tuple[Damage, ...] = ()
    """Values in the result that are not finite, and are no loss."""


@dataclass(frozen=True)
class Overflow:
    """A scaler met gradients that are not finite, and nothing else is wrong."""

    scale: float
    damage: tuple[Damage, ...] = ()


@dataclass(frozen=True)
class Unclear:
    """The result holds values that are not finite, and only a replay can tell whether they are the loss."""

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
    error: BaseException | None = None


Verdict = Healthy | Overflow | Unclear | Fault
