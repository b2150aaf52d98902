"""A step and its arguments, kept so that it can be run on them again."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from sapwood._loop.index import ModelIndex
from sapwood.guard.samples.draws import Draw
from sapwood.tree.walk import flatten

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Step = Callable[..., Any]
Caption = Callable[[Arguments, int], str | None]

_CHANGEABLE = (np.ndarray, torch.Generator, np.random.Generator, np.random.RandomState)


class Rerun(NamedTuple):
    """What a replay calls, and on what."""

    step: Step
    inputs: "Inputs"
    caption: Caption | None = None
    """Gives a row's text, where the batch itself has none."""
    fixed_shapes: bool = False
    """Whether the step runs only on arguments of these very shapes."""
    draws: Sequence[Draw] = ()
    """For the batch, or for each micro-batch, what its loader drew."""
    is_long: bool = False
    """Whether one replay takes so long that only the origin is worth it."""
    micro_batches: int | str | None = None
    """The position or name of an argument that is known to be a list of micro-batches."""
    iterators: Sequence[int | str] = ()
    """Those of the lists that stand for iterators."""
    has_rows: bool = True
    """False if the inputs are the pieces that a batch is put together from, so that their rows are no samples."""

    def rerun(self) -> "Rerun":
        return self


class Source(Protocol):
    """Knows, by the time a step has ended, how to run it again."""

    def rerun(self) -> Rerun: ...


class CachedSource:
    """Asks a source once, since each answer copies the step's inputs."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def rerun(self) -> Rerun:
        self._source = rerun = self._source.rerun()
        return rerun


class Inputs:
    """A step's arguments, safe from what the step does to them."""

    def __init__(self, arguments: Arguments, index: ModelIndex) -> None:
        leaves, self._spec = flatten(arguments, sort=False)
        self._leaves = _copies(leaves, index)

    def fresh(self, index: ModelIndex) -> Arguments:
        """The arguments for one more run."""
        arguments: Arguments = self._spec.unflatten(_copies(self._leaves, index))
        return arguments

    def kept(self) -> Arguments:
        """The arguments, to be read and not written."""
        arguments: Arguments = self._spec.unflatten(self._leaves)
        return arguments


def _copies(leaves: list[Any], index: ModelIndex) -> list[Any]:
    """A leaf that is there twice has one copy."""
    copies = dict(zip(map(id, leaves), leaves, strict=True))
    for key, leaf in copies.items():
        if isinstance(leaf, Tensor):
            if not leaf.requires_grad:
                copies[key] = leaf.clone()
            elif key not in map(id, index.parameters):
                copies[key] = leaf.detach().clone().requires_grad_()
        elif isinstance(leaf, _CHANGEABLE):
            copies[key] = copy.deepcopy(leaf)
    return [copies[id(leaf)] for leaf in leaves]
