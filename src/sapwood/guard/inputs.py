"""A step's arguments, kept so that it can be run on them again."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.guard.subject import Census
from sapwood.tree.paths import Path, dotted
from sapwood.tree.walk import Spec, flatten

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_CHANGEABLE = (np.ndarray, torch.Generator, np.random.Generator, np.random.RandomState)


@dataclass(slots=True)
class Inputs:
    """A step's arguments, safe from what the step does to them."""

    leaves: list[Any]
    spec: Spec

    @classmethod
    def keep(cls, arguments: Arguments, census: Census) -> "Inputs":
        leaves, spec = flatten(arguments, sort=False)
        return cls(_copies(leaves, census), spec)

    def fresh(self, census: Census) -> Arguments:
        """The arguments for one more run."""
        arguments: Arguments = self.spec.unflatten(_copies(self.leaves, census))
        return arguments

    def kept(self) -> Arguments:
        """The arguments, to be read and not written."""
        arguments: Arguments = self.spec.unflatten(self.leaves)
        return arguments


def leaf_name(path: Path, arguments: Arguments) -> str:
    """The dotted name of the leaf at `path` in `(args, kwargs)`: within a lone argument, from that argument."""
    args, kwargs = arguments
    return dotted(path[2:] if len(args) + len(kwargs) == 1 and len(path) > 2 else path[1:])


def _copies(leaves: list[Any], census: Census) -> list[Any]:
    copies: dict[int, Any] = {}
    for leaf in leaves:
        if id(leaf) in copies:
            continue
        if isinstance(leaf, Tensor):
            if not leaf.requires_grad:
                copies[id(leaf)] = leaf.clone()
            elif not any(leaf is parameter for parameter in census.parameters):
                copies[id(leaf)] = leaf.detach().clone().requires_grad_()
        elif isinstance(leaf, _CHANGEABLE):
            copies[id(leaf)] = copy.deepcopy(leaf)
    return [copies.get(id(leaf), leaf) for leaf in leaves]
