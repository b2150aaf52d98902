"""For one call: which input caused each non-finite element of the outputs, or whether it was born there.

The call is run again with some origins' values made harmless. What is still non-finite did not come from those.
That needs no rule for any operator, and tells a fatal value from a harmless one in the same tensor.
"""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood import _random, _torch
from sapwood._finite import exact
from sapwood._observe.calls import Call, tensors_in
from sapwood._tensors import computable, floating_values
from sapwood.guard.blame.taint import Link, Taint, precedence

BORN = 0
"""The label of an element that no input explains."""

HARMLESS = 0.5
_PIECE = 1 << 18
_MOST_ORIGINS = 32
"""Of more origins than this in one call, the later ones count as the first."""

_SOFTMAX = ("softmax", "log_softmax", "safe_softmax")
_CHOOSING = ("where", "masked_fill", "masked_fill_", "threshold_backward")
"""Pointwise operators that may ignore an input's element."""


class Causes(NamedTuple):
    """The label of each element of an output, or of all of them."""

    labels: Tensor | int
    born: Tensor | None = None


def outputs_of(call: Call, result: Any) -> list[Tensor]:
    """The values that a call returned or wrote, each once, of those that can be non-finite."""
    tensors = {id(tensor): tensor for tensor in (*tensors_in(result), *call.written())}
    tensors.pop(id(_torch.padded_with_inf(call.schema.name, {}, result)), None)
    return [values for tensor in tensors.values() if (values := floating_values(tensor)) is not None]


@dataclass
class Attribution:
    """`call` has its inputs as they were before it ran, and `taints` are those that were not finite, by id."""

    call: Call
    taints: dict[int, Taint]
    outputs: list[Tensor]
    follows: bool = True
    """Without it nothing is run again, and any fault among the inputs is taken for the cause."""

    def __post_init__(self) -> None:
        found = sorted((link for taint in self.taints.values() for link in taint.links.values()), key=lambda h: h.nan)
        self.links: dict[int, Link] = {link.origin.label: link for link in found}
        ordered = [link.origin for link in sorted(self.links.values(), key=precedence)]
        self.faults = [origin.label for origin in ordered if not origin.deliberate]
        self.masks = [origin.label for origin in ordered if origin.deliberate]
        self._outcomes: dict[frozenset[int], list[Tensor]] = {frozenset(self.links): self.outputs}

    def causes(self, position: int, found: exact.NonFiniteKinds) -> Causes:
        """The causes of the non-finite elements of one output, which holds `found`."""
        if not self.links:
            return Causes(BORN, exact.non_finite(self.outputs[position]))
        if self.follows:
            with contextlib.suppress(RuntimeError, ValueError, IndexError):  # it cannot be run again, or not alike
                axis = self._axis_to_cut()
                return self._compare(position, found) if axis is None else self._piece_by_piece(axis)
        if self.faults or not found.nan:
            return Causes((self.faults or self.masks)[0])
        return Causes(BORN, computable(self.outputs[position]).isnan())

    def _axis_to_cut(self) -> int | None:
        """For a large call that treats the slices along some dimension alone: that one, counted from the end."""
        output = self.outputs[0]
        is_softmax = self.call.schema.name.strip("_").removesuffix("_backward_data") in _SOFTMAX
        if len(self.outputs) > 1 or output.numel() <= _PIECE or not (is_softmax or self._is_pointwise()):
            return None
        whole = self.call.named()["dim"] % output.dim() - output.dim() if is_softmax else None
        axes = [axis for axis in range(-output.dim(), 0) if output.shape[axis] > 1 and axis != whole]
        return next((axis for axis in axes if output.numel() <= _PIECE * output.shape[axis]), axes[0] if axes else None)

    def _piece_by_piece(self, axis: int) -> Causes:
        """Running a whole call again would take as much memory as several of its tensors."""
        output = self.outputs[0]
        length = max(1, _PIECE * output.shape[axis] // output.numel())
        labels: Tensor | int | None = None
        born = None
        for start in range(0, output.shape[axis], length):
            part: tuple[Any, ...] = (..., slice(start, start + length), *[slice(None)] * (-axis - 1))
            if not (found := exact.find_in(output[part])):
                continue
            cause = self._piece(part, axis).causes(0, found)
            own = cause.labels
            if isinstance(own, Tensor) and len(present := own[exact.non_finite(output[part])].unique()) == 1:
                own = int(present)
            if isinstance(own, int) and not isinstance(labels, Tensor) and labels in (None, own):
                labels = own
            else:
                if not isinstance(labels, Tensor):
                    labels = torch.full_like(output, labels or BORN, dtype=torch.int32)
                labels[part] = own
            if cause.born is not None:
                born = torch.zeros(output.shape, dtype=torch.bool, device=output.device) if born is None else born
                born[part] = cause.born
        assert labels is not None
        return Causes(labels, born)

    def _piece(self, part: tuple[Any, ...], axis: int) -> "Attribution":
        def cut(tensor: Tensor) -> Tensor:
            return tensor[part] if tensor.dim() >= -axis and tensor.shape[axis] > 1 else tensor

        piece, taints = self.call.with_tensors(cut), {}
        for whole, tensor in zip(self.call.tensors(), piece.tensors(), strict=True):
            if (taint := self.taints.get(id(whole))) is not None:
                taints[id(tensor)] = taint if taint.labels is None else Taint(taint.links, cut(taint.labels))
        return Attribution(piece, taints, [self.outputs[0][part]])

    def _compare(self, position: int, found: exact.NonFiniteKinds) -> Causes:
        if len(self.faults) == 1 and not exact.find_in(self._with_only(self.masks)[position]):
            return Causes(self.faults[0])
        if not self.faults and not found.nan and not exact.find_in(self._with_only(())[position]):
            return Causes(self.masks[0])

        actual = _grades(self.outputs[position])
        own = (_grades(self._with_only(self.masks)[position]) == actual) & (actual > 0)
        if self.faults and self._is_pointwise() and self.call.schema.name not in _CHOOSING:
            own &= ~self._touched(actual)  # the harmless value may lie outside the operator's domain
        labels = torch.full_like(actual, (self.faults or self.masks)[0], dtype=torch.int32)
        if len(self.faults) > 1:
            self._tell_apart(labels, (actual > 0) & ~own, actual, position)
        if self.masks:
            masked = own & (actual == 1) & ~exact.non_finite(self._with_only(())[position])
            labels.masked_fill_(masked, self.masks[0])
            own &= ~masked
        return Causes(labels.masked_fill_(own, BORN), own if exact.anywhere(own) else None)

    def _tell_apart(self, labels: Tensor, open_: Tensor, actual: Tensor, position: int) -> None:
        """Give each open element the first origin that alone makes it what it is, or else at least non-finite."""
        unclaimed = open_.clone()
        for label in self.faults[:_MOST_ORIGINS]:
            grades = _grades(self._with_only([label, *self.masks])[position])
            self._outcomes.pop(frozenset([label, *self.masks]))
            alike = open_ & (grades == actual)
            labels.masked_fill_(alike | (unclaimed & (grades > 0)), label)
            open_ = open_ & ~alike
            unclaimed &= grades == 0
            if not exact.anywhere(open_):
                break

    def _with_only(self, kept: Collection[int]) -> list[Tensor]:
        """The outputs of the call, had its inputs held the non-finite values of the origins `kept` and no others."""
        written = {id(tensor) for tensor in self.call.written()}

        def healed(tensor: Tensor) -> Tensor:
            values = _healed(tensor, self.taints[id(tensor)], kept) if id(tensor) in self.taints else tensor
            return values.clone() if values is tensor and id(tensor) in written else values

        if (key := frozenset(kept)) not in self._outcomes:
            if self.call.schema.namespace != "aten" or "linalg" in self.call.schema.name:
                raise ValueError("it may have side effects, or fail on harmless values")
            call = self.call.with_tensors(healed)
            with same_random_state(call.operator, call.kwargs):
                self._outcomes[key] = outputs_of(call, call.operator(*call.args, **call.kwargs))
        return self._outcomes[key]

    def _is_pointwise(self) -> bool:
        return torch.Tag.pointwise in getattr(self.call.operator, "tags", ()) or self.call.schema.name in _CHOOSING

    def _touched(self, like: Tensor) -> Tensor:
        """The elements at which an input holds a value that is no mask."""
        touched = torch.zeros_like(like, dtype=torch.bool)
        for tensor in tensors_in(self.call.args):
            if (taint := self.taints.get(id(tensor))) is not None:
                touched |= exact.non_finite(tensor) & ~exact.non_finite(_healed(tensor, taint, self.masks))
        return touched


@contextlib.contextmanager
def same_random_state(operator: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Let `operator` run without moving any generator."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        yield
        return
    if kwargs.get("generator") is not None:
        kwargs["generator"] = kwargs["generator"].clone_state()
    with _random.kept():
        yield


def _healed(values: Tensor, taint: Taint, kept: Collection[int]) -> Tensor:
    """`values` with the non-finite elements of every origin not `kept` made harmless."""
    gone = [label for label in taint.links if label not in kept]
    if not gone:
        return values
    wide = computable(values)
    if taint.labels is None or len(gone) == len(taint.links):
        return wide.nan_to_num(HARMLESS, HARMLESS, HARMLESS).to(values.dtype)
    heal = torch.isin(taint.labels, taint.labels.new_tensor(gone)) & exact.non_finite(values)
    return wide.masked_fill(heal, HARMLESS).to(values.dtype)


def _grades(values: Tensor) -> Tensor:
    """0 for a finite element, 1 for an Inf, 2 for a NaN."""
    return exact.non_finite(values).to(torch.uint8) + computable(values).isnan()
