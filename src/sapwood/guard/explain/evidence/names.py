"""Finds what the user calls a tensor: in a model, or in the variables of the frames that an exception went through."""

import itertools
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._loop.training import Training
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users

_DEEPEST = 3
"""How far into a variable tensors are looked for. `trainer.history["loss"][7]` takes three."""
_MOST_VISITS = 20_000
"""How many items of one variable are looked at. A dataset may have millions."""


class Name(NamedTuple):
    text: str
    kind: Literal["parameter", "buffer", "attribute", "unregistered", "variable"] = "variable"
    """An attribute is a plain tensor of a module. An unregistered weight is one of a module in a list or a dict."""
    container: Any = None
    """The attribute's value, for those two."""
    owner: nn.Module | CodeType | None = None
    """The module that has it, or the code whose variable it is."""


def names_in_models(training: Training) -> dict[int, Name]:
    """Name by id each tensor that the models hold, also those that they have not registered."""
    names = {id(tensor): Name(text, "parameter") for text, tensor in training.named_parameters()}
    for prefix, module in training.named_modules():
        for attribute, tensor in module.named_buffers(recurse=False):
            names.setdefault(id(tensor), Name(prefix + attribute, "buffer", owner=module))
        tables = set(map(id, _torch.members(module)))
        for attribute, value in vars(module).items():
            if id(value) in tables or attribute.startswith("_"):
                continue
            for text, tensor in tensors_within(prefix + attribute, value):
                is_weight = isinstance(tensor, nn.Parameter)
                names.setdefault(id(tensor), Name(text, "unregistered" if is_weight else "attribute", value, module))
    return names


def names_in_frames(frames: Iterable[FrameType]) -> dict[int, Name]:
    """Name by id each tensor in the variables of `frames`. The shortest way gives the name, then the outermost."""
    names: dict[int, Name] = {}
    for frame, variable, value in variables_in(frames):
        for text, tensor in tensors_within(variable, value):
            known = names.get(id(tensor))
            if known is None or _depth(text) <= _depth(known.text):
                names[id(tensor)] = Name(text, owner=frame.f_code)
    return names


def users_frames(error: BaseException) -> list[FrameType]:
    """List the user's frames that `error` has left, and those that are still running above them, innermost first."""
    left = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    above = [frame for frame, _ in traceback.walk_stack(None) if "-packages" not in frame.f_code.co_filename]
    return [frame for frame in dict.fromkeys([*reversed(left), *above]) if is_users(frame.f_code)]


def variables_in(frames: Iterable[FrameType]) -> Iterator[tuple[FrameType, str, Any]]:
    """Go through the variables of `frames`, and then through the globals that their code refers to."""
    frames = list(frames)
    for frame in frames:
        if _is_stand_in(frame):
            continue
        for name, value in variables_of(frame).items():
            if not name.startswith(("_", ".")):
                yield frame, name, value
    for frame in frames:
        for name in frame.f_code.co_names:
            if name in frame.f_globals and not name.startswith("_"):
                yield frame, name, frame.f_globals[name]


def tensors_within(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in containers, modules and plain objects, each with an expression for it."""
    pending = deque([(name, value, 0)])
    room = _MOST_VISITS
    while pending:
        text, item, depth = pending.popleft()
        if issubclass(type(item), Tensor):
            yield text, item
        elif depth < _DEEPEST:
            for suffix, part in itertools.islice(_parts(item), room):
                pending.append((text + suffix, part, depth + 1))
                room -= 1


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds directly. None of the value's own code runs."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((f"[{key!r}]" if type(key) in (str, int) else "[...]", item) for key, item in dict.items(value))
    elif kind in (list, deque) or issubclass(kind, tuple):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif kind.__dictoffset__ and not issubclass(kind, type | ModuleType | Optimizer):
        attributes = object.__getattribute__(value, "__dict__")
        if issubclass(kind, nn.Module) and "_modules" in attributes:
            for table in _torch.members(value):
                yield from ((f".{key}", item) for key, item in table.items())
        yield from ((f".{key}", item) for key, item in attributes.items() if not str(key).startswith("_"))


def _is_stand_in(frame: FrameType) -> bool:
    """Tell whether this is one of the frames from which the watch makes a call, as from the user's line."""
    return frame.f_code.co_varnames == ("self", "function", "args", "kwargs")


def _depth(text: str) -> int:
    return text.count(".") + text.count("[")
