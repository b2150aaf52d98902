"""For one call: which input caused each non-finite element of the outputs, or whether it was born there.

The call is run again with some origins' values made harmless. What is still non-finite did not come from those.
That needs no rule for any operator, and tells a fatal value from a harmless one in the same tensor:

    log([nan, -1.0]) = [nan, nan]
    log([0.5, -1.0]) = [-0.69, nan]     the first NaN was passed on, and the second is born here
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
"""What a non-finite value is replaced by. It is in the domain of `log`, `acos`, `logit` and a division."""

_PIECE = 1 << 18
"""How many elements of a large call are run again at once (`test_explaining_takes_little_more_than_the_step`)."""

_MOST_ORIGINS = 32
"""Of more origins than this in one call, the later ones count as the first."""

_SOFTMAX = ("softmax", "log_softmax", "safe_softmax")

_FINITE, _INF = 0, 1
"""The grades of an element. A NaN has the next."""

_CHOOSING = ("where", "masked_fill", "masked_fill_", "threshold_backward")
"""Pointwise operators that may ignore an input's element (`where_picks_the_later_of_two_bad_values`)."""


class Causes(NamedTuple):
    """The label of each element of an output, or of all of them, and which elements are `BORN` if any are."""

    labels: Tensor | int
    born: Tensor | None = None


def outputs_of(call: Call, result: Any) -> list[Tensor]:
    """The values that a call returned or wrote, each once, of those that can be non-finite."""
    tensors = {id(tensor): tensor for tensor in (*tensors_in(result), *call.written())}
    tensors.pop(id(_torch.padded_with_inf(call.schema.name, {}, result)), None)
    return [values for tensor in tensors.values() if (values := floating_values(tensor)) is not None]


@dataclass
class Attribution:
    """The experiment on one call.

    `call` has its inputs as they were before it ran, and `taints` are those that were not finite, by id.
    """

    call: Call
    taints: dict[int, Taint]
    outputs: list[Tensor]
    follows: bool = True
    """Without it nothing is run again, and any fault among the inputs is taken for the cause."""

    def __post_init__(self) -> None:
        self.links: dict[int, Link] = {}
        given = [link for taint in self.taints.values() for link in taint.links.values()]
        for link in sorted(given, key=lambda link: link.nan):  # of two ways from one origin, keep the NaN's
            self.links[link.origin.label] = link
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
                if (axis := self._axis_to_cut()) is not None:
                    return self._piece_by_piece(axis)
                return self._compare(position, found)
        if self.faults:
            return Causes(self.faults[0])
        if not found.nan:
            return Causes(self.masks[0])
        return Causes(BORN, computable(self.outputs[position]).isnan())

    def _axis_to_cut(self) -> int | None:
        """A dimension, counted from the end, along which a large call treats each slice alone."""
        output = self.outputs[0]
        if len(self.outputs) > 1 or output.numel() <= _PIECE:
            return None
        axes = [axis for axis in range(-output.dim(), 0) if output.shape[axis] > 1]
        if self.call.schema.name.strip("_").removesuffix("_backward_data") in _SOFTMAX:
            summed = self.call.named()["dim"] % output.dim() - output.dim()
            axes = [axis for axis in axes if axis != summed]
        elif not self._is_pointwise():
            return None
        for axis in axes:
            if output.numel() <= _PIECE * output.shape[axis]:  # one slice fits in a piece
                return axis
        return axes[0] if axes else None

    def _piece_by_piece(self, axis: int) -> Causes:
        """`causes`, a few slices at a time. Running a whole call again would take the memory of several tensors."""
        output = self.outputs[0]
        length = max(1, _PIECE * output.shape[axis] // output.numel())
        later_axes = [slice(None)] * (-axis - 1)
        labels: Tensor | int | None = None
        born = None
        for start in range(0, output.shape[axis], length):
            part: tuple[Any, ...] = (..., slice(start, start + length), *later_axes)
            if not (found := exact.find_in(output[part])):
                continue
            causes = self._piece(part, axis).causes(0, found)
            labels = _joined(labels, _as_one(causes.labels, output[part]), part, output)
            if causes.born is not None:
                if born is None:
                    born = torch.zeros(output.shape, dtype=torch.bool, device=output.device)
                born[part] = causes.born
        assert labels is not None
        return Causes(labels, born)

    def _piece(self, part: tuple[Any, ...], axis: int) -> "Attribution":
        """The experiment on one `part` of the call."""

        def cut(tensor: Tensor) -> Tensor:
            is_broadcast = tensor.dim() < -axis or tensor.shape[axis] <= 1
            return tensor if is_broadcast else tensor[part]

        piece = self.call.with_tensors(cut)
        taints = {}
        for whole, tensor in zip(self.call.tensors(), piece.tensors(), strict=True):
            if (taint := self.taints.get(id(whole))) is None:
                continue
            if taint.labels is not None:
                taint = Taint(taint.links, cut(taint.labels))
            taints[id(tensor)] = taint
        return Attribution(piece, taints, [self.outputs[0][part]])

    def _compare(self, position: int, found: exact.NonFiniteKinds) -> Causes:
        """`causes`, by comparing the output with those of the call on healed inputs."""
        # Nearly every call only passes one origin on, which needs no map of elements.
        if len(self.faults) == 1 and not exact.find_in(self._with_only(self.masks)[position]):
            return Causes(self.faults[0])
        if not self.faults and not found.nan and not exact.find_in(self._with_only(())[position]):
            return Causes(self.masks[0])

        actual = _grades(self.outputs[position])
        own = (_grades(self._with_only(self.masks)[position]) == actual) & (actual != _FINITE)
        if self.faults and self._is_pointwise() and self.call.schema.name not in _CHOOSING:
            own &= ~self._touched(actual)  # the harmless value may lie outside the operator's domain
        labels = torch.full_like(actual, (self.faults or self.masks)[0], dtype=torch.int32)
        if len(self.faults) > 1:
            self._tell_apart(labels, (actual != _FINITE) & ~own, actual, position)
        if self.masks:  # an Inf that goes away with the masks is one of them, but a NaN made from one is born here
            masked = own & (actual == _INF) & ~exact.non_finite(self._with_only(())[position])
            labels.masked_fill_(masked, self.masks[0])
            own &= ~masked
        if not exact.anywhere(own):
            return Causes(labels)
        return Causes(labels.masked_fill_(own, BORN), own)

    def _tell_apart(self, labels: Tensor, open_: Tensor, actual: Tensor, position: int) -> None:
        """Give each open element the first origin that alone makes it what it is, or else at least non-finite."""
        unclaimed = open_.clone()
        for label in self.faults[:_MOST_ORIGINS]:
            grades = _grades(self._with_only([label, *self.masks])[position])
            self._outcomes.pop(frozenset([label, *self.masks]))  # it is needed once, and may be large
            alike = open_ & (grades == actual)
            labels.masked_fill_(alike | (unclaimed & (grades != _FINITE)), label)
            open_ = open_ & ~alike
            unclaimed &= grades == _FINITE
            if not exact.anywhere(open_):
                break

    def _with_only(self, kept: Collection[int]) -> list[Tensor]:
        """The outputs of the call, had its inputs held the non-finite values of the origins `kept` and no others."""
        key = frozenset(kept)
        if key in self._outcomes:
            return self._outcomes[key]
        if self.call.schema.namespace != "aten" or "linalg" in self.call.schema.name:
            raise ValueError("it may have side effects, or fail on harmless values")
        written = {id(tensor) for tensor in self.call.written()}

        def healed(tensor: Tensor) -> Tensor:
            values = tensor
            if id(tensor) in self.taints:
                values = _healed(tensor, self.taints[id(tensor)], kept)
            if values is tensor and id(tensor) in written:
                return values.clone()
            return values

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


def _as_one(labels: Tensor | int, values: Tensor) -> Tensor | int:
    """`labels` as one number, if all non-finite elements of `values` have the same."""
    if isinstance(labels, int):
        return labels
    present = labels[exact.non_finite(values)].unique()
    return int(present) if len(present) == 1 else labels


def _joined(so_far: Tensor | int | None, labels: Tensor | int, part: tuple[Any, ...], output: Tensor) -> Tensor | int:
    """The labels `so_far`, with those of one more `part` of `output`. A map is made only once two of them differ."""
    if not isinstance(so_far, Tensor):
        if isinstance(labels, int) and so_far in (None, labels):
            return labels
        so_far = torch.full_like(output, so_far or BORN, dtype=torch.int32)
    so_far[part] = labels
    return so_far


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
