"""Lines up a run that resumes from a checkpoint with the unbroken one."""

from sapwood.diff.command import DiffError
from sapwood.diff.compare import bits
from sapwood.diff.sides import Script

_FURTHEST_CHECKPOINT = 1000
"""How many steps more than it was asked for the unbroken run is given, to reach the other's checkpoint."""
_BLIND_SEARCH = 5
"""If nothing says how old a checkpoint is, the unbroken run is searched for it over so many times its steps."""


def line_up(a: Script, b: Script, count: int) -> None:
    """If one side begins at a later step of the other, set the other's `offset`, and give it `count` steps more."""
    if bits.Bits.of(a.first.step(0)).before == bits.Bits.of(b.first.step(0)).before:
        return
    for unbroken, resumed in ((a, b), (b, a)):
        offset = _step_of_checkpoint(unbroken, resumed, count)
        if offset <= 0:
            continue
        if offset > count + _FURTHEST_CHECKPOINT:
            raise DiffError(
                f"{resumed.side} resumes after {offset:,} updates, and {unbroken.side} would have to make all of "
                f"those in each of its runs. Use an earlier checkpoint, or allow it with --steps {offset}."
            )
        unbroken.run_at_least(offset + count)
        if unbroken.first.length > offset:
            unbroken.offset = offset
            return


def _step_of_checkpoint(unbroken: Script, resumed: Script, count: int) -> int:
    """Find it by the weights, or else by the optimizer's own count of its updates."""
    start, origin = resumed.first.step(0), unbroken.first.step(0)
    if found := bits.step_that_starts_like(start, unbroken.first.steps()):
        return found
    if counted := bits.updates_before(start) - bits.updates_before(origin):
        return counted
    if not start.has_loaded or origin.has_loaded:
        return 0
    unbroken.run_at_least(_BLIND_SEARCH * count)
    return bits.step_that_starts_like(start, unbroken.first.steps()) or 0
