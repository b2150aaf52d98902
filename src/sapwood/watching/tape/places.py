"""A line of source as a function, so that a call can be made from it again."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users

_PARAMETERS = ("self", "function", "args", "kwargs")


def _template() -> CodeType:
    tree = ast.parse(f"lambda {', '.join(_PARAMETERS)}: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):  # a traceback would underline these columns of the user's line
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code: CodeType = compile(tree, "", "eval").co_consts[0]
    return code


@dataclass(frozen=True, slots=True)
class Place:
    """`call(module, function, args, kwargs)` runs in a frame that has this file, line and function name.

    So a warning, a traceback and the guard's own reading of the stack all see the user's line, and not ours.
    """

    code: CodeType
    line: int
    is_users: bool
    call: Callable[[Any, Callable[..., Any], Any, Any], Any]

    @classmethod
    def of(cls, frame: FrameType, line: int) -> "Place":
        code = frame.f_code
        names = {"co_filename": code.co_filename, "co_name": code.co_name, "co_qualname": code.co_qualname}
        stand_in = _TEMPLATE.replace(co_firstlineno=max(line, 1), **names)  # type: ignore[arg-type]
        return cls(code, line, is_users(code), FunctionType(stand_in, frame.f_globals))


class Places:
    """The places of frames, each made once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Place] = {}

    def at(self, frame: FrameType) -> Place:
        key = id(frame.f_code), frame.f_lasti
        return self._known.get(key) or self._known.setdefault(key, Place.of(frame, frame.f_lineno or 0))

    def of_user(self, frame: FrameType) -> tuple[Place, Any]:
        """The innermost place of a user's from `frame` outwards, and its module if it is in a `forward`."""
        found: FrameType | None = frame
        while found is not None:
            if (place := self.at(found)).is_users:
                return place, variables_of(found).get("self") if place.code.co_name == "forward" else None
            found = found.f_back
        return self.at(frame), None


def is_stand_in(code: CodeType) -> bool:
    return code.co_varnames == _PARAMETERS and code.co_code == _TEMPLATE.co_code


_TEMPLATE = _template()
