"""Makes a function of a line of source, so that a call can be made from that line again."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_users

_PARAMETERS = ("self", "function", "args", "kwargs")
_ABOUT_A_MODULE = ("__name__", "__file__", "__package__", "__loader__", "__spec__", "__warningregistry__")
"""The globals that a warning or a traceback reads from a frame."""
_MOST_PLACES = 8192
"""Past this the cache starts afresh (`test_generated_code_does_not_fill_the_cache`)."""


def _template() -> CodeType:
    tree = ast.parse(f"lambda {', '.join(_PARAMETERS)}: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):  # a traceback would underline these columns of the user's line
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code: CodeType = compile(tree, "", "eval").co_consts[0]
    return code


@dataclass(frozen=True, slots=True, eq=False)
class CallSite:
    """A place in the source. `call(module, function, args, kwargs)` makes a call from a frame that stands there.

    So a warning, a traceback and the guard's own reading of the stack all see the user's line, and not ours.
    """

    code: CodeType
    line: int
    is_users: bool
    call: Callable[[Any, Callable[..., Any], Any, Any], Any]

    @classmethod
    def of(cls, frame: FrameType, line: int, namespace: dict[str, Any] | None = None) -> "CallSite":
        """Make the place of a `line` in `frame`. Its stand-in has the globals `namespace`, and never the frame's own.

        Those would keep alive all that a finished script has made (`test_the_globals_of_finished_code_are_freed`).
        """
        code = frame.f_code
        stand_in = _TEMPLATE.replace(
            co_filename=code.co_filename,
            co_name=code.co_name,
            co_qualname=code.co_qualname,
            co_firstlineno=max(line, 1),
        )
        return cls(code, line, is_users(code), FunctionType(stand_in, namespace or _namespace_of(frame)))


class Places:
    """Gives the places of frames, and makes each once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], CallSite] = {}
        """By the id of the code, which the place keeps alive, and the position in it."""
        self._namespaces: dict[str, dict[str, Any]] = {}
        """One for each file, so that a warning which is shown once is shown once."""

    def at(self, frame: FrameType) -> CallSite:
        """Give the place that `frame` stands at."""
        return self._known.get((id(frame.f_code), frame.f_lasti)) or self._add(frame)

    def of_user(self, frame: FrameType) -> tuple[CallSite, Any]:
        """Give the innermost place of a user's from `frame` outwards, and its module if it is in a `forward`."""
        outer: FrameType | None = frame
        while outer is not None:
            place = self._known.get((id(outer.f_code), outer.f_lasti)) or self._add(outer)
            if place.is_users and place.code.co_name == "forward":
                return place, variables_of(outer).get("self")
            if place.is_users:
                return place, None
            outer = outer.f_back
        return self.at(frame), None

    def _add(self, frame: FrameType) -> CallSite:
        if len(self._known) >= _MOST_PLACES:
            self._known.clear()
            self._namespaces.clear()
        namespace = self._namespaces.setdefault(frame.f_code.co_filename, _namespace_of(frame))
        place = CallSite.of(frame, frame.f_lineno or 0, namespace)
        self._known[id(frame.f_code), frame.f_lasti] = place
        return place


def is_stand_in(code: CodeType) -> bool:
    """Whether `code` is that of a `CallSite.call`."""
    return code.co_varnames == _PARAMETERS and code.co_code == _TEMPLATE.co_code


def _namespace_of(frame: FrameType) -> dict[str, Any]:
    """Copy what says which module a frame is in. An import from C needs the builtins too."""
    namespace = {name: frame.f_globals[name] for name in _ABOUT_A_MODULE if name in frame.f_globals}
    namespace["__builtins__"] = frame.f_builtins
    return namespace


_TEMPLATE = _template()
