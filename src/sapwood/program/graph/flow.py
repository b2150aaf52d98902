"""A program's data flow: which write each read sees. A name may be written many times, so each write is a value."""

from dataclasses import dataclass, field

from sapwood.program.graph.selection import chosen_blocks, is_shown, shown_variables
from sapwood.program.record import MAX_NESTING, Block, Operator, Record, Variable


@dataclass(slots=True, eq=False)
class Value:
    """What a variable holds between two writes. Without a writer, it came from outside."""

    variable: Variable
    block: int
    declared: bool = True
    writer: "FlowOperator | None" = None
    readers: list["FlowOperator"] = field(default_factory=list)
    is_result: bool = False


@dataclass(slots=True, eq=False)
class FlowOperator:
    """An operator with its values. `bodies` holds the last step of each block that it runs."""

    operator: Operator
    block: int
    position: int
    reads: list[Value]
    writes: list[Value] = field(default_factory=list)
    bodies: list["FlowOperator"] = field(default_factory=list)

    def predecessors(self) -> list["FlowOperator"]:
        return [value.writer for value in self.reads if value.writer] + self.bodies


@dataclass(frozen=True)
class Flow:
    """`steps` are in an order in which they could run: a body comes before the operator that runs it."""

    steps: list[FlowOperator]
    values: list[Value]


def flow(program: Record, *, backward: bool, block: int | None = None) -> Flow:
    blocks = chosen_blocks(program, block)
    follower = _Follower(program, backward, {each.index for each in blocks})
    for each in blocks:
        follower.visit(each, 0)
    shown = shown_variables(program, backward)
    for each in blocks:
        for variable in shown[each.index]:
            follower.current(each.index, variable.name)  # a variable that nothing uses still has a value
        for name in each.results:
            if value := follower.latest.get((follower.home(each.index, name), name)):
                value.is_result = True
    return Flow(follower.steps, follower.values)


class _Follower:
    def __init__(self, program: Record, backward: bool, waiting: set[int]) -> None:
        self.program, self.backward, self.waiting = program, backward, waiting
        self.declared = [{variable.name: variable for variable in block.variables} for block in program.blocks]
        self.first_block = {v.name: block.index for block in reversed(program.blocks) for v in block.variables}
        self.latest: dict[tuple[int, str], Value] = {}
        self.steps: list[FlowOperator] = []
        self.values: list[Value] = []

    def visit(self, block: Block, depth: int) -> FlowOperator | None:
        """Follow a block that is still waiting, and give its last step."""
        if block.index not in self.waiting or depth > MAX_NESTING:
            return None
        self.waiting.remove(block.index)
        step = None
        for position, operator in enumerate(block.operators):
            if not is_shown(operator, self.backward):
                continue
            reads = [self.current(block.index, name) for name in dict.fromkeys(operator.reads)]
            step = FlowOperator(operator, block.index, position, reads)
            for value in reads:
                value.readers.append(step)
            ends = [self.visit(self.program.blocks[body], depth + 1) for body in operator.blocks]
            step.bodies = [end for end in ends if end]
            step.writes = [self._new(block.index, name, step) for name in dict.fromkeys(operator.writes)]
            self.steps.append(step)
        return step

    def current(self, block: int, name: str) -> Value:
        return self.latest.get((self.home(block, name), name)) or self._new(block, name, None)

    def home(self, block: int, name: str) -> int:
        """The block that declares `name`, or -1. Paddle's gradient blocks also see blocks that are not around them."""
        while block != -1 and name not in self.declared[block]:
            block = self.program.blocks[block].parent
        return self.first_block.get(name, -1) if block == -1 else block

    def _new(self, block: int, name: str, writer: FlowOperator | None) -> Value:
        home = self.home(block, name)
        if home == -1:
            value = Value(Variable(name), block, declared=False, writer=writer)
        else:
            value = Value(self.declared[home][name], home, writer=writer)
        self.latest[home, name] = value
        self.values.append(value)
        return value
