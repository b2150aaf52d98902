"""What the instruction that a frame is running says about its call. It needs no source file."""

import bisect
import dis
import functools
from types import CodeType, FrameType
from typing import NamedTuple


class Arguments(NamedTuple):
    """How a call is written: the number of its arguments, and the names of those that are keywords."""

    total: int
    keywords: tuple[str, ...]


def drops_result(frame: FrameType) -> bool:
    """Tell whether `frame` is in a call or an operation that is a whole statement, as `x.relu()` or `x + 1` is."""
    instructions, at = _position(frame)
    if not instructions[at].opname.startswith(("CALL", "BINARY_OP")):
        return False
    return instructions[at + 1].opname == "POP_TOP"


def arguments(frame: FrameType) -> Arguments:
    """Describe the call that `frame` is in. One with `*` or `**` counts as having no arguments."""
    instructions, at = _position(frame)
    call = instructions[at]
    if call.opname == "CALL_KW":  # since Python 3.13
        return Arguments(call.argval, instructions[at - 1].argval)
    if call.opname != "CALL":
        return Arguments(0, ())
    before = instructions[at - 2] if instructions[at - 1].opname == "PRECALL" else instructions[at - 1]
    if before.opname == "KW_NAMES" and before.arg is not None:
        return Arguments(call.argval, frame.f_code.co_consts[before.arg])
    return Arguments(call.argval, ())


def _position(frame: FrameType) -> tuple[list[dis.Instruction], int]:
    instructions = _instructions(frame.f_code)
    at = bisect.bisect_right(instructions, frame.f_lasti, key=lambda instruction: instruction.offset) - 1
    if instructions[at].opname == "PRECALL":  # in which Python 3.11 makes a call that it has specialised
        at += 1
    return instructions, at


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
