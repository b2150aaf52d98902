"""From an exception to the value that made it: a NaN or Inf, or one that an operator refuses.

A NaN near an exception need not be its cause. So the step is replayed under blame to gather suspects, and then again
with a suspect healed where it is born. `Normal(mean, std)` raises over a NaN from `log(0) * 0`: if it no longer does
once that `log` is healed, the `log` is the origin. If nothing cures it, the call that raised is reported.
"""

import dis
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood.guard.blame import refusals, tracebacks
from sapwood.guard.blame.healing import Healer, healed_arguments
from sapwood.guard.blame.taint import Link, Origin
from sapwood.guard.blame.trace import Trace, traced
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.replay.limits import Refusal
from sapwood.guard.replay.replayer import Outcome, Replayer

_NOT_FROM_A_CHECK = (LookupError, TypeError, AttributeError, NameError, OSError, ImportError)


def is_control_flow(error: BaseException) -> bool:
    """Whether such an exception ends a loop or the program, and is no error, so that it is never looked into."""
    return tracebacks.is_routine(error) and not _torch.is_out_of_memory(error)


def is_raised_by_hand(error: BaseException) -> bool:
    """Whether a `raise` statement made this exception, and no call into C."""
    entry = tracebacks.innermost(error)
    return entry is not None and dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def has_lost_the_device(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def came_out_of_torch(error: BaseException) -> bool:
    """Whether torch raised this exception, or one that the step caught and raised this from."""
    return any(map(tracebacks.is_torchs_own, tracebacks.chain(error)))


def is_suspect(error: BaseException) -> bool:
    """Whether the exception came out of torch, or a variable in its frames holds a NaN or Inf."""
    if came_out_of_torch(error):
        return True
    values = list(tracebacks.values_in_frames(error))
    found = exact.find([value for value in values if isinstance(value, Tensor)])
    numbers = [value for value in values if exact.is_non_finite_number(value)]
    if any(kinds.nan for kinds in found) or any(np.isnan(number).any() for number in numbers):
        return True
    # An Inf is often a mask, or a first `best_loss`. It counts only for what a check of it would raise.
    if isinstance(error, _NOT_FROM_A_CHECK):
        return False
    return any(found) or bool(numbers)


def is_alike(error: BaseException | None, live: BaseException) -> bool:
    """Whether a replay's exception is the live one: of its type, and from the same line of the user's."""
    if error is None or type(error) is not type(live):
        return False
    return tracebacks.users_place(error) == tracebacks.users_place(live)


def find_cause(replayer: Replayer, live: BaseException, *, record: bool) -> Trace:
    """Replay a step that raised. The trace is empty if it does not raise alike, and has a link if a NaN or Inf is why.

    Short of memory, try again with less.
    """
    try:
        return _find_cause(replayer, live, Blame(), record=record)
    except Exception as error:
        if not _torch.is_out_of_memory(error):
            raise
    return _find_cause(replayer, live, Blame(follows=False), record=record)


def _find_cause(replayer: Replayer, live: BaseException, blame: Blame, *, record: bool) -> Trace:
    last = refusals.LastCalls(blame)
    with traced(replayer, blame, [last], record=record) as (tracing, outcome):
        if (error := _repeated(outcome, live)) is None:
            return Trace()
        trace = replace(tracing.trace({}), outcome=outcome)
        refusal = last.refusal
        in_frames = _links_in_frames(error, blame, refusal)
        if refusal.value is None and (checked := refusals.refused_in_python(error)):
            refusal = Refusal(refusal.site, refusal.order, None, checked, is_check=True)

    suspects = _one_for_each_fault([*last.links, *in_frames, *reversed(blame.in_python)])
    # A healed run may take another way, as a solver's loop does, and so needs an end.
    cure = _Cure(replayer, live, limit=2 * last.count + 50)
    if suspects and (_was_refused_as_non_finite(live, refusal, last) or cure.works(suspects)):
        link = cure.first_that_works(suspects[: refusals.MOST_SUSPECTS])
        return replace(trace, link=link, way=tracing.way(each.call for each in link.trail()))
    if refusal.call is not None or refusal.value is not None:
        return replace(trace, refusal=refusal, way=tracing.way([refusal.order]))
    if came_out_of_torch(live):
        return replace(trace, refusal=refusals.refusing_function(replayer))
    return trace


def _links_in_frames(error: BaseException, blame: Blame, refusal: Refusal) -> list[Link]:
    """The origins of what is non-finite in the variables of the exception's frames."""
    links = []
    for value in tracebacks.values_in_frames(error):
        if isinstance(value, Tensor):
            links += blame.links_of(value.detach(), refusal.site)
    return links


def _one_for_each_fault(links: list[Link]) -> list[Link]:
    """The first link of each origin that is no mask. A mask that has leaked is a fault."""
    faults: dict[Origin, Link] = {}
    for link in links:
        if not link.origin.deliberate or link.origin.mask is not None:
            faults.setdefault(link.origin, link)
    return list(faults.values())


def _was_refused_as_non_finite(live: BaseException, refusal: Refusal, last: refusals.LastCalls) -> bool:
    """Whether the cause needs no test. Healed, it may be refused too: as a matrix of equal rows is, or a sum not 1."""
    if isinstance(live, torch.linalg.LinAlgError) and last.is_matrix_bad:
        return True
    return refusal.value is not None and refusal.value.is_non_finite


@dataclass(frozen=True)
class _Cure:
    """Tests whether the `live` exception stays away when origins are healed, in replays of at most `limit` calls."""

    replayer: Replayer
    live: BaseException
    limit: int

    def works(self, suspects: list[Link]) -> bool:
        origins = [link.origin for link in suspects]
        return self._stays_away(origins, from_rows=False) or self._stays_away(origins, from_rows=True)

    def first_that_works(self, suspects: list[Link]) -> Link:
        """The first suspect whose healing alone is a cure, or else the first of all."""
        if len(suspects) > 1:
            for link in suspects:
                if self.works([link]):
                    return link
        return suspects[0]

    def _stays_away(self, origins: list[Origin], *, from_rows: bool) -> bool:
        healer = Healer(origins, limit=self.limit, from_rows=from_rows)
        arguments = healed_arguments(self.replayer.arguments(), origins, from_rows=from_rows)
        with self.replayer.run([healer], arguments) as outcome:
            return _repeated(outcome, self.live) is None


def _repeated(outcome: Outcome, live: BaseException) -> BaseException | None:
    """A replay's exception, if it is the live one. A replay that ran out of memory shows neither this nor a cure."""
    if outcome.is_out_of_memory:
        raise MemoryError(str(outcome.error))
    return outcome.error if is_alike(outcome.error, live) else None
