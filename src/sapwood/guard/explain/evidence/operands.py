"""Words for the values of a lineage: what each is called, and where it came from."""

from sapwood._observe.sites import Site
from sapwood.guard.explain.evidence import source
from sapwood.guard.explain.evidence.lineage import Operation, TensorVersion
from sapwood.guard.report.diagnosis import call_at

MOST_OPERANDS = 4
"""How many operands of one call are described. A `cat` or a recurrent layer may have dozens."""

_ORDINALS = ("first", "second", "third", "fourth", "fifth")


def label(value: TensorVersion, call: Operation) -> str:
    """Name an operand by its name in the model, by what it was passed as, or by its place among the call's tensors."""
    if value.name is not None and (value.is_weight or value.name.kind != "variable"):
        return value.name.text
    if value in call.roles:
        return f"the {call.roles[value]}"
    data = [each for each in call.inputs if not each.is_weight]
    if len(data) == 1 or value not in data:
        return "the input" if value in data else "a weight"
    position = data.index(value)
    return f"the {_ORDINALS[position]} tensor" if position < len(_ORDINALS) else f"tensor {position + 1}"


def source_of(value: TensorVersion) -> tuple[str, Site | None]:
    """Say what made `value`, and give that line. If no such line is known, it is the line of its first use."""
    if value.maker is not None:
        return call_at(value.maker.site), value.maker.site
    name = None if value.name is None else value.name.text
    if value.start.is_loaded:
        return f"the loader's batch{f' ({name})' if name else ''}", value.first_use
    if value.start.site is not None:
        return f"{name}, made by {value.start.site.op}" if name else value.start.site.op, value.start.site
    definition = None if value.name is None else source.definition_of(value.name)
    return name or "a tensor that no traced call of this step created", definition or value.first_use


def comes_from(value: TensorVersion) -> tuple[str, Site | None]:
    """Say where `value` is from, to end a sentence that its line follows."""
    what, site = source_of(value)
    return f"from {what}{', first used here' if site is value.first_use else ''}", site


def first_use(value: TensorVersion, *named: Site | None) -> list[tuple[str, Site | None]]:
    """Say where the step takes up a value from outside, unless that is among the lines which are `named` anyway."""
    if value.first_use is None or value.first_use.place in [site.place for site in named if site is not None]:
        return []
    return [("the step first uses it here", value.first_use)]
