"""The options of a drawing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from sapwood.program.graph.routes import Route
from sapwood.program.graph.selection import is_whole

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]


@dataclass(frozen=True)
class View:
    highlight: tuple[re.Pattern[str], ...] = ()
    depth: int | None = None
    backward: bool = False
    block: int | None = None
    route: Route = field(default_factory=Route)

    def __post_init__(self) -> None:
        if self.depth is not None and not (is_whole(self.depth) and self.depth >= 0):
            raise ValueError(f"depth must be a number of module levels, 0 or more, or None; found {self.depth!r}")


def compiled(highlight: Patterns) -> tuple[re.Pattern[str], ...]:
    patterns = []
    for pattern in [highlight] if isinstance(highlight, str | re.Pattern) else highlight or ():
        try:
            patterns.append(re.compile(pattern))
        except (re.error, TypeError) as error:
            raise ValueError(f"highlight takes regular expressions, and {pattern!r} is not one: {error}") from None
    return tuple(patterns)
