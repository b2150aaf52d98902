"""A step's arguments, kept so that it can be run on them again."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sapwood.guard.census import Census
from sapwood.tree.nodes import ATOMS
from sapwood.tree.walk import flatten

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_CHANGEABLE = (np.ndarray, torch.Generator, np.random.Generator, np.random.RandomState)


class Inputs:
    """A step's arguments, safe from what the step does to them."""

    def __init__(self, arguments: Arguments, census: Census) -> None:
        args, kwargs = arguments
        self._build: Callable[[list[Any]], Arguments]
        # The two commonest calls need no walk, which is a tenth of the guard's cost on a small model.
        if not kwargs and ATOMS.issuperset(map(type, args)):
            leaves, self._build = list(args), lambda leaves: (tuple(leaves), {})
        elif not kwargs and len(args) == 1 and type(args[0]) is dict and ATOMS.issuperset(map(type, args[0].values())):
            keys = list(args[0])
            leaves, self._build = [*args[0].values()], lambda leaves: ((dict(zip(keys, leaves, strict=True)),), {})
        else:
            leaves, spec = flatten(arguments, sort=False)
            self._build = spec.unflatten
        self._leaves = _copies(leaves, census)

    def fresh(self, census: Census) -> Arguments:
        """The arguments for one more run."""
        return self._build(_copies(self._leaves, census))

    def kept(self) -> Arguments:
        """The arguments, to be read and not written."""
        return self._build(self._leaves)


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
