"""Puts an exception about a value into words."""

import dataclasses
import re
import textwrap
import traceback
from typing import Any

from sapwood._observe.sites import is_users
from sapwood._text import printable
from sapwood.guard.finding import Finding
from sapwood.guard.replay.limits import Refusal, Refused
from sapwood.guard.report import wording
from sapwood.guard.report.places import first_indices, number, positions, quote

_LONGEST = 120
_CPP_CHECK = re.compile(r"^\[enforce fail at [^]]*\] .*?\. (?=\S)")
"""What the CPU's allocator puts before its message."""


def name_of(error: BaseException) -> str:
    return type(error).__name__.lstrip("_")


def summary(error: BaseException) -> str:
    """An exception's type and the beginning of its text.

    >>> summary(ValueError("It is NaN. To go on, pass strict=False.")), summary(SystemExit())
    ('ValueError: It is NaN', 'SystemExit')
    """
    message = _CPP_CHECK.sub("", str(error).strip())
    sentence = message.partition("\n")[0].partition(". ")[0].rstrip(".:")
    while len(sentence) > _LONGEST and (shorter := re.sub(r" ?\([^()]*\):?", "", sentence)) != sentence:
        sentence = shorter
    text = textwrap.shorten(printable(sentence, 400), _LONGEST, placeholder=" [...]")
    return f"{name_of(error)}: {text}" if text else name_of(error)


def with_refusal(finding: Finding, refusal: Refusal, error: BaseException) -> Finding:
    """`finding`, naming the call that refused a value."""
    value, site = refusal.value, refusal.site
    if value is None:
        because, fix = f"it raised {summary(error)}", None
    elif value.noun == "matrix":
        because, fix = f"the matrix{positions(value.bad)} is finite, but {value.limit}", value.fix
    else:
        because, fix = f"{value.noun}{_shown(value)}{positions(value.bad)}; {value.limit}", value.fix
    if refusal.call is not None and site.op == "linalg_check_errors":
        site = site._replace(op=refusal.call.args[1].removeprefix("torch.").replace(".", "_"))
    phase: Any = site.cause_phase
    place = wording.at_site(site)
    if refusal.is_check and value is not None:
        place["origin"] = place["origin"].replace(site.op, f"the check of {value.noun}", 1)
    return dataclasses.replace(finding, phase=phase, reproduced=True, because=because, fix=fix, **place)


def _shown(value: Refused) -> str:
    """The first refused value, with the digits that tell it from a round limit."""
    held = value.values[first_indices(value.bad)[0]]
    if held.dim():
        return " is invalid"
    item = held.item()
    text = str(item) if isinstance(item, int) else number(item, 8 if number(item) in ("1", "-1") else 5)
    return f" is {text}" if "'s" in value.noun else f" {text}"


def unexplained(finding: Finding, error: BaseException) -> Finding:
    """`finding`, with no more than the place where the exception was raised."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code)]
    file, line = (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else (None, None)
    origin = "an exception; no NaN, Inf or invalid value was found behind it"
    return dataclasses.replace(finding, file=file, line=line, origin=origin, source=quote(file, line))
