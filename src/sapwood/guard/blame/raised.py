"""From an exception to the value that made it: a NaN or Inf, or one that an operator refuses."""

import dis
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._finite import exact
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.sites import Site, is_sapwoods, is_torchs
from sapwood._tensors import dense_values
from sapwood.guard.blame.attribution import substituted
from sapwood.guard.blame.healing import Healer, healed_arguments
from sapwood.guard.blame.taint import Link, Origin
from sapwood.guard.blame.trace import Trace, traced
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.replay.limits import Refused, refused
from sapwood.guard.replay.replayer import Replayer

_TORCHS_INDEX_ERROR = re.compile(r"dimension|in self|^Target|^index .* (size|tensor)|^\w+\(\):|is out of range;")
_MOST_SUSPECTS = 4
_MOST_LEAVES = 1000


@dataclass
class Refusal:
    """The call at which a replay raised, or the last before a check in Python did."""

    site: Site
    index: int
    call: Call | None = None
    """With copies of its inputs, if the operator itself raised."""
    value: Refused | None = None


def is_control_flow(error: BaseException) -> bool:
    """Programs catch these and go on, so they are never looked into."""
    return (
        not isinstance(error, Exception | SystemExit)
        or isinstance(error, StopIteration)
        or _torch.is_out_of_memory(error)
    )


def has_lost_the_device(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error)


def came_out_of_torch(error: BaseException) -> bool:
    entry = innermost(error)
    if entry is None or isinstance(error, SystemExit):
        return False
    code = entry.tb_frame.f_code
    is_indexing = isinstance(error, IndexError) and bool(_TORCHS_INDEX_ERROR.search(str(error)))
    if is_torchs(code) or is_sapwoods(code):  # not a mistake in how a module or a function is called
        return isinstance(error, RuntimeError | ValueError | AssertionError) or is_indexing
    by_statement = dis.opname[code.co_code[entry.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    return not by_statement and (isinstance(error, RuntimeError) or (is_indexing and "axis" not in str(error)))


def is_suspect(error: BaseException) -> bool:
    """Whether the exception came out of torch, or a variable in its frames holds a NaN or Inf."""
    if came_out_of_torch(error):
        return True
    values = list(_variables(error))
    if any(exact.find([value for value in values if isinstance(value, Tensor)])):
        return True
    # A lone Inf is often a first `best_loss`. It counts only for what a check of it would raise.
    is_check = isinstance(error, SystemExit | AssertionError | ArithmeticError | ValueError | RuntimeError)
    return any(is_check or np.isnan(value).any() for value in values if exact.is_non_finite_number(value))


def innermost(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def is_alike(error: BaseException | None, live: BaseException) -> bool:
    """Whether a replay's exception is the live one: of its type, and from the same line of the user's."""
    return type(error) is type(live) and error is not None and _place(error) == _place(live)


def find_cause(replayer: Replayer, live: BaseException, *, record: bool) -> tuple[Trace, Refusal | None] | None:
    """Replay a step that raised. None if it does not raise alike. The trace has a link if a NaN or Inf is the cause.

    That is shown by another replay, in which the value is healed where it is born, and the exception stays away.
    """
    blame = Blame()
    last = _LastCalls(blame)
    with traced(replayer, blame, [last], record=record) as (tracing, outcome):
        if not is_alike(outcome.error, live) or outcome.error is None or last.refusal is None:
            return None
        held = [link for value in _variables(outcome.error) for link in _links_of(value, blame, last.refusal.site)]
        suspects = {link.origin: link for link in reversed([*last.links, *held, *reversed(blame.in_python)])}
        links = [link for link in reversed(suspects.values()) if not link.origin.deliberate][:_MOST_SUSPECTS]
        traces = [tracing.trace({}, link) for link in links]
        nothing = tracing.trace({})
        for trace in (*traces, nothing):
            trace.outcome = outcome
        last.refusal.value = last.refusal.value or _refused_by_distribution(live)
    # A factorisation may refuse the healed matrix too, and is sure to refuse one with NaN in it.
    if isinstance(live, torch.linalg.LinAlgError) and links and last.is_fresh:
        return traces[0], None

    def cures(origins: list[Origin]) -> bool:
        healer = Healer(origins, limit=2 * last.count + 50)
        with replayer.run([healer], healed_arguments(replayer.arguments(), origins)) as healed:
            return not is_alike(healed.error, live)

    if links and cures([link.origin for link in links]):
        alone = (trace for trace, link in zip(traces, links, strict=True) if len(links) == 1 or cures([link.origin]))
        return next(alone, traces[0]), None
    if tracing.recorder is not None and (position := tracing.recorder.position(last.refusal.index)) is not None:
        nothing.way = [position]
    return nothing, last.refusal


class _LastCalls(Observer):
    """Remembers where a run got to, and the latest non-finite values that went where blame cannot follow them."""

    def __init__(self, blame: Blame) -> None:
        self.refusal: Refusal | None = None
        self.links: list[Link] = []
        self.count = 0
        self._blame, self._seen_at = blame, -1

    @property
    def is_fresh(self) -> bool:
        """Whether they went into one of the last few calls."""
        return self.count - self._seen_at <= 3

    def after(self, call: Call, result: Any) -> None:
        self.count = call.index
        tensors = list(tensors_in(result))
        if not all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors) or not tensors:
            self._look_at(call)
        at_same_line = self.refusal is not None and self.refusal.site[2:4] == call.site[2:4]
        if any(tensor.dim() for tensor in tensors) or not at_same_line:
            self.refusal = Refusal(call.site, call.index)

    def raised(self, call: Call, error: Exception) -> None:
        self.count = call.index
        self._look_at(call)
        args, kwargs = substituted((call.args, call.kwargs), _copy)
        kept = Call(call.index, call.operator, call.schema, args, kwargs, call.site)
        self.refusal = Refusal(call.site, call.index, kept, refused(kept))

    def _look_at(self, call: Call) -> None:
        if links := [link for tensor in tensors_in(call.args) for link in self._blame.links_of(tensor, call.site)]:
            self.links, self._seen_at = [*links, *self.links[:_MOST_SUSPECTS]], call.index


def _copy(tensor: Tensor) -> Tensor:
    is_weight = isinstance(tensor, nn.Parameter) or dense_values(tensor) is None
    return tensor.detach() if is_weight else tensor.detach().clone()


def _links_of(value: Any, blame: Blame, site: Site) -> list[Link]:
    return blame.links_of(value.detach(), site) if isinstance(value, Tensor) else []


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_sapwoods(frame.f_code)]


def _variables(error: BaseException) -> Iterator[Any]:
    """The leaves of the variables in the exception's frames, the innermost first."""
    for frame, _ in reversed(_frames(error)):
        for name, value in list(frame.f_locals.items()):
            if not name.startswith("__") and len(value if isinstance(value, list | dict) else ()) <= _MOST_LEAVES:
                try:
                    yield from (leaf for leaf in tree.leaves(value) if not isinstance(leaf, nn.Parameter))
                except (ValueError, TypeError):  # a container that holds itself, say
                    continue


def _place(error: BaseException) -> tuple[str, int] | None:
    places = [(frame.f_code.co_filename, line) for frame, line in _frames(error) if not is_torchs(frame.f_code)]
    return places[-1] if places else None


def _refused_by_distribution(error: BaseException) -> Refused | None:
    """What `torch.distributions` found outside a constraint, from the variables of its check."""
    entry = innermost(error)
    if entry is None or not is_torchs(entry.tb_frame.f_code):
        return None
    local = entry.tb_frame.f_locals
    value, valid, owner = local.get("value"), local.get("valid"), local.get("self")
    if not (isinstance(owner, torch.distributions.Distribution) and torch.is_tensor(valid) and torch.is_tensor(value)):
        return None
    noun = f"{type(owner).__name__}'s {local.get('param', 'sample')}"
    shown = value.detach() if value.shape == valid.shape else value.detach().flatten(valid.dim()).sum(-1)
    limit = f"it must be {local.get('constraint', local.get('support'))}"
    return Refused(noun if value.shape == valid.shape else f"sum of {noun}", shown.clone(), ~valid, limit)
