"""For an exception that the loop raised itself: the tensors on which it decided to.

The loop's Python does not run again, so a replay raises if those tensors come out as they did.
"""

import ast
import functools
import math
import re
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

import executing
from torch import Tensor

from sapwood import _torch
from sapwood._finite import exact
from sapwood._observe.sites import is_sapwoods, is_torchs
from sapwood.watching.tape.entries import Slot
from sapwood.watching.tape.places import Place, is_stand_in
from sapwood.watching.tape.tape import Tape

_ABOUT_A_VALUE = re.compile(r"\bnans?\b|\binfs?\b|infinit|finite|invalid|converge", re.IGNORECASE)


class Condition(NamedTuple):
    slot: Slot
    value: bool | None
    """The truth value that the loop saw; None if it saw a NaN or Inf."""

    def holds(self, tensor: Tensor) -> bool:
        return not tensor.isfinite().all() if self.value is None else bool(tensor) == self.value


class Ending(NamedTuple):
    """The exception that ended a step, which a replay raises again from the same line."""

    error: BaseException
    place: Place
    conditions: list[Condition]

    @classmethod
    def of(cls, error: BaseException, conditions: list[Condition]) -> "Ending | None":
        outside = [entry for entry in _entries(error) if not is_torchs(entry.tb_frame.f_code)]
        return cls(error, Place.of(outside[-1].tb_frame, outside[-1].tb_lineno), conditions) if outside else None

    def raise_if_met(self, tensors: list[Tensor]) -> None:
        # Only the replay's own tensors may be among the variables of the raising frame, where blame looks.
        raise_if = functools.partial(_raise_if, self.error, [each.holds for each in self.conditions])
        self.place.call(None, raise_if, tensors, {})

    def raise_in_place_of(self, caught: Exception) -> None:
        """The loop may have caught a call's exception, and raised another from it."""
        error = self.error
        if type(caught) is not type(error) and type(caught) is type(error.__cause__ or error.__context__):
            self.place.call(None, _raise_if, (error, []), {})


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


def _raise_if(error: BaseException, conditions: list[Callable[[Tensor], bool]], *tensors: Tensor) -> None:
    if all(holds(tensor) for holds, tensor in zip(conditions, tensors, strict=True)):
        raise type(error).__new__(type(error), *error.args)


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        if not (is_sapwoods(entry.tb_frame.f_code) or is_stand_in(entry.tb_frame.f_code)):
            yield entry
        entry = entry.tb_next


def _deciding(entry: TracebackType, error: BaseException) -> Iterator[Any]:
    is_refusal = isinstance(error, ValueError | ArithmeticError | RuntimeError) and _ABOUT_A_VALUE.search(str(error))
    for statement in executing.Source.for_frame(entry.tb_frame).statements_at_line(entry.tb_lineno):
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
    if not any(map(exact.is_non_finite_number, value if isinstance(value, list) else [value])):
        return []
    alike = [e for e in tape.escapes if isinstance(e.value, float) == isinstance(value, float)]
    return [Condition(escape.slot, None) for escape in alike if not _is_finite(escape.value)][-1:]


def _is_finite(value: Any) -> bool:
    """An array's value, which is not kept, may have been anything."""
    return isinstance(value, int | float) and math.isfinite(value)
