"""A route through block 0, made whole from the operators that are known to lie on it."""

from collections import deque
from collections.abc import Callable, Sequence

from sapwood.program.record import Record
from sapwood.program.render.flow import Flow, FlowOperator, Value
from sapwood.program.render.view import MarkedWay, View


def route_through(program: Record, positions: Sequence[int], variable: str | None = None) -> MarkedWay:
    """The route from `variable` if the program has it, or else from the first of `positions`, through all of them.

    Gaps, such as views, are closed by the shortest chain of data. The end is carried on to a result or to a weight's
    gradient, if only views and other operators of one input lie between.
    """
    data = Flow(program, View(backward=True, block=0))
    values = [value for value in data.values if value.variable.name == variable and not value.writer]
    known = bool(values)
    steps: list[FlowOperator] = []
    for position in positions:
        steps += _leading_to(data.steps[position], values)
        values = steps[-1].writes

    gradients = {f"{each.name}.grad" for each in program.blocks[0].variables if each.role == "parameter"}

    def is_end(step: FlowOperator) -> bool:
        return any(value.is_result or value.variable.name in gradients for value in step.writes)

    if steps and not is_end(steps[-1]):
        steps += _chain(values, is_end, lambda step: len(step.reads) == 1)
    start = variable if known else next(iter(positions), None)
    if not steps:
        return MarkedWay(start)
    last = steps[-1]
    return MarkedWay(
        start, frozenset(step.position for step in steps), frozenset(last.operator.writes), end=last.position
    )


def _leading_to(target: FlowOperator, values: list[Value]) -> list[FlowOperator]:
    return _chain(values, lambda step: step is target, lambda step: step.position <= target.position) or [target]


def _chain(
    values: list[Value], is_goal: Callable[[FlowOperator], bool], may_pass: Callable[[FlowOperator], bool]
) -> list[FlowOperator]:
    """The fewest steps that lead from `values` to a goal; none if there is no such chain."""
    seen: set[FlowOperator] = set()
    pending: deque[tuple[list[Value], list[FlowOperator]]] = deque([(values, [])])
    while pending:
        values, chain = pending.popleft()
        for step in (reader for value in values for reader in value.readers):
            if step not in seen and may_pass(step):
                if is_goal(step):
                    return [*chain, step]
                seen.add(step)
                pending.append((step.writes, [*chain, step]))
    return []
