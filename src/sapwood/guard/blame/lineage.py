"""Follows one finite element back from an origin's operand, to learn why it was 0, 1 or vast.

A replay keeps the latest forward calls, and stops at the origin. An element is known by its place in a storage, so
views need no care. From there the walk goes to the call that wrote the element, and on to the element of its input:

    log(p[3])  <-  p = sigmoid(z), with z[3] = -162      the sigmoid has saturated

It ends where a call explains the value, at one of the step's arguments, or with nothing at a call that it cannot read.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.sites import Site, plain
from sapwood.guard.blame.taint import Origin
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.replay.updates import Stop
from sapwood.program.inputs import named_inputs

_KEPT_BYTES = 16 << 20
_KEPT_TENSORS = 3
"""The calls that are kept take at most so many bytes, or as much as so many operands: a root of a sum of squares."""
_MOST_CALLS = 512
"""Small tensors fit in any number, and each call is also a few objects."""
_LONGEST = 24
"""A value that has gone unchanged through more calls is too far from the origin to explain it."""

_MOVES = {"index", "index_select", "gather", "masked_select", "cat", "stack", "repeat", "flip", "roll", "unsafe_view"}
_COPIES = {"clone", "to_copy"}
_KEEP_ZERO = {"abs", "neg", "sqrt", "pow"}
_SUMS = {"sum", "mean", "linalg_vector_norm", "norm"}
_SATURATING = {"sigmoid": (0, 1), "tanh": (-1, 1), "softmax": (0, 1)}

Kind = Literal["data", "saturated", "underflow", "rounded", "cut", "equal", "constant", "zeros", "empty"]


class Operand(NamedTuple):
    """The element to follow: at `position` of the argument `name`, once that is broadcast to `shape`."""

    name: str
    shape: tuple[int, ...]
    position: tuple[int, ...]
    value: float
    is_vast: bool = False
    """Whether it is its size that is to be explained, and not its exact value."""


class Sum(NamedTuple):
    """A reduction on the way, whose `terms` were all 0."""

    site: Site
    terms: int
    is_count: bool
    """Whether it counts the ones of a mask."""


@dataclass
class Lineage:
    """Where the walk has ended, and what it has passed."""

    kind: Kind | None = None
    site: Site | None = None
    value: float = 0.0
    """What that call was given, or what the argument holds."""
    leaf: str | None = None
    index: tuple[int, ...] = ()
    other_index: tuple[int, ...] = ()
    """For a difference: the place in the argument that holds the same value."""
    argument: Tensor | None = None
    sum: Sum | None = None
    root: Site | None = None
    """The square root or the norm that the operand is the result of."""


class _Element(NamedTuple):
    tensor: Tensor
    indices: tuple[int, ...]

    @property
    def value(self) -> float:
        return float(self.tensor[self.indices].item())

    def seen_in(self, other: Tensor) -> "_Element | None":
        """Give the same element as a part of `other`, if that lies on the same memory and has it."""
        tensor = self.tensor
        if other.untyped_storage() is not tensor.untyped_storage() or other.dtype != tensor.dtype:
            return None
        rest = int(tensor.storage_offset()) - int(other.storage_offset())
        rest += sum(at * stride for at, stride in zip(self.indices, tensor.stride(), strict=True))
        index = [0] * other.dim()
        for axis in sorted(range(other.dim()), key=other.stride, reverse=True):
            if other.stride(axis) and other.shape[axis] > 1:
                index[axis], rest = divmod(rest, other.stride(axis))
        if rest or not all(0 <= at < size for at, size in zip(index, other.shape, strict=True)):
            return None
        return _Element(other, tuple(index))


class _Made(NamedTuple):
    call: Call
    output: Tensor


def lineage_of(replayer: Replayer, origin: Origin, operand: Operand) -> Lineage:
    """Replay as far as the origin's forward call, and follow its operand back."""
    arguments = replayer.arguments()
    leaves = {each.name: each.leaf for each in named_inputs(arguments) if _is_plain(each.leaf)}
    recent = _Recent(origin, operand, leaves)
    with replayer.run([recent], arguments):
        return recent.lineage


@dataclass
class _Recent(Observer):
    """Keeps the latest forward calls whose tensors nothing has written to since."""

    origin: Origin
    operand: Operand
    arguments: dict[str, Tensor]
    lineage: Lineage = field(default_factory=Lineage)
    calls: deque[_Made] = field(default_factory=deque)
    size: int = 0
    is_done: bool = False

    def before(self, call: Call) -> None:
        start = None if self.is_done else self._start_in(call)
        if start is not None:
            with torch.no_grad():
                _Walk(self.calls, self.arguments, self.lineage, self.operand.is_vast).run(start)
        if start is not None or call.index >= self.origin.order:
            self.calls.clear()
            self.is_done = True
        if self.is_done and _torch.running_node() is None:  # a backward pass is left to end, on the device's thread
            raise Stop(self)
        for written in () if call.schema.is_view else filter(_is_plain, call.written()):
            self._forget(written.untyped_storage())

    def after(self, call: Call, result: Any) -> None:
        if call.site.phase != "forward" or call.schema.written or call.schema.is_view:
            return
        if not (_is_plain(result) and all(map(_is_plain, call.tensors()))):
            return
        self.calls.append(_Made(call.with_tensors(Tensor.detach), result.detach()))
        self.size += result.nbytes
        room = max(_KEPT_BYTES, _KEPT_TENSORS * result.element_size() * torch.Size(self.operand.shape).numel())
        while self.size > room or len(self.calls) > _MOST_CALLS:
            self.size -= self.calls.popleft().output.nbytes

    def _start_in(self, call: Call) -> _Element | None:
        """Give the operand's element, if this is the origin's call or the one that the origin differentiates."""
        site, operand = self.origin.site, self.operand
        assert site is not None
        if site.phase == "forward" and call.index != self.origin.order:
            return None
        if (call.site.op, call.site.place, call.site.module) != (site.op, site.place, site.module):
            return None
        element = _broadcast(call.named().get(operand.name), operand.shape, operand.position)
        return element if element is not None and element.value == operand.value else None

    def _forget(self, storage: Any) -> None:
        def touches(made: _Made) -> bool:
            return any(tensor.untyped_storage() is storage for tensor in (made.output, *made.call.tensors()))

        self.calls = deque(made for made in self.calls if not touches(made))
        self.size = sum(made.output.nbytes for made in self.calls)
        self.arguments = {name: each for name, each in self.arguments.items() if each.untyped_storage() is not storage}


@dataclass
class _Walk:
    """Fills in `found`. Each of its readers of a call gives the next element to follow, or None at the end."""

    calls: deque[_Made]
    arguments: dict[str, Tensor]
    found: Lineage
    is_vast: bool

    def run(self, start: _Element) -> None:
        element: _Element | None = start
        for _ in range(_LONGEST):
            if element is None or self._is_argument(element):
                return
            element = self._back(element)

    def _is_argument(self, element: _Element) -> bool:
        for name, argument in self.arguments.items():
            if (own := element.seen_in(argument)) is not None:
                found = self.found
                found.kind, found.leaf, found.argument = "data", name, argument.detach()
                found.index, found.value = own.indices, own.value
                return True
        return False

    def _back(self, element: _Element) -> _Element | None:
        for call, output in reversed(self.calls):
            if (made := element.seen_in(output)) is not None:
                return self._through(call, made)
        return None

    def _through(self, call: Call, made: _Element) -> _Element | None:
        op = plain(call.schema.name)
        if op in _MOVES:
            return _moved_from(call, made)
        if op in _SUMS or op in ("std", "var"):
            return None if self.is_vast or made.value else self._through_reduction(call, made)
        operands = [_broadcast(tensor, made.tensor.shape, made.indices) for tensor in call.tensors()]
        elements = [element for element in operands if element is not None]
        if not elements or len(elements) < len(operands):
            return None
        if self.is_vast:
            keeps_size = op in _COPIES or op in ("mul", "div", "add", "sub", "rsub", "abs", "neg", "pow")
            return max(elements, key=lambda element: abs(element.value)) if keeps_size else None
        return self._through_pointwise(call, made, elements)

    def _through_pointwise(self, call: Call, made: _Element, elements: list[_Element]) -> _Element | None:
        op, first = plain(call.schema.name), elements[0]
        if op in _COPIES:
            return first if first.value == made.value else self._end("rounded", call, first)
        if made.value in _SATURATING.get(op, ()) and abs(first.value) != torch.inf:
            return self._end("saturated", call, first)
        if made.value:
            return None
        if op == "exp" and first.value != -torch.inf:
            return self._end("underflow", call, first)
        if op in ("relu", "clamp", "clamp_min") and first.value < 0:
            return self._end("cut", call, first)
        if op == "rsub" and len(elements) == 1:  # as in `1 - p`
            return first
        if op == "sub" and len(elements) == 2 and first.value and first.value == elements[1].value:
            return self._end_in_difference(call, elements)
        if op == "mul":
            return next((element for element in elements if not element.value), None)
        if (op in _KEEP_ZERO or op == "div") and not first.value:
            if op == "sqrt" or (op == "pow" and _is_half(call.named().get("exponent"))):
                self._note_root(call)
            return first
        return None

    def _through_reduction(self, call: Call, made: _Element) -> _Element | None:
        op, given = plain(call.schema.name), call.args[0]
        if not given.numel():
            self.found.kind, self.found.site = "empty", call.site
            return None
        terms = _terms_of(call, made)
        first = _Element(terms, (0,) * terms.dim())
        if op in ("std", "var"):
            return self._end("constant", call, first) if bool((terms == first.value).all()) else None
        if bool(terms.any()) or self.found.sum is not None:
            return None
        if "norm" in op:
            self._note_root(call)
        is_mask = not given.is_floating_point() or bool(((given == 0) | (given == 1)).all() and given.any())
        self.found.sum = Sum(call.site, terms.numel(), is_count=op == "sum" and is_mask)
        self.found.kind = "zeros"
        return first

    def _end_in_difference(self, call: Call, elements: list[_Element]) -> _Element | None:
        """End at a difference of equal values. If both are in one argument, as a box's corners are, name that."""
        for name, argument in self.arguments.items():
            first, second = (element.seen_in(argument) for element in elements)
            if first is not None and second is not None and first.indices != second.indices:
                self.found.leaf, self.found.index, self.found.other_index = name, first.indices, second.indices
        return self._end("equal", call, elements[0])

    def _note_root(self, call: Call) -> None:
        if self.found.sum is None and self.found.root is None:
            self.found.root = call.site

    def _end(self, kind: Kind, call: Call, given: _Element) -> _Element | None:
        self.found.kind, self.found.site, self.found.value = kind, call.site, given.value
        return None


def _is_half(exponent: Any) -> bool:
    return isinstance(exponent, float) and exponent == 0.5


def _terms_of(call: Call, made: _Element) -> Tensor:
    """Give the view of a reduction's input that has gone into one element of its result."""
    given: Tensor = call.args[0]
    dims = call.named().get("dim") or range(given.dim())
    reduced = {dim % max(1, given.dim()) for dim in dims}
    kept = [axis for axis in range(given.dim()) if axis not in reduced]
    at = dict(zip(range(given.dim()) if made.tensor.dim() == given.dim() else kept, made.indices, strict=True))
    return given[tuple(slice(None) if axis in reduced else at[axis] for axis in range(given.dim()))]


def _moved_from(call: Call, made: _Element) -> _Element | None:
    """Find the element that a call has only moved, by running the call on the elements' numbers."""
    sources = list(tensors_in(call.args[0]))
    numbered, count = [], 0
    for source in sources:
        numbered.append(torch.arange(count, count + source.numel(), device=source.device).view(source.shape))
        count += source.numel()
    first = numbered[0] if isinstance(call.args[0], Tensor) else numbered
    number = int(call.operator(first, *call.args[1:], **call.kwargs)[made.indices])
    for source in sources:
        if number < source.numel():
            index = torch.unravel_index(torch.tensor(number), source.shape) if source.dim() else ()
            return _Element(source, tuple(map(int, index)))
        number -= source.numel()
    return None


def _broadcast(tensor: Any, shape: tuple[int, ...], index: tuple[int, ...]) -> _Element | None:
    if not _is_plain(tensor) or tensor.dim() > len(shape):
        return None
    if any(have not in (1, need) for have, need in zip(reversed(tensor.shape), reversed(shape), strict=False)):
        return None
    return _Element(tensor.detach().expand(shape), index)


def _is_plain(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return False
    return not (value.is_nested or value.is_meta or value.is_complex() or value.is_quantized)
