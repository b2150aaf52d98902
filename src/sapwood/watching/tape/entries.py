"""An entry is one call on a tape, with slots for the tensors that went in and came out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType, NoneType
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sapwood import tree
from sapwood._random import RandomState
from sapwood.watching.tape.borrowed import resolved
from sapwood.watching.tape.places import CallSite
from sapwood.watching.tape.slots import NodeOutput, Slot, nothing

CONSTANTS = frozenset({int, float, bool, str, NoneType, type(...), slice, torch.dtype, torch.device, torch.Size})
"""The common types of argument that hold no tensor and never change."""
DEEPEST_OBJECT = 3
"""How many objects deep tensors are looked for. `Independent(Normal(...))` in an output object takes three."""
_MOST_ATTRIBUTES = 64
"""An object with more is a trainer or the like, whose tensors are not what a call is about."""

Kind = Literal["call", "selection", "forward", "effect"]
"""A selection takes rows of a tensor, or moves it. A forward may write buffers. An effect is replayed for itself."""


@dataclass(eq=False, slots=True)
class Entry:
    """One call. `outputs` follow the order of `tensors_of` its result."""

    function: Callable[..., Any]
    place: CallSite
    kind: Kind
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    encoded_args: Sequence[Any] = ()
    encoded_kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    written: Sequence[Slot] = ()
    objects: Sequence[Slot] = ()
    """The large arguments that are kept whole: a batch of graphs, or a long list of numbers."""
    module: Callable[[], Any] = nothing
    """Gives the module whose `forward` made the call, while that lives."""
    random: RandomState | None = None
    detects_anomaly: bool = False
    is_old: bool = False
    is_opaque: bool = False
    """Whether it stands for many calls that were not recorded, as the call of a module does."""
    nodes: range = range(0)
    """The numbers of the autograd nodes that an opaque call made."""
    unreturned: dict[NodeOutput, Slot] = field(default_factory=dict)
    """Its outputs that came out another way, as a hook's features or an auxiliary loss in an attribute do."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments, with slots for tensors, and with the live modules and parameters."""
        return tuple(map(resolved, self.encoded_args))

    @property
    def made(self) -> tuple[Slot, ...]:
        return (*self.outputs, *self.written)

    @property
    def joins(self) -> int:
        """How many tensors it takes as a list, as `stack` and `cat` do."""
        if self.encoded_args and type(self.encoded_args[0]) in (list, tuple):
            return len(self.inputs)
        return 0

    @property
    def called(self) -> nn.Module | None:
        """The module of which this is a call, unless that is gone."""
        if not (self.is_opaque and self.encoded_args):
            return None
        first = resolved(self.encoded_args[0])
        return first if isinstance(first, nn.Module) else None


def tensors_of(result: Any, depth: int = 0) -> Iterator[Tensor]:
    """Yield the tensors of a call's result, those in its objects' attributes too, in an order that a replay repeats."""
    if isinstance(result, Tensor):
        yield result
    elif type(result) not in CONSTANTS:
        for leaf in tree.leaves(result):
            if isinstance(leaf, Tensor):
                yield leaf
            elif depth < DEEPEST_OBJECT and is_plain_object(leaf):
                yield from tensors_of(vars(leaf), depth + 1)


def is_plain_object(value: Any) -> bool:
    """Whether `value` is no more than its attributes, as a distribution or a cache is, so that it can be rebuilt."""
    if callable(value) or isinstance(value, torch.optim.Optimizer | torch.amp.GradScaler | ModuleType):
        return False
    return 0 < len(getattr(value, "__dict__", ())) <= _MOST_ATTRIBUTES
