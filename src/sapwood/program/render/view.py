"""The options of a drawing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]


@dataclass(frozen=True)
class Route:
    """A way through block 0 to mark: the positions of its operators, and the names of the variables where it ends.

    `start`, an operator's position or a variable's name, is never folded away. `caption` is written on that operator.
    """

    start: int | str | None = None
    operators: frozenset[int] = frozenset()
    variables: frozenset[str] = frozenset()
    caption: str = ""


@dataclass(frozen=True)
class View:
    highlight: tuple[re.Pattern[str], ...] = ()
    depth: int | None = None
    backward: bool = False
    block: int | None = None
    route: Route = Route()

    def __post_init__(self) -> None:
        if self.depth is not None and not (is_whole(self.depth) and self.depth >= 0):
            raise ValueError(f"depth must be a number of module levels, 0 or more, or None; found {self.depth!r}")


def is_whole(number: object) -> bool:
    """Whether this is an integer, of Python or NumPy. `True` is more likely a mistake than 1."""
    return isinstance(number, Integral) and not isinstance(number, bool)


def compiled(highlight: Patterns) -> tuple[re.Pattern[str], ...]:
    patterns = []
    for pattern in [highlight] if isinstance(highlight, str | re.Pattern) else highlight or ():
        try:
            patterns.append(re.compile(pattern))
        except (re.error, TypeError) as error:
            raise ValueError(f"highlight takes regular expressions, and {pattern!r} is not one: {error}") from None
    return tuple(patterns)
