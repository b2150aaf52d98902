"""Finds the tensors on which a loop decided to raise an exception of its own.

The loop's Python does not run again, so a replay raises if those tensors come out as they did. After

    if not math.isfinite(loss.item()):
        sys.exit(1)

it exits from that line whenever `loss` is NaN or Inf (`test_the_loops_own_check`).
"""

import ast
import functools
import math
import re
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import executing
from torch import Tensor
from torch.distributions import Distribution, constraints

from sapwood import _torch
from sapwood._finite import exact
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_sapwoods, is_torchs
from sapwood.watching.tape.places import CallSite, is_stand_in
from sapwood.watching.tape.slots import Slot
from sapwood.watching.tape.tape import Tape

_ABOUT_A_VALUE = re.compile(r"\bnans?\b|\binfs?\b|infinit|finite|invalid|converge", re.IGNORECASE)
"""What a solver's message says when it refuses a value, as `np.asarray_chkfinite` does."""


class Validation(NamedTuple):
    """A distribution's check of one of its parameters, or of a sample."""

    kind: type[Distribution]
    param: str
    constraint: constraints.Constraint


class Condition(NamedTuple):
    slot: Slot
    value: bool | None
    """The truth value that the loop saw; None if it saw a NaN or Inf."""
    check: "Validation | None" = None
    """Set in its place if a distribution has refused the value."""

    def holds(self, tensor: Tensor) -> bool:
        if self.value is None:
            return not tensor.isfinite().all()
        return bool(tensor) == self.value


class Raising(NamedTuple):
    """The exception that ended a step, which a replay raises again from the same line."""

    error: BaseException
    place: CallSite
    conditions: list[Condition]

    @classmethod
    def of(cls, error: BaseException, conditions: list[Condition]) -> "Raising | None":
        outside = [level for level in _levels(error) if not is_torchs(level.tb_frame.f_code)]
        if not outside:
            return None
        return cls(error, CallSite.of(outside[-1].tb_frame, outside[-1].tb_lineno), conditions)

    def raise_if_met(self, tensors: list[Tensor]) -> None:
        if (check := self.conditions[0].check) is not None:
            self.place.call(None, _check_again, (self.error, object.__new__(check.kind), *check[1:], *tensors), {})
            return
        # Only the replay's own tensors may be among the variables of the raising frame, where blame looks.
        raise_if = functools.partial(_raise_if, self.error, [each.holds for each in self.conditions])
        self.place.call(None, raise_if, tensors, {})

    def raise_in_place_of(self, caught: Exception) -> None:
        """Raise the loop's error, if the loop caught an exception like `caught` and raised its own from that."""
        error = self.error
        if type(caught) is not type(error) and type(caught) is type(error.__cause__ or error.__context__):
            self.place.call(None, _raise_if, (error, []), {})


def conditions_behind(error: BaseException, tape: Tape) -> list[Condition]:
    """Find what the conditions around the raising lines, or the arguments of a solver that refused them, have read."""
    if (refused := _refused_by_distribution(error, tape)) is not None:
        return [refused]
    found: list[Condition] = []
    for level in _levels(error):
        frame = level.tb_frame
        for node in _deciding(level, error):
            for test in node, *_tests_that_chose(node):
                found += _escaped_in(test, frame, tape)
            for part in ast.walk(node):
                if isinstance(part, ast.Name):
                    found += _conditions_on(frame.f_locals.get(part.id, frame.f_globals.get(part.id)), tape)
    return found


def _refused_by_distribution(error: BaseException, tape: Tape) -> Condition | None:
    """Give the check that a finite value has failed, such as a negative scale. A NaN is followed as any other is."""
    levels = list(_levels(error))
    if not levels or not is_torchs(levels[-1].tb_frame.f_code):
        return None
    variables = variables_of(levels[-1].tb_frame)
    owner, value = variables.get("self"), variables.get("value")
    constraint = variables.get("constraint", variables.get("support"))
    if not (
        isinstance(owner, Distribution) and isinstance(constraint, constraints.Constraint) and "valid" in variables
    ):
        return None
    slot = tape.known(value)
    if slot is None or not isinstance(value, Tensor) or exact.find([value])[0]:
        return None
    # Bounds for each row would stay those of the live batch, and so a replay on other rows could blame any.
    if any(isinstance(bound, Tensor) and bound.numel() > 1 for bound in vars(constraint).values()):
        return None
    return Condition(slot, False, Validation(type(owner), variables.get("param", "sample"), constraint))


def _check_again(error: BaseException, self: Distribution, param: str, constraint: Any, value: Tensor) -> None:
    """Check as a distribution does. The variables have the names of torch's, by which blame reads them."""
    valid = constraint.check(value)
    if not valid.all():
        raise type(error).__new__(type(error), *error.args)


def _tests_that_chose(node: Any) -> Iterator[Any]:
    """Yield the tests of the function's earlier `if`s under which a variable of `node` is set.

    An adaptive solver has `if not dt.isfinite(): dt = 0`, and then asserts that `dt` is not 0.
    """
    names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    function = node
    while function is not None and not isinstance(function, ast.FunctionDef | ast.Module):
        function = getattr(function, "parent", None)
    for choice in ast.walk(function) if function is not None else ():
        if not isinstance(choice, ast.If) or (choice.end_lineno or choice.lineno) >= node.lineno:
            continue
        parts = [part for part in ast.walk(choice) if isinstance(part, ast.Name)]
        if any(isinstance(part.ctx, ast.Store) and part.id in names for part in parts):
            yield choice.test


def _raise_if(error: BaseException, conditions: list[Callable[[Tensor], bool]], *tensors: Tensor) -> None:
    if all(holds(tensor) for holds, tensor in zip(conditions, tensors, strict=True)):
        raise type(error).__new__(type(error), *error.args)


def _levels(error: BaseException) -> Iterator[TracebackType]:
    """Yield the levels of a traceback that are not Sapwood's, outermost first."""
    level = error.__traceback__
    while level is not None:
        code = level.tb_frame.f_code
        if not (is_sapwoods(code) or is_stand_in(code)):
            yield level
        level = level.tb_next


def _deciding(level: TracebackType, error: BaseException) -> Iterator[Any]:
    """Yield the tests that a level's line stands under, and the line itself if it has had a value refused."""
    is_refusal = isinstance(error, ValueError | ArithmeticError | RuntimeError) and _ABOUT_A_VALUE.search(str(error))
    for statement in executing.Source.for_frame(level.tb_frame).statements_at_line(level.tb_lineno):
        if is_refusal and not isinstance(statement, ast.Raise) and not hasattr(statement, "body"):
            yield statement
        node: Any = statement
        while node is not None and not isinstance(node, ast.FunctionDef | ast.For):
            if isinstance(node, ast.Assert | ast.If):
                yield node.test
            node = getattr(node, "parent", None)


def _escaped_in(node: Any, frame: FrameType, tape: Tape) -> Iterator[Condition]:
    """Yield the truth values and the bad numbers that the lines of `node` last took from tensors."""
    lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
    latest = {escape.place: escape for escape in tape.escapes}
    for place, escape in latest.items():
        if place.code is not frame.f_code or place.line not in lines:
            continue
        if isinstance(escape.value, bool):
            yield Condition(escape.slot, escape.value)
        elif not _is_finite(escape.value):
            yield Condition(escape.slot, None)


def _conditions_on(value: Any, tape: Tape) -> list[Condition]:
    """Give the condition that a variable's value is bad, if it is and the tape knows where it came from."""
    if isinstance(value, Tensor):
        slot = tape.known(value)
        if slot is not None and exact.find([_torch.local(value)])[0]:
            return [Condition(slot, None)]
        return []
    numbers = value if isinstance(value, list) else [value]
    if not any(map(exact.is_non_finite_number, numbers)):
        return []
    for escape in reversed(tape.escapes):
        is_alike = isinstance(escape.value, float) == isinstance(value, float)
        if is_alike and not _is_finite(escape.value):
            return [Condition(escape.slot, None)]
    return []


def _is_finite(value: Any) -> bool:
    """Whether an escaped value is known to be finite. An array's, which is not kept, may have been anything."""
    return isinstance(value, int | float) and math.isfinite(value)
