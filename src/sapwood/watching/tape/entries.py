"""What a tape is made of: calls, whose tensors are slots."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._random import RandomState
from sapwood.tree.nodes import ATOMS, open_node
from sapwood.tree.walk import Spec, flatten
from sapwood.watching.tape.places import Place
from sapwood.watching.tape.rows import Field

_CONSTANTS = {int, float, bool, str, type(None), type(...), slice, torch.dtype, torch.device, torch.Size, nn.Parameter}
_MOST_ATTRIBUTES = 64
_DEEPEST_OBJECT = 3

Kind = Literal["call", "selection", "forward", "effect"]
"""A selection takes rows of a tensor, or moves it. A forward may write buffers. An effect is replayed for itself."""


@dataclass(eq=False, slots=True)
class Slot:
    """A tensor or an array on a tape. It is held weakly, unless it came from outside or has been pinned."""

    ref: Callable[[], Any]
    version: int
    """The tensor's, when the tape last made it or wrote to it. A view goes by that of its base."""
    initial: Any = None
    """For one from outside, its first value: the tensor itself until something is about to write to it."""
    pin: Tensor | None = None
    view_of: "Slot | None" = None
    role: Literal["data", "weight", "gradient"] = "data"
    has_graph: bool = False
    is_spent: bool = False
    """Whether a backward pass has gone through it, or through anything that it was computed from."""
    is_old: bool = False
    """Whether it is from before the latest update."""
    is_written: bool = False
    rows: Field | None = None
    node: tuple[int, int] | None = None
    """The number of the autograd node that made it, and which of that node's outputs it is."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Slot":
        slot = cls(weakref.ref(tensor), _torch.version(tensor), has_graph=tensor.requires_grad)
        if slot.has_graph and (node := tensor.grad_fn) is not None:
            slot.node = _torch.node_number(node), tensor.output_nr
        return slot

    @property
    def base(self) -> "Slot":
        return self.view_of or self

    @property
    def is_untouched(self) -> bool:
        """Whether it came from outside, and no entry has written to it."""
        return self.base.initial is not None and not self.base.is_written

    def at_hand(self) -> Tensor | None:
        """Its latest value, if that is data which is still in memory."""
        tensor = self.ref() if self.pin is None else self.pin
        is_data = isinstance(tensor, Tensor) and not self.has_graph and self.role == "data"
        return tensor if is_data and _torch.version(tensor) == self.base.version else None


class Source(NamedTuple):
    """Which of the tensors that a call makes is meant, in terms that hold for a replay of it too."""

    node: int
    kind: str
    output: int

    @classmethod
    def of(cls, tensor: Tensor, first_node: int) -> "Source | None":
        node = tensor.grad_fn
        return None if node is None else cls(_torch.node_number(node) - first_node, node.name(), tensor.output_nr)


@dataclass(eq=False, slots=True)
class Entry:
    """One call. `outputs` follow the order of `tensors_of` its result."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Slot]
    place: Place
    module: Any
    kind: Kind
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    random: RandomState | None = None
    written: Sequence[Slot] = ()
    outputs: list[Slot] = field(default_factory=list)
    is_old: bool = False
    nodes: range = range(0)
    """The numbers of the autograd nodes that an opaque call made."""
    unreturned: dict[Source, Slot] = field(default_factory=dict)
    """Its outputs that came out another way, as a hook's features or an auxiliary loss in an attribute do."""

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def made(self) -> tuple[Slot, ...]:
        return (*self.outputs, *self.written)

    @property
    def joins(self) -> int:
        """How many tensors it takes as a list, as `stack` and `cat` do."""
        return len(self.inputs) if self.args and type(self.args[0]) in (list, tuple) else 0

    @property
    def called(self) -> nn.Module | None:
        """The module of which this is a call."""
        return self.args[0] if self.args and isinstance(self.args[0], nn.Module) else None


class _Tree(NamedTuple):
    leaves: list[Any]
    spec: Spec


class _Object(NamedTuple):
    """An object that holds tensors in its attributes, as a distribution or a cache does."""

    cls: type
    attributes: Any


def encoded(value: Any, slot_of: Callable[[Any], Slot], depth: int = 0) -> Any:
    """`value` with a slot for each tensor and array in it. Parameters stay, since a replay uses the live ones."""
    kind = type(value)
    if kind in _CONSTANTS:
        return value
    if isinstance(value, Tensor):
        return value if kind is not Tensor and isinstance(value, nn.Parameter) else slot_of(value)
    if kind is tuple or kind is list:
        return kind([encoded(item, slot_of, depth) for item in value])
    if kind is dict:
        if _CONSTANTS.issuperset(map(type, value.values())):  # as the keywords of most calls are
            return value.copy()
        return {key: encoded(item, slot_of, depth) for key, item in value.items()}
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return value
    if kind is np.ndarray:
        return slot_of(value) if value.size > 1 and value.dtype.kind in "biufc" else value.copy()
    if kind is torch.Generator:
        return value.clone_state()
    if kind not in ATOMS and open_node(value) is not None:
        leaves, spec = flatten(value, sort=False)
        return _Tree([encoded(leaf, slot_of, depth) for leaf in leaves], spec)
    if depth < _DEEPEST_OBJECT and _is_open(value) and next(tensors_of(value, depth), None) is not None:
        return _Object(kind, encoded(vars(value), slot_of, depth + 1))
    return value


def decoded(value: Any, values: dict[Slot, Any]) -> Any:
    kind = type(value)
    if kind is Slot:
        return values[value]
    if kind is tuple or kind is list:
        return kind([decoded(item, values) for item in value])
    if kind is dict:
        return {key: decoded(item, values) for key, item in value.items()}
    if kind is _Tree:
        return value.spec.unflatten(decoded(value.leaves, values))
    if kind is _Object:
        rebuilt = object.__new__(value.cls)
        vars(rebuilt).update(decoded(value.attributes, values))
        return rebuilt
    return value.clone_state() if kind is torch.Generator else value


def tensors_of(result: Any, depth: int = 0) -> Iterator[Tensor]:
    """The tensors of a call's result, those in its objects' attributes too, in an order that a replay repeats."""
    if isinstance(result, Tensor):
        yield result
    elif type(result) not in _CONSTANTS:
        for leaf in tree.leaves(result):
            if isinstance(leaf, Tensor):
                yield leaf
            elif depth < _DEEPEST_OBJECT and _is_open(leaf):
                yield from tensors_of(vars(leaf), depth + 1)


def size_of(value: Any) -> int:
    """The bytes of a dense tensor or an array, and 0 for anything else."""
    return getattr(value, "nbytes", 0) if getattr(value, "layout", torch.strided) is torch.strided else 0


def _is_open(value: Any) -> bool:
    closed = callable(value) or isinstance(value, torch.optim.Optimizer | torch.amp.GradScaler | type(torch))
    return not closed and 0 < len(getattr(value, "__dict__", ())) <= _MOST_ATTRIBUTES
