"""For an exception that the loop raised itself: the tensors on which it decided to.

The loop's Python does not run again, so a replay raises if those tensors come out as they did.
"""

import ast
import math
import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any, NamedTuple

import executing
from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood._observe.sites import is_sapwoods, is_torchs
from sapwood.guard.tape.entries import Slot
from sapwood.guard.tape.places import Place, is_stand_in
from sapwood.guard.tape.tape import Tape

_ABOUT_A_VALUE = re.compile(r"\bnans?\b|\binfs?\b|infinit|finite|invalid|converge", re.IGNORECASE)


class Condition(NamedTuple):
    slot: Slot
    value: bool | None
    """The truth value that the loop saw; None if it saw a NaN or Inf."""

    def holds(self, tensor: Tensor) -> bool:
        return not tensor.isfinite().all() if self.value is None else bool(tensor) == self.value


def conditions_behind(error: BaseException, tape: Tape) -> list[Condition]:
    """What the conditions around the raising lines, or the arguments of a solver that refused them, have read."""
    found: list[Condition] = []
    for entry in _entries(error):
        frame = entry.tb_frame
        for node in _deciding(entry, error):
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            here = {e.place: e for e in tape.escapes if e.place.code is frame.f_code and e.place.line in lines}
            for escape in here.values():
                if isinstance(escape.value, bool) or not _is_finite(escape.value):
                    found.append(Condition(escape.slot, escape.value if isinstance(escape.value, bool) else None))
            for name in (each.id for each in ast.walk(node) if isinstance(each, ast.Name)):
                found += _conditions_on(frame.f_locals.get(name, frame.f_globals.get(name)), tape)
    return found


def raising_place(error: BaseException) -> Place | None:
    outside = [entry for entry in _entries(error) if not is_torchs(entry.tb_frame.f_code)]
    return Place.of(outside[-1].tb_frame, outside[-1].tb_lineno) if outside else None


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        if not (is_sapwoods(entry.tb_frame.f_code) or is_stand_in(entry.tb_frame.f_code)):
            yield entry
        entry = entry.tb_next


def _deciding(entry: TracebackType, error: BaseException) -> Iterator[Any]:
    for statement in executing.Source.for_frame(entry.tb_frame).statements_at_line(entry.tb_lineno):
        is_refusal = isinstance(error, ValueError | ArithmeticError | RuntimeError) and _ABOUT_A_VALUE.search(
            str(error)
        )
        if is_refusal and not isinstance(statement, ast.Raise) and not hasattr(statement, "body"):
            yield statement
        node: Any = statement
        while node is not None and not isinstance(node, ast.FunctionDef | ast.For):
            if isinstance(node, ast.Assert | ast.If):
                yield node.test
            node = getattr(node, "parent", None)


def _conditions_on(value: Any, tape: Tape) -> list[Condition]:
    if isinstance(value, Tensor):
        slot = tape.known(value)
        return [Condition(slot, None)] if slot is not None and exact.find([_torch.local(value)])[0] else []
    if not (
        exact.is_non_finite_number(value) or (isinstance(value, list) and any(map(exact.is_non_finite_number, value)))
    ):
        return []
    alike = [
        e for e in tape.escapes if isinstance(e.value, float) == isinstance(value, float) and not _is_finite(e.value)
    ]
    return [Condition(escape.slot, None) for escape in alike[-1:]]


def _is_finite(value: Any) -> bool:
    """An array's value, which is not kept, may have been anything."""
    return isinstance(value, int | float) and math.isfinite(value)
