"""A program's data flow: which write each read sees. A name may be written many times, so each write is a value."""

from dataclasses import dataclass, field

from sapwood.program.record import MAX_NESTING, Block, Operator, Record, Variable
from sapwood.program.render.view import View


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


class Flow:
    """What `view` shows. `steps` are in an order in which they could run: a body before the operator that runs it."""

    def __init__(self, program: Record, view: View) -> None:
        self.program, self.view = program, view
        self.steps: list[FlowOperator] = []
        self.values: list[Value] = []
        self._waiting = {block.index for block in view.blocks(program)}
        self._declared = [{variable.name: variable for variable in block.variables} for block in program.blocks]
        self._first_block = {v.name: block.index for block in reversed(program.blocks) for v in block.variables}
        self._latest: dict[tuple[int, str], Value] = {}
        for block in view.blocks(program):
            self._visit(block, 0)
        shown = view.variables(program)
        for block in view.blocks(program):
            for variable in shown[block.index]:
                self._current(block.index, variable.name)  # a variable that nothing uses still has a value
            for name in block.results:
                if value := self._latest.get((self._home(block.index, name), name)):
                    value.is_result = True

    def _visit(self, block: Block, depth: int) -> FlowOperator | None:
        """Follow a block that is still waiting, and give its last step."""
        if block.index not in self._waiting or depth > MAX_NESTING:
            return None
        self._waiting.remove(block.index)
        step = None
        for position, operator in enumerate(block.operators):
            if not self.view.shows(operator):
                continue
            reads = [self._current(block.index, name) for name in dict.fromkeys(operator.reads)]
            step = FlowOperator(operator, block.index, position, reads)
            for value in reads:
                value.readers.append(step)
            ends = [self._visit(self.program.blocks[body], depth + 1) for body in operator.blocks]
            step.bodies = [end for end in ends if end]
            step.writes = [self._new(block.index, name, step) for name in dict.fromkeys(operator.writes)]
            self.steps.append(step)
        return step

    def _current(self, block: int, name: str) -> Value:
        return self._latest.get((self._home(block, name), name)) or self._new(block, name, None)

    def _home(self, block: int, name: str) -> int:
        """The block that declares `name`, or -1. Paddle's gradient blocks also see blocks that are not around them."""
        while block != -1 and name not in self._declared[block]:
            block = self.program.blocks[block].parent
        return self._first_block.get(name, -1) if block == -1 else block

    def _new(self, block: int, name: str, writer: FlowOperator | None) -> Value:
        home = self._home(block, name)
        if home == -1:
            value = Value(Variable(name), block, declared=False, writer=writer)
        else:
            value = Value(self._declared[home][name], home, writer=writer)
        self._latest[home, name] = value
        self.values.append(value)
        return value
