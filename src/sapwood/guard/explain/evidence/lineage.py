"""Who made each tensor of a replay, at the level of the functions that the user calls.

    hidden = maps.flatten(1)        Operation("flatten", inputs=[maps], outputs=[hidden])
    self.head(hidden)               Operation("linear", inputs=[hidden, head.weight, head.bias]), which raised

A lineage keeps shapes, dtypes and lines, and no tensor.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from sapwood._observe.sites import Site
from sapwood.guard.explain.evidence.names import Name
from sapwood.guard.explain.evidence.usual import Shape
from sapwood.guard.explain.evidence.witness import Start


@dataclass(eq=False)
class TensorVersion:
    """A tensor, as it was between two writes."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_weight: bool
    memory: object
    """The same object for all tensors on one storage."""
    maker: "Operation | None" = None
    """None for a tensor from before the step, and for one from a call that no mode sees, such as `from_numpy`."""
    name: Name | None = None
    start: Start = field(default_factory=Start)
    first_use: Site | None = None
    has_old_graph: bool = False
    """Whether it came into the step with a graph."""
    has_freed_graph: bool = False
    """Whether the replay was given it with a graph that a backward pass had been through."""


@dataclass(eq=False)
class Operation:
    """One call of a function of torch's."""

    name: str
    site: Site
    order: int
    inputs: list[TensorVersion]
    numbers: list[int] = field(default_factory=list)
    """The whole numbers among its arguments, such as the sizes of a view."""
    outputs: list[TensorVersion] = field(default_factory=list)
    written: list[TensorVersion] = field(default_factory=list)
    nodes: range = range(0)
    """The numbers of the autograd nodes that it made."""
    grad_enabled: bool = True
    roles: dict[TensorVersion, str] = field(default_factory=dict)
    """The names of the parameters that the inputs were passed as, where the function shows them."""
    callers: list[Site] = field(default_factory=list)
    """If gradients were off: each line of the user's on the stack, the innermost first."""

    @property
    def is_backward(self) -> bool:
        return self.name == "backward"


@dataclass
class Dataflow:
    operations: list[Operation] = field(default_factory=list)
    failed: Operation | None = None
    """The call that raised in the live step. It is None if the replay has gone past it, or raised another error."""
    has_raised: bool = False
    """Whether it was made, and raised again. Under DDP a backward pass is not."""
    cures: list[tuple[TensorVersion, torch.dtype]] = field(default_factory=list)
    """Each cast of one operand with which that call did not raise."""
    stale_node: int | None = None
    """If that call is a backward pass: the number of the node whose saved tensor had been written to."""
    spans_steps: bool = False
    """See `Retake`."""
    escapes: list[Site] = field(default_factory=list)
    """The lines that took a Python value or an array from what was computed from a weight."""
    updates: list[tuple[Optimizer, Site, int]] = field(default_factory=list)
    """Each step of an optimizer, with its line and the count of operations before it."""

    def backward_at(self, place: tuple[str, int] | None) -> Operation | None:
        """Find the last backward pass from a line, whether it raised again or not."""
        passes = [each for each in self.operations if each.is_backward and each.site.place == place]
        return passes[-1] if passes else None


def values_behind(
    values: list[TensorVersion], goes_on: Callable[[TensorVersion], bool] = lambda _: True
) -> Iterator[TensorVersion]:
    """Yield `values` and what they were computed from, the nearest first, for as far as it `goes_on`."""
    found = list(dict.fromkeys(values))
    seen = set(found)
    for value in found:
        yield value
        if value.maker is not None and goes_on(value):
            new = [each for each in dict.fromkeys(value.maker.inputs) if each not in seen]
            seen.update(new)
            found += new


def first_with(
    value: TensorVersion, trait: Callable[[TensorVersion], object], *, along_graph: bool = False
) -> TensorVersion:
    """Follow `value` back for as long as an input has the same `trait`. Weights are passed over.

    A loss for each sample has the shape of its labels, and is no copy of them. `along_graph` does not take that way.
    """
    while value.maker is not None:
        alike = [each for each in value.maker.inputs if trait(each) == trait(value) and not each.is_weight]
        if along_graph and value.requires_grad:
            alike = [each for each in alike if each.requires_grad]
        if not alike:
            break
        value = alike[0]
    return value
