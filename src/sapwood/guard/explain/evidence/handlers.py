"""Tells whether the script is about to catch an exception and go on.

An exception leaves a guarded step before the caller's `except` can see it. So the source of the callers is read. In

    try:
        step(batch)
    except torch.OutOfMemoryError:
        size //= 2

nobody would read a note. A handler that raises the exception again, keeps it or shows its traceback does want one.
"""

import ast
import traceback
from types import FrameType
from typing import Any

from sapwood import _torch
from sapwood._observe.sites import is_sapwoods, is_users
from sapwood.guard.explain.evidence import source

_SHOW_A_TRACEBACK = {"exception", "format_exc", "print_exc", "exc_info", "exit"}
_READ_THE_MESSAGE = {"str", "repr", "print", "type", "isinstance"}


def will_be_caught(error: BaseException) -> bool:
    """Tell whether a frame that is running now stands in a block which will swallow `error`."""
    is_out_of_memory = _torch.is_out_of_memory(error)
    for frame, line in traceback.walk_stack(None):
        is_scripts = is_users(frame.f_code) and "-packages" not in frame.f_code.co_filename
        # Launchers catch everything in order to report it. Of a package's handlers, only a size finder's counts.
        if is_sapwoods(frame.f_code) or not (is_scripts or is_out_of_memory):
            continue
        for statement in source.statements_at(frame.f_code.co_filename, line)[:1]:
            for block, part in source.enclosing(statement):
                if is_scripts and _is_suppressed_by(block, error, frame):
                    return True
                handler = _handler_for(error, block, part, frame)
                if handler is None:
                    continue
                if is_out_of_memory and _is_size_finders(handler, is_scripts=is_scripts):
                    return True
                if is_scripts and not _passes_it_on(handler):
                    return True
    return False


def _handler_for(error: BaseException, block: Any, part: Any, frame: FrameType) -> ast.ExceptHandler | None:
    if not isinstance(block, ast.Try) or part not in block.body:
        return None
    for handler in block.handlers:
        if handler.type is None or _is_among(error, getattr(handler.type, "elts", [handler.type]), frame):
            return handler
    return None


def _is_among(error: BaseException, classes: list[Any], frame: FrameType) -> bool:
    values = [source.looked_up(node, frame) for node in classes]
    return any(isinstance(value, type) and isinstance(error, value) for value in values)


def _is_suppressed_by(block: Any, error: BaseException, frame: FrameType) -> bool:
    if not isinstance(block, ast.With):
        return False
    calls = [item.context_expr for item in block.items if isinstance(item.context_expr, ast.Call)]
    return any(ast.unparse(call.func).endswith("suppress") and _is_among(error, call.args, frame) for call in calls)


def _is_size_finders(handler: ast.ExceptHandler, *, is_scripts: bool) -> bool:
    """Tell whether a handler picks out some exceptions to go on from."""
    catches_all = handler.type is None or ast.unparse(handler.type) == "BaseException"
    if catches_all and not is_scripts:
        return False
    always_raises = isinstance(handler.body[-1], ast.Raise)
    if always_raises and not any(isinstance(node, ast.Continue | ast.Return | ast.Break) for node in ast.walk(handler)):
        return False
    if not is_scripts and not any(word in ast.unparse(handler) for word in ("size", "oom", "memory")):
        return False
    return any(isinstance(node, ast.Raise | ast.If) for node in ast.walk(handler))


def _passes_it_on(handler: ast.ExceptHandler) -> bool:
    """Tell whether a handler may raise, exit, show the traceback, or do more with the exception than read its text."""
    for node in ast.walk(handler):
        if isinstance(node, ast.Raise):
            return True
        words = {getattr(node, "attr", None), getattr(node, "id", None), getattr(node, "arg", None)}
        if words & _SHOW_A_TRACEBACK:
            return True
        if isinstance(node, ast.Name) and node.id == handler.name and not _reads_the_message(node):
            return True
    return False


def _reads_the_message(name: Any) -> bool:
    use = name.parent
    if isinstance(use, ast.Call):
        return ast.unparse(use.func) in _READ_THE_MESSAGE
    return isinstance(use, ast.FormattedValue) or (isinstance(use, ast.Attribute) and use.attr == "args")
