"""Compares runs bit for bit, and lines up a resumed run with an unbroken one."""

from collections.abc import Iterable
from typing import NamedTuple

from sapwood.diff.digest import total
from sapwood.diff.records import Step


class Bits(NamedTuple):
    """Hashes of all that a step trains. They do not depend on names, or on how weights are split into tensors."""

    before: int
    gradients: int
    after: int

    @classmethod
    def of(cls, step: Step) -> "Bits":
        trained = [parameter for parameter in step.parameters if parameter.role == "trained"]
        return cls(
            before=total(parameter.before for parameter in trained).bits,
            gradients=total(parameter.gradient for parameter in trained).bits,
            after=total(parameter.after for parameter in trained).bits,
        )


def shared_buffers(a: Step, b: Step) -> list[str]:
    """Name the buffers that both sides have, and that either changes as it trains, such as running statistics."""
    names = []
    for name, ours in a.buffers.items():
        theirs = b.buffers.get(name)
        if theirs and ours.digest.count == theirs.digest.count and (ours.has_changed or theirs.has_changed):
            names.append(name)
    return names


def have_same_bits(a: Step, b: Step) -> bool:
    if Bits.of(a)[1:] != Bits.of(b)[1:]:
        return False
    return all(a.buffers[name].digest.bits == b.buffers[name].digest.bits for name in shared_buffers(a, b))


def first_unequal(a: Iterable[Step], b: Iterable[Step]) -> int | None:
    """Give the first step whose bits differ, of those that both runs have made."""
    return next((number for number, pair in enumerate(zip(a, b, strict=False)) if not have_same_bits(*pair)), None)


def updates_before(step: Step) -> int:
    """Tell how many updates the optimizer's state says were made before a step."""
    return max((group.updates_before for group in step.groups), default=0)


def step_that_starts_like(first: Step, steps: Iterable[Step]) -> int | None:
    """Find the step that begins with the weights that another run's `first` step begins with."""
    wanted = Bits.of(first).before
    return next((number for number, step in enumerate(steps) if Bits.of(step).before == wanted), None)
