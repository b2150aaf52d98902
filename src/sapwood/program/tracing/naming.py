"""From traced operators to a block: a name for every value.

An intermediate result is written once, and is named after its operator. A parameter, a buffer, a stored gradient or
optimizer state keeps its name through every write, as it does in the user's code.
"""

from collections import Counter
from dataclasses import replace

from sapwood.program.record import Block, Operator, Variable
from sapwood.program.tracing.aliases import Held, Traced

_PERSISTABLE = ("parameter", "buffer")


def block(traced: list[Traced], known: list[Held], results: list[Held]) -> Block:
    """`known` are declared even if no operator uses them."""
    last_read = {held: step.position for step in traced for slot in step.inputs.values() for held in slot}
    last_read |= dict.fromkeys(results, len(traced))
    namer = _Namer(last_read)
    sources = [held for held in (*known, *last_read) if held.writer is None]
    namer.reserve([*known, *sources])
    for held in sources:
        namer.name(held)
    for step in traced:
        if step.operator.module is None:
            _settle(step)
    operators = tuple(map(namer.operator, traced))
    return Block(0, -1, tuple(namer.variables.values()), operators, tuple(map(namer.name, results)))


class _Namer:
    def __init__(self, last_read: dict[Held, int]) -> None:
        self.variables: dict[str, Variable] = {}
        self._last_read = last_read
        self._names: dict[Held, str] = {}
        self._reserved: dict[str, str] = {}
        self._holders: dict[str, Held] = {}
        self._counts: Counter[str] = Counter()

    def reserve(self, helds: list[Held]) -> None:
        """Keep each of the user's own names for one role. A weight goes before an input of the same name."""
        labels = [label for held in helds if (label := held.named) and not label.owner]
        for label in sorted(labels, key=lambda label: label.role not in _PERSISTABLE):
            self._reserved.setdefault(label.name, label.role)

    def operator(self, step: Traced) -> Operator:
        inputs = {slot: tuple(map(self.name, helds)) for slot, helds in step.inputs.items()}
        outputs = {slot: tuple(map(self.name, helds)) for slot, helds in step.outputs.items()}
        return replace(step.operator, inputs=inputs, outputs=outputs)

    def name(self, held: Held) -> str:
        if held not in self._names:
            variable = self._variable(held)
            self.variables[variable.name] = variable
            self._names[held], self._holders[variable.name] = variable.name, held
        return self._names[held]

    def _variable(self, held: Held) -> Variable:
        label, type_ = held.named, (held.variable.kind, held.variable.dtype, held.variable.shape)
        if label is None:
            return Variable(self._unused(held.writer.stem if held.writer else "tensor"), *type_)
        earlier = self._names.get(held.first) if held.first and held.first.kept_as else None
        name = earlier or (f"{self.name(label.owner)}.{label.name}" if label.owner else label.name)
        variable = Variable(name, *type_, role=label.role, persistable=label.role in _PERSISTABLE)
        if name not in self.variables and self._reserved.get(name, label.role) == label.role:
            return variable
        # A name passes on to a new value only when nothing reads the old one any more.
        same = self.variables.get(name) == variable
        if same and held.writer and self._last_read.get(self._holders[name], -1) <= held.writer.position:
            return variable
        return replace(variable, name=self._unused(name), persistable=variable.persistable and not held.writer)

    def _unused(self, stem: str) -> str:
        while True:
            name = f"{stem}_{self._counts[stem]}" if self._counts[stem] else stem
            self._counts[stem] += 1
            if name not in self.variables and name not in self._reserved:
                return name


def _settle(step: Traced) -> None:
    """Give `step` the phase or module that only its data can tell.

    Work on the weights' stored gradients is an update, though no optimizer does it. Storing a gradient belongs to the
    module that computed it.
    """
    reads = [held for slot in step.inputs.values() for held in slot]
    writes = [held for slot in step.outputs.values() for held in slot]
    if step.operator.phase == "forward":
        updating = (held.writer and held.writer.operator.phase == "optimizer" and not held.named for held in reads)
        if any(map(_is_stored_gradient, reads)) or any(updating):
            step.operator = replace(step.operator, phase="optimizer")
    elif step.operator.phase == "backward" and any(map(_is_stored_gradient, writes)):
        module = next((held.writer.operator.module for held in reversed(reads) if held.writer), None)
        step.operator = replace(step.operator, module=module)


def _is_stored_gradient(held: Held) -> bool:
    label = (held.first or held).kept_as
    owner = label.owner.named if label and label.role == "gradient" and label.owner else None
    return owner is not None and owner.role == "parameter"
