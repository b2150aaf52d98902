"""Reads an exception: where it was raised, what it was raised from, and what the variables of its frames hold."""

import dis
import re
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_sapwoods, is_torchs
from sapwood.guard.step.discovery import attributes

_TORCHS_INDEX_ERROR = re.compile(r"dimension|in self|^Target|^index .* (size|tensor)|^\w+\(\):|is out of range;")
"""How torch words an IndexError. A list's or an array's comes from a line that looks just the same."""

_MOST_LEAVES = 1000
"""A longer list or dict is taken for a dataset, and is not searched."""


def is_routine(error: BaseException) -> bool:
    """Whether programs catch such an exception and go on, or it ends them from outside."""
    if not isinstance(error, Exception | SystemExit):
        return True
    return isinstance(error, StopIteration) or _torch.is_out_of_memory(error)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and the exceptions that the step itself was handling when it raised that."""
    seen: set[BaseException] = set()
    while error is not None and error not in seen and not is_routine(error):
        yield error
        seen.add(error)
        own_frames = [frame for frame, _ in _frames(error)]
        error = error.__cause__ or error.__context__
        if error is None or error.__traceback__ is None or error.__traceback__.tb_frame not in own_frames:
            return


def innermost(error: BaseException) -> TracebackType | None:
    """The entry of the frame that raised."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def is_torchs_own(error: BaseException) -> bool:
    """Whether torch raised this over a value. A mistake in how a module or a function is called does not count."""
    entry = innermost(error)
    if entry is None or isinstance(error, SystemExit):
        return False
    code = entry.tb_frame.f_code
    is_indexing = isinstance(error, IndexError) and bool(_TORCHS_INDEX_ERROR.search(str(error)))
    if is_torchs(code) or is_sapwoods(code):
        return isinstance(error, RuntimeError | ValueError | AssertionError) or is_indexing

    # Torch's C++ code has no frame, so its errors come from the user's line, but not from a `raise` there.
    if dis.opname[code.co_code[entry.tb_lasti]] in ("RAISE_VARARGS", "RERAISE"):
        return False
    is_numpys = "axis" in str(error)
    return isinstance(error, RuntimeError) or (is_indexing and not is_numpys)


def users_place(error: BaseException) -> tuple[str, int] | None:
    """The innermost file and line of the traceback that are outside torch and Sapwood."""
    for frame, line in reversed(_frames(error)):
        if not is_torchs(frame.f_code):
            return frame.f_code.co_filename, line
    return None


def values_in_frames(error: BaseException) -> Iterator[Any]:
    """The leaves of the variables in the exception's frames, the innermost first, and the tensors that objects hold."""
    frames = [frame for each in chain(error) for frame, _ in _frames(each)]
    for frame in dict.fromkeys(reversed(frames)):
        for name, value in variables_of(frame).items():
            if not name.startswith("__"):
                yield from (leaf for leaf in _leaves(value) if not isinstance(leaf, nn.Parameter))


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | dict) and len(value) > _MOST_LEAVES:
        return []
    try:
        held = [attribute for attribute in attributes(value).values() if isinstance(attribute, Tensor)]
        return tree.leaves(value) + held
    except (ValueError, TypeError):  # a container that holds itself, say
        return []


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    return [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_sapwoods(frame.f_code)]
