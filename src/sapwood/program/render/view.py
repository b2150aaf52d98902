"""The options of a listing or a drawing, and the part of a program that they choose."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

from sapwood.program.record import Block, Operator, Record, Variable

Patterns = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]


@dataclass(frozen=True)
class MarkedWay:
    """A way through block 0 to mark: the positions of its operators, and the names of the variables where it ends.

    `start`, an operator's position or a variable's name, is never folded away. `caption` is written on that operator.
    `damage` is written on what the operator at the position `end` makes.
    """

    start: int | str | None = None
    operators: frozenset[int] = frozenset()
    variables: frozenset[str] = frozenset()
    caption: str = ""
    end: int | None = None
    damage: str = ""


@dataclass(frozen=True)
class View:
    highlight: tuple[re.Pattern[str], ...] = ()
    depth: int | None = None
    backward: bool = False
    block: int | None = None
    route: MarkedWay = MarkedWay()

    def __post_init__(self) -> None:
        if self.depth is not None and not _is_index(self.depth):
            raise ValueError(f"depth must be a number of module levels, 0 or more, or None; found {self.depth!r}")

    def blocks(self, program: Record) -> tuple[Block, ...]:
        if self.block is None:
            return program.blocks
        if not _is_index(self.block) or self.block >= len(program.blocks):
            last = len(program.blocks) - 1
            raise ValueError(f"block must be the index of a block, from 0 to {last}; found {self.block!r}")
        return (program.blocks[self.block],)

    def shows(self, operator: Operator) -> bool:
        return self.backward or operator.phase == "forward"

    def variables(self, program: Record) -> list[list[Variable]]:
        """For each block, its variables without those that serve only the hidden operators."""
        used: set[str] = set()
        used_later: set[str] = set()
        for block in program.blocks:
            for operator in block.operators:
                (used if self.shows(operator) else used_later).update(operator.reads, operator.writes)

        def is_shown(variable: Variable) -> bool:
            is_for_later = variable.role == "gradient" or (variable.name in used_later and not variable.persistable)
            return self.backward or variable.name in used or not is_for_later

        return [list(filter(is_shown, block.variables)) for block in program.blocks]


def compiled(highlight: Patterns) -> tuple[re.Pattern[str], ...]:
    patterns = []
    for pattern in [highlight] if isinstance(highlight, str | re.Pattern) else highlight or ():
        try:
            patterns.append(re.compile(pattern))
        except (re.error, TypeError) as error:
            raise ValueError(f"highlight takes regular expressions, and {pattern!r} is not one: {error}") from None
    return tuple(patterns)


def _is_index(number: object) -> bool:
    """Whether this is an integer from 0 on, of Python or NumPy. `True` is more likely a mistake than 1."""
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= 0
