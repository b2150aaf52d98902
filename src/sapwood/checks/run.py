"""What all checks know about a run, and the interface of a check."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sapwood._loop.events import Clip
from sapwood._loop.members import Members
from sapwood._loop.training import Training
from sapwood._observe.calls import Observer
from sapwood._observe.sites import Site
from sapwood._state.names import plain_name
from sapwood._text import counted
from sapwood.checks.evidence.passes import Passes
from sapwood.checks.evidence.probe import Probe
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem

ENOUGH = 3
"""What happens in fewer updates than this may be a start or an accident, and is no evidence."""
_AFTER_A_PASS = 10
"""The updates of a second pass that are enough for every check, even with one sample in a batch."""


class NotMade(Exception):
    """Says why a check could not be made."""


@dataclass(frozen=True)
class BackwardPass:
    """One backward pass: the losses, their graph, and the tensors whose `.grad` it adds to. It must not be kept."""

    losses: list[Tensor]
    nodes: list[Node]
    leaves: list[Tensor]
    place: Place


@dataclass(frozen=True)
class WeightUpdate:
    """One update, with the gradients in place. One that was made by hand has no optimizer, and is seen only later."""

    optimizer: Optimizer | None
    parameters: list[Tensor]
    place: Place


@dataclass(frozen=True)
class StateLoad:
    """A call of `load_state_dict` that has returned, with the keys that it did not match. It must not be kept."""

    module: nn.Module
    state: Mapping[str, Any]
    missing: list[str]
    unexpected: list[str]
    place: Place


class Run:
    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self._members = Members(keeps_all=True)
        self._models: list[nn.Module] = []
        """They are kept, since the checks look at them after the script has returned."""
        self.updates = 0
        self.backwards = 0
        self.is_cut_short = False
        """Whether the check has stopped the script."""
        self.passes = Passes()
        self.stepping: Optimizer | None = None
        self.running: list[nn.Module] = []
        """The modules that are being called, from the outermost inwards."""
        self.called: dict[int, nn.Module] = {}
        """The modules with parameters that were called from outside any other."""
        self.owners: dict[int, tuple[nn.Module, str]] = {}
        """For each parameter of a module that was called, by its id: that module, and its name there."""
        self.optimized: dict[int, Tensor] = {}
        self.probes: dict[int, Probe] = {}

    @property
    def training(self) -> Training:
        """Give the models, under the names that the script has for them."""
        return self._members.training

    def register(self, module: nn.Module, frame: FrameType) -> None:
        self._members.register_module(module, frame)
        self._models = list(self.training.models)

    def trains(self, module: nn.Module) -> bool:
        return any(id(parameter) in self.optimized for parameter in module.parameters())

    def is_in_eval_mode(self, parameter: Tensor) -> bool:
        return id(parameter) in self.owners and not self.owners[id(parameter)][0].training

    def in_order(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """In the order in which their modules were first called."""
        order = {key: index for index, key in enumerate(self.owners)}
        return sorted(parameters, key=lambda parameter: order.get(id(parameter), len(order)))

    def members(self) -> Iterator[tuple[str, nn.Module | Tensor]]:
        """Each module, parameter and buffer with its name. Among several models, that begins with its model's."""
        roots = list(self.training.roots.items())
        if self.model is not None:
            roots = [("", self.model), *zip(self.training.names or [], self.training.models, strict=True)]
        for label, root in roots:
            for name, member in (*root.named_modules(), *root.named_parameters(), *root.named_buffers()):
                yield ".".join(filter(None, (label, plain_name(name, root)))), member

    def name(self, thing: nn.Module | Tensor) -> str | None:
        owner, name = self.owners.get(id(thing), (None, ""))
        stray = None if owner is None else f"{type(owner).__name__}.{name}"
        return next((name or None for name, member in self.members() if member is thing), stray)


class Check(Observer):
    """Looks for one kind of bug. It overrides the events that it needs, and is asked for its problems at the end."""

    kind: ClassVar[str]
    explained_by: ClassVar[tuple[str, ...]] = ()
    """The kinds that name the cause of this one. It is reported only if none of them is."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def created(self, parameter: Tensor) -> None: ...

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        """A call of a module has ended, and it is no longer among the running."""

    def before_backward(self, backward: BackwardPass) -> None: ...

    def after_backward(self, backward: BackwardPass) -> None: ...

    def before_clip(self, clip: Clip, place: Place) -> None: ...

    def after_clip(self, clip: Clip, norm: Tensor | None) -> None:
        """Hear that a clipping has ended. `norm` is what the gradients had before, unless it was by value."""

    def cleared(self, place: Place) -> None:
        """A `zero_grad` has returned."""

    def update(self, update: WeightUpdate) -> None: ...

    def scheduled(self, scheduler: LRScheduler, place: Place) -> None:
        """Hear that a scheduler has been made or stepped."""

    def loaded(self, load: StateLoad) -> None: ...

    def problems(self) -> Iterator[Problem]:
        """What was found. Raises NotMade if the run gave nothing to judge."""
        raise NotImplementedError

    def problem(self, thing: nn.Module | Tensor | None, place: Place | Site, message: str, fix: str) -> Problem:
        return Problem(self.kind, None if thing is None else self.run.name(thing), place.file, place.line, message, fix)

    def need_updates(self, least: int = ENOUGH) -> None:
        if self.run.updates < least:
            raise NotMade(f"it takes at least {counted(least, 'update')}")

    def too_short(self, reason: str) -> NotMade:
        """Make the error for evidence that comes after the first pass over the data, with the steps that reach it."""
        if not self.run.is_cut_short:
            return NotMade(reason)
        end = self.run.passes.end_of_first()
        if end is None or end + _AFTER_A_PASS <= self.run.updates:
            return NotMade(f"{reason} in {counted(self.run.updates, 'update')}; more --steps may reach it")
        return NotMade(f"{reason}; --steps {end + _AFTER_A_PASS} goes past the first epoch")

    def need_optimizer(self) -> None:
        self.need_updates()
        if not self.run.optimized:
            raise NotMade("no torch.optim optimizer stepped")

    @property
    def module(self) -> nn.Module | None:
        """The innermost module that is being called."""
        return self.run.running[-1] if self.run.running else None
