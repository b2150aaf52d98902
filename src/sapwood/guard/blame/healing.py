"""Replays in which bad values are made harmless where they are born. What then stays away, they had caused."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._finite import exact
from sapwood._observe.calls import Call, FunctionCall, FunctionObserver, Observer
from sapwood._tensors import computable, floating_values
from sapwood.guard.blame.attribution import HARMLESS, outputs_of
from sapwood.guard.blame.taint import Origin
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.replay.updates import Stop
from sapwood.guard.step.damage import Damage
from sapwood.guard.step.inputs import Arguments
from sapwood.program.inputs import leaf_name
from sapwood.tree.walk import flatten

_MOST_ELEMENTS = 1 << 20
"""Among how many bad elements one is searched for. Each halving costs a replay."""


class Healer(FunctionObserver):
    """Heals what is born at the sites of `origins`, and ends the run after `limit` calls.

    A value from before the step is healed in whatever is computed from it. With `from_rows`, a bad element takes the
    value of a healthy row's, which passes a check of the whole row too, such as that it sums to 1.
    """

    def __init__(self, origins: Collection[Origin], limit: float, from_rows: bool) -> None:
        self._from_rows = from_rows
        self._sites = {origin.site for origin in origins}
        self._everywhere = any(origin.phase == "state" for origin in origins)
        self._limit = limit
        kernels = [origin for origin in origins if origin.unseen is not None and not origin.unseen.is_function]
        self._first_readers = {origin.order for origin in kernels}

    def before(self, call: Call) -> None:
        if call.index in self._first_readers:  # the earliest moment at which a bare kernel's output is seen
            self._heal_in_place(call.tensors())

    def after(self, call: Call, result: Any) -> None:
        if call.index > self._limit:
            raise Stop(self)
        at_origin = call.site in self._sites
        if not (at_origin or self._everywhere) or not call.gives_new_values(result):
            return
        for values in outputs_of(call, result):
            if exact.find_in(values):
                values.detach().copy_(_healed(values, masks_too=at_origin, from_rows=self._from_rows))

    def entered(self, call: FunctionCall) -> None:
        if call.next_index in self._first_readers:
            self._heal_in_place(call.inputs())

    def left(self, call: FunctionCall, result: Any) -> None:
        if call.site in self._sites:
            self._heal_in_place(call.outputs(result))

    def _heal_in_place(self, tensors: Iterable[Tensor]) -> None:
        """Heal what unseen code has written. A weight is left alone, since no replay would put it back."""
        for tensor in tensors:
            values = floating_values(tensor)
            if values is None or isinstance(tensor, nn.Parameter) or not exact.find_in(values):
                continue
            if values.is_contiguous() or 0 not in values.stride():  # an expanded tensor cannot be written
                values.data.copy_(_healed(values, masks_too=True, from_rows=self._from_rows))


def healed_arguments(arguments: Arguments, origins: Collection[Origin], from_rows: bool) -> Arguments:
    """`arguments`, with the leaves healed that are among `origins`."""
    leaves, spec = flatten(arguments, sort=False)
    names = {origin.leaf for origin in origins if origin.phase == "input"}
    for position, path in enumerate(spec.paths()):
        if leaf_name(path, arguments) in names:
            leaf = leaves[position]
            values = torch.as_tensor(leaf).detach()
            has_only_masks = exact.find([values])[0].could_be_mask  # which then are the fault
            leaves[position] = _like(_healed(values, masks_too=has_only_masks, from_rows=from_rows), leaf)
    healed: Arguments = spec.unflatten(leaves)
    return healed


def element_that_reaches(
    replayer: Replayer, origin: Origin, position: int, born: Tensor, damage: list[Damage]
) -> Tensor | None:
    """Of the elements `born` in an origin's output, some of which are masked out later, find one that does the damage.

    Returns a mask of that element, found by bisection (`of_two_rows_with_nan_one_is_masked_out`).
    """
    if not 2 <= born.count_nonzero() <= _MOST_ELEMENTS:
        return None

    def reaches(kept: Tensor) -> bool:
        healer = _HealerOfElements(origin.order, position, healed=born.reshape(-1).index_fill(0, kept, False))
        with replayer.run([healer]) as outcome:
            return bool(outcome.like(damage))

    places = born.reshape(-1).nonzero().flatten()
    if reaches(places[:0]):  # the damage has another cause as well
        return None
    while len(places) > 1:
        first, second = places.chunk(2)
        places = first if reaches(first) else second
    if not reaches(places):
        return None
    return torch.zeros_like(born).reshape(-1).index_fill_(0, places, True).view(born.shape)


@dataclass
class _HealerOfElements(Observer):
    """Heals the elements `healed` in the output at `position` of the call `index`."""

    index: int
    position: int
    healed: Tensor

    def after(self, call: Call, result: Any) -> None:
        if call.index == self.index:
            values = outputs_of(call, result)[self.position]
            values.detach().masked_fill_(self.healed.view(values.shape), HARMLESS)


def _healed(values: Tensor, *, masks_too: bool, from_rows: bool) -> Tensor:
    wide = computable(values)
    healed = wide.nan_to_num(nan=HARMLESS, posinf=HARMLESS, neginf=HARMLESS if masks_too else -math.inf)
    if from_rows and values.dim() > 1:
        bad = wide != healed
        healthy_rows = (~bad.flatten(1).any(1)).nonzero().flatten()
        if len(healthy_rows):
            healed = torch.where(bad, wide[healthy_rows[0]], wide)
    return healed.to(values.dtype)


def _like(values: Tensor, leaf: Any) -> Any:
    """`values` as a tensor, an array or a number, whichever `leaf` is."""
    if isinstance(leaf, Tensor):
        return values.requires_grad_(leaf.requires_grad)
    if getattr(leaf, "ndim", 0):
        return values.numpy()
    return values.item()
