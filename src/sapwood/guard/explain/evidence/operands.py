"""Words for the values of a lineage: what each is called, and where it came from."""

from sapwood._observe.sites import Site
from sapwood.guard.explain.evidence.lineage import Operation, Value
from sapwood.guard.report.diagnosis import call_at

MOST_OPERANDS = 4
"""How many operands of one call are described. A `cat` or a recurrent layer may have dozens."""

_ORDINALS = ("first", "second", "third", "fourth", "fifth")


def label(value: Value, call: Operation) -> str:
    """Name an operand by its name in the model, or else by its place among the tensors that `call` was given."""
    if value.name is not None and (value.is_weight or value.name.kind != "variable"):
        return value.name.text
    data = [each for each in call.inputs if not each.is_weight]
    if len(data) == 1 or value not in data:
        return "the input" if value in data else "a weight"
    position = data.index(value)
    return f"the {_ORDINALS[position]} tensor" if position < len(_ORDINALS) else f"tensor {position + 1}"


def source_of(value: Value) -> tuple[str, Site | None]:
    """Say what made `value`, and give that line. For one from outside the step, it is the line of its first use."""
    if value.maker is not None:
        return call_at(value.maker.site), value.maker.site
    name = None if value.name is None else value.name.text
    if value.start.is_loaded:
        return f"the loader's batch{f' ({name})' if name else ''}", value.first_use
    if value.start.site is not None:
        return f"{name}, made by {value.start.site.op}" if name else value.start.site.op, value.start.site
    return name or "a tensor that no call of the step was seen to make", value.first_use


def comes_from(value: Value) -> tuple[str, Site | None]:
    """Say where `value` is from, to end a sentence that its line follows."""
    what, site = source_of(value)
    is_first_use = value.maker is None and (value.start.is_loaded or value.start.site is None)
    return f"from {what}{', first used here' if is_first_use else ''}", site
