"""From an exception to the value that made it: a NaN or Inf, or one that an operator refuses."""

import dis
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood import _torch, tree
from sapwood._finite import exact
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Locator, Site, is_sapwoods, is_torchs
from sapwood._tensors import dense_values
from sapwood.guard.blame.healing import Healer, healed_arguments
from sapwood.guard.blame.taint import Link, Origin
from sapwood.guard.blame.trace import Trace, traced
from sapwood.guard.blame.tracker import Blame
from sapwood.guard.replay.limits import Refusal, Refused, refused, refused_by_distribution, refused_by_function
from sapwood.guard.replay.replayer import Outcome, Replayer
from sapwood.guard.step.discovery import attributes

_TORCHS_INDEX_ERROR = re.compile(r"dimension|in self|^Target|^index .* (size|tensor)|^\w+\(\):|is out of range;")
_MOST_SUSPECTS = 8
_MOST_LEAVES = 1000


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
    """Whether torch raised this exception, or one that the step caught and raised this from."""
    return any(map(_is_torchs_own, _chain(error)))


def _is_torchs_own(error: BaseException) -> bool:
    entry = _innermost(error)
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
    found = exact.find([value for value in values if isinstance(value, Tensor)])
    numbers = [value for value in values if exact.is_non_finite_number(value)]
    if any(kinds.nan for kinds in found) or any(np.isnan(number).any() for number in numbers):
        return True
    # An Inf is often a mask, or a first `best_loss`. It counts only for what a check of it would raise.
    is_other = isinstance(error, LookupError | TypeError | AttributeError | NameError | OSError | ImportError)
    return not is_other and (any(found) or bool(numbers))


def _innermost(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def is_alike(error: BaseException | None, live: BaseException) -> bool:
    """Whether a replay's exception is the live one: of its type, and from the same line of the user's."""
    return type(error) is type(live) and error is not None and _place(error) == _place(live)


def find_cause(replayer: Replayer, live: BaseException, *, record: bool) -> Trace:
    """Replay a step that raised. The trace is empty if it does not raise alike.

    It has a link if a NaN or Inf is the cause. That is shown by another replay, in which the value is healed where it
    is born, and the exception stays away.
    """
    try:
        return _find_cause(replayer, live, Blame(), record)
    except Exception as error:
        if not _torch.is_out_of_memory(error):
            raise
    return _find_cause(replayer, live, Blame(follows=False), record)


def _find_cause(replayer: Replayer, live: BaseException, blame: Blame, record: bool) -> Trace:
    last = _LastCalls(blame)
    with traced(replayer, blame, [last], record=record) as (tracing, outcome):
        if (error := _repeated(outcome, live)) is None:
            return Trace()
        trace, refusal = replace(tracing.trace({}), outcome=outcome), last.refusal
        tensors = (value.detach() for value in _variables(error) if isinstance(value, Tensor))
        held = [link for tensor in tensors for link in blame.links_of(tensor, refusal.site)]
        if refusal.value is None and (checked := _refused_in_python(error)):
            refusal = Refusal(refusal.site, refusal.order, None, checked, is_check=True)
    suspects: dict[Origin, Link] = {}
    for link in (*last.links, *held, *reversed(blame.in_python)):
        if not link.origin.deliberate or link.origin.mask is not None:  # a mask that has leaked is a fault
            suspects.setdefault(link.origin, link)

    def cures(origins: list[Origin]) -> bool:
        return stays_away(origins, False) or stays_away(origins, True)

    def stays_away(origins: list[Origin], from_rows: bool) -> bool:
        healer = Healer(origins, 2 * last.count + 50, from_rows)
        with replayer.run([healer], healed_arguments(replayer.arguments(), origins, from_rows)) as healed:
            return _repeated(healed, live) is None

    # What was refused for its NaN may be refused when healed too: as a matrix of equal rows is, or a sum that is not 1.
    is_sure = isinstance(live, torch.linalg.LinAlgError) and last.is_matrix_bad
    is_sure |= refusal.value is not None and refusal.value.is_non_finite
    if suspects and (is_sure or cures(list(suspects))):
        links = list(suspects.values())[:_MOST_SUSPECTS]
        link = next((link for link in links if len(links) == 1 or cures([link.origin])), links[0])
        return replace(trace, link=link, way=tracing.way(each.call for each in link.trail()))
    if refusal.call is None and refusal.value is None:
        return replace(trace, refusal=_refusing_function(replayer, live))
    return replace(trace, refusal=refusal, way=tracing.way([refusal.order]))


def _repeated(outcome: Outcome, live: BaseException) -> BaseException | None:
    """A replay's exception, if it is the live one. A replay that ran out of memory shows neither this nor a cure."""
    if outcome.is_out_of_memory:
        raise MemoryError(str(outcome.error))
    return outcome.error if is_alike(outcome.error, live) else None


def _refusing_function(replayer: Replayer, live: BaseException) -> Refusal | None:
    """Some of torch's functions, such as `one_hot`, check their arguments before any operator runs."""
    if not came_out_of_torch(live):
        return None
    with replayer.run(around=(functions := _Functions(replayer))) as outcome:
        return functions.refusal if any(id(error) == functions.error for error in _chain(outcome.error)) else None


class _Functions(TorchFunctionMode):
    """Remembers the last of torch's functions that raised, and the id of its exception."""

    def __init__(self, replayer: Replayer) -> None:
        super().__init__()
        self.refusal: Refusal | None = None
        self.error: int | None = None
        self._locator = Locator(replayer.training.roots)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return function(*args, **kwargs or {})
        except Exception as error:
            name = {"__getitem__": "select", "__setitem__": "select"}.get(function.__name__, function.__name__)
            site = self._locator.locate(sys._getframe(), _torch.Schema("torch", name))
            self.refusal, self.error = Refusal(site, -1, None, refused_by_function(name, args, kwargs or {})), id(error)
            raise


class _LastCalls(Observer):
    """Remembers where a run got to, and the latest non-finite values that went where blame cannot follow them."""

    def __init__(self, blame: Blame) -> None:
        self.refusal = Refusal(Site("forward", ""), -1)
        self.links: list[Link] = []
        self.count = 0
        self.is_matrix_bad = False
        """Whether the latest operator of `linalg` was given such a value."""
        self._blame = blame

    def after(self, call: Call, result: Any) -> None:
        self.count = call.index
        tensors = list(tensors_in(result))
        is_floating = all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
        if not (tensors and is_floating) or "linalg" in call.schema.name:
            self._look_at(call)
        at_same_line = self.refusal.site.place == call.site.place
        if any(tensor.dim() for tensor in tensors) or not at_same_line:
            self.refusal = Refusal(call.site, call.index)

    def raised(self, call: Call, error: Exception) -> None:
        self.count = call.index
        self._look_at(call)
        kept = call.with_tensors(_copy)
        self.refusal = Refusal(call.site, call.index, kept, refused(kept))

    def _look_at(self, call: Call) -> None:
        links = [link for tensor in tensors_in(call.args) for link in self._blame.links_of(tensor, call.site)]
        self.links = [*links, *self.links[:_MOST_SUSPECTS]]
        if "linalg" in call.schema.name and "check_errors" not in call.schema.name:
            self.is_matrix_bad = bool(links)


def _copy(tensor: Tensor) -> Tensor:
    is_weight = isinstance(tensor, nn.Parameter) or dense_values(tensor) is None
    return tensor.detach() if is_weight else tensor.detach().clone()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and the exceptions that the step itself was handling when it raised that."""
    seen: set[BaseException] = set()
    while error is not None and error not in seen and not is_control_flow(error):
        yield error
        seen.add(error)
        frames, error = [frame for frame, _ in _frames(error)], error.__cause__ or error.__context__
        if error is not None and (error.__traceback__ is None or error.__traceback__.tb_frame not in frames):
            return


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_sapwoods(frame.f_code)]


def _variables(error: BaseException) -> Iterator[Any]:
    """The leaves of the variables in the exception's frames, the innermost first, and the tensors that objects hold."""
    frames = [frame for each in _chain(error) for frame, _ in _frames(each)]
    for frame in dict.fromkeys(reversed(frames)):
        for name, value in variables_of(frame).items():
            if not name.startswith("__") and len(value if isinstance(value, list | dict) else ()) <= _MOST_LEAVES:
                try:
                    leaves = tree.leaves(value) + [v for v in attributes(value).values() if isinstance(v, Tensor)]
                except (ValueError, TypeError):  # a container that holds itself, say
                    continue
                yield from (leaf for leaf in leaves if not isinstance(leaf, nn.Parameter))


def _place(error: BaseException) -> tuple[str, int] | None:
    places = [(frame.f_code.co_filename, line) for frame, line in _frames(error) if not is_torchs(frame.f_code)]
    return places[-1] if places else None


def _refused_in_python(error: BaseException) -> Refused | None:
    """What `torch.distributions` found outside a constraint, from the variables of its check."""
    entry = _innermost([*_chain(error)][-1])
    if entry is None or not is_torchs(entry.tb_frame.f_code):
        return None
    return refused_by_distribution(variables_of(entry.tb_frame))
