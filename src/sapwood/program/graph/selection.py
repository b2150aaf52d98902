"""What the options `backward` and `block` choose, for the listing and the drawing alike."""

from numbers import Integral

from sapwood.program.record import Block, Operator, Record, Variable


def is_whole(number: object) -> bool:
    """Whether this is an integer, of Python or NumPy. `True` is more likely a mistake than 1."""
    return isinstance(number, Integral) and not isinstance(number, bool)


def chosen_blocks(program: Record, block: int | None) -> tuple[Block, ...]:
    if block is None:
        return program.blocks
    if not is_whole(block) or not 0 <= block < len(program.blocks):
        raise ValueError(f"block must be the index of a block, from 0 to {len(program.blocks) - 1}; found {block!r}")
    return (program.blocks[block],)


def is_shown(operator: Operator, backward: bool) -> bool:
    return backward or operator.phase == "forward"


def shown_variables(program: Record, backward: bool) -> list[list[Variable]]:
    """For each block, its variables without those that serve only the hidden operators."""
    if backward:
        return [list(block.variables) for block in program.blocks]
    used: set[str] = set()
    used_later: set[str] = set()
    for block in program.blocks:
        for operator in block.operators:
            (used if operator.phase == "forward" else used_later).update(operator.reads, operator.writes)

    def shown(variable: Variable) -> bool:
        if variable.role == "gradient":
            return variable.name in used
        return variable.name in used or variable.name not in used_later or variable.persistable

    return [list(filter(shown, block.variables)) for block in program.blocks]
