"""The lines of text on a drawing's nodes."""

import re
import textwrap
from collections import Counter

from sapwood._text import counted, printable
from sapwood.program.record import UNTYPED
from sapwood.program.render.flow import Value
from sapwood.program.render.folding import Box, shared_start
from sapwood.program.render.listing import tensor_type

_MAX_LINE = 80
_SUMMARY_WIDTH = 56


def of_values(values: list[Value]) -> tuple[str, ...]:
    variable = values[0].variable
    if len(values) > 1:
        connected = any(value.writer or value.readers for value in values)
        return _lines(variable.name, f"and {len(values) - 1:,} more", "" if connected else "unconnected")
    kind = "" if variable.kind in ("dense", UNTYPED) else variable.kind
    return _lines(variable.name, f"{kind} {tensor_type(variable)}".strip() if values[0].declared else "not declared")


def of_box(box: Box, *, with_result: bool) -> tuple[str, ...]:
    """`with_result` adds the type of what the box makes, for where that has no node of its own."""
    result = _result(box) if with_result else ""
    if not box.folded:
        return _lines(box.steps[0].operator.type, result)
    size = counted(len(box.members), "operator")
    if box.title is not None:
        return _lines(box.title, ", ".join(filter(None, [size, result])))
    types = Counter(step.operator.type for step in box.steps).most_common()
    summary = ", ".join(name if count == 1 else f"{count} {name}" for name, count in types[:_MAX_LINE])
    rows = textwrap.wrap(summary, _SUMMARY_WIDTH, max_lines=2, placeholder=" ...")
    return _lines(_span(box), *rows, ", ".join(filter(None, [size, result])))


def of_damage(damage: str) -> tuple[str, ...]:
    return _lines("the damage:" if damage else "the damage", *textwrap.wrap(damage, _SUMMARY_WIDTH, max_lines=2))


def _result(box: Box) -> str:
    """The type of the last value that goes on to another box of the same phase."""
    inside, phase = set(box.members), box.section[0]
    for value in (value for step in reversed(box.steps) for value in step.writes):
        if value.is_result or any(step not in inside and step.operator.phase == phase for step in value.readers):
            return tensor_type(value.variable)
    return ""


def _span(box: Box) -> str:
    """Where a run of operators lies, told by its modules or else by its weights."""
    names = [step.operator.module for step in box.steps if step.operator.module]
    if not names:
        names = [v.variable.name for step in box.members for v in step.reads + step.writes if v.variable.persistable]
        if shared := shared_start([re.split(r"(?=[/.])", name)[:-1] for name in names]):
            return "".join(shared)
        names = [name.lstrip("/").partition("/")[0] for name in names]
    ends = dict.fromkeys(printable(name, _MAX_LINE // 2 - 2) for name in names[:1] + names[-1:])
    return " to ".join(ends)


def _lines(*lines: str) -> tuple[str, ...]:
    return tuple(printable(line, _MAX_LINE) for line in lines if line)
