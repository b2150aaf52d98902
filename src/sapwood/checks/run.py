"""What all checks know about a run, and the interface of a check."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._observe.calls import Observer
from sapwood._observe.sites import Site, labels
from sapwood._state.names import plain_name
from sapwood.checks.probe import Probe
from sapwood.checks.problem import Problem
from sapwood.checks.stack import Place

ENOUGH = 3
"""What happens in fewer updates than this may be a start or an accident, and is no evidence."""


class NotMade(Exception):
    """Says why a check could not be made."""


@dataclass(frozen=True)
class Backward:
    """One backward pass: the losses, their graph, and the tensors whose `.grad` it adds to. It must not be kept."""

    losses: list[Tensor]
    nodes: list[Node]
    leaves: list[Tensor]
    place: Place


@dataclass(frozen=True)
class Update:
    """One update, with the gradients in place. One that was made by hand has no optimizer, and is seen only later."""

    optimizer: Optimizer | None
    parameters: list[Tensor]
    place: Place


class Run:
    """`roots` are the outermost models that were called, and `running` the modules that are being called."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self.updates = 0
        self.backwards = 0
        self.stepping = False
        self.running: list[nn.Module] = []
        self.roots: dict[int, nn.Module] = {}
        self.owners: dict[int, tuple[nn.Module, str]] = {}
        """For each parameter of a module that was called, by its id: that module, and its name there."""
        self.optimized: dict[int, Tensor] = {}
        self.probes: dict[int, Probe] = {}

    def trains(self, module: nn.Module) -> bool:
        return any(id(parameter) in self.optimized for parameter in module.parameters())

    def in_order(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """In the order in which their modules were first called."""
        order = {key: index for index, key in enumerate(self.owners)}
        return sorted(parameters, key=lambda parameter: order.get(id(parameter), len(order)))

    def name(self, thing: nn.Module | Tensor | None) -> str | None:
        """The name of a module, parameter or buffer. Among several models, it begins with its model's class."""
        roots = {id(root): root for root in map(_torch.unwrap, self.roots.values())}
        inner = {id(module) for root in roots.values() for module in root.modules() if module is not root}
        models = [root for key, root in roots.items() if key not in inner]
        if self.model is None:
            labelled = list(zip(labels(models), models, strict=True))
        else:
            labelled = [("", self.model), *((type(model).__name__, model) for model in models)]
        for label, root in labelled:
            for name, member in (*root.named_modules(), *root.named_parameters(), *root.named_buffers()):
                if member is thing:
                    return ".".join(filter(None, (label, plain_name(name, root)))) or None
        owner, name = self.owners.get(id(thing), (None, ""))
        return None if owner is None else f"{type(owner).__name__}.{name}"


class Check(Observer):
    """Looks for one kind of bug. It overrides the events that it needs, and is asked for its problems at the end."""

    kind: ClassVar[str]

    def __init__(self, run: Run) -> None:
        self.run = run

    def before_backward(self, backward: Backward) -> None: ...

    def after_backward(self, backward: Backward) -> None: ...

    def cleared(self, place: Place) -> None:
        """A `zero_grad` has returned."""

    def update(self, update: Update) -> None: ...

    def problems(self) -> Iterator[Problem]:
        """What was found. Raises NotMade if the run gave nothing to judge."""
        raise NotImplementedError

    def problem(self, thing: nn.Module | Tensor | None, place: Place | Site, message: str, fix: str) -> Problem:
        return Problem(self.kind, None if thing is None else self.run.name(thing), place.file, place.line, message, fix)

    def need_updates(self, least: int = ENOUGH) -> None:
        if self.run.updates < least:
            raise NotMade(f"it takes at least {least} updates")

    @property
    def module(self) -> nn.Module | None:
        """The innermost module that is being called."""
        return self.run.running[-1] if self.run.running else None
