"""Whether a state is worth resuming from: a NaN or Inf in the weights is not, a mask is."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sapwood import tree
from sapwood._finite import exact
from sapwood._state.names import plain_name
from sapwood._tensors import floating_values
from sapwood.tree.paths import dotted

Intended = dict[str, set[str]]
"""By the name of a tensor, the kinds of non-finite value that it holds on purpose."""


def intended(objects: Mapping[str, Any]) -> Intended:
    """What the modules hold from the start: -Inf in a parameter (a CRF's forbidden moves), anything in a buffer."""
    found = {}
    for name, tensor in _module_tensors(objects):
        if kinds := _kinds(tensor):
            found[name] = kinds & {"-inf"} if isinstance(tensor, nn.Parameter) else kinds
    return found


def non_finite(objects: Mapping[str, Any], states: Mapping[str, Any], on_purpose: Intended) -> list[str]:
    """The names of the tensors that spoil `states`, the state of `objects`."""
    spoilt = []
    for name, tensor in _module_tensors(objects):
        masks = set() if isinstance(tensor, nn.Parameter) else {"-inf"}
        if _kinds(tensor) - masks - on_purpose.get(name, set()):
            spoilt.append(name)
    for name, value in objects.items():
        if not isinstance(value, nn.Module):
            spoilt += [dotted((name, *path)) for path, leaf in tree.items(states[name]) if _spoils(value, leaf)]
    return spoilt


def _spoils(owner: object, leaf: object) -> bool:
    if not isinstance(leaf, torch.Tensor):
        return False
    if isinstance(owner, Optimizer) or isinstance(leaf, nn.Parameter):
        return bool(_kinds(leaf))
    # Another object may keep weights, as a moving average does. A dict's tensors and a lone number are records.
    keeps_weights = not isinstance(owner, Mapping | torch.utils.data.DataLoader) and leaf.ndim > 0
    return keeps_weights and "nan" in _kinds(leaf)


def _module_tensors(objects: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, module in objects.items():
        if isinstance(module, nn.Module):
            for key, value in module.state_dict(keep_vars=True).items():
                if isinstance(value, torch.Tensor):
                    yield f"{name}.{plain_name(key, module)}", value


def _kinds(tensor: torch.Tensor) -> set[str]:
    """Which of "nan", "inf" and "-inf" this rank's part of `tensor` holds. A NaN hides the others."""
    values = floating_values(tensor)
    found = exact.NonFiniteKinds() if values is None else exact.find_in(values)
    return {kind for kind, present in zip(("nan", "inf", "-inf"), found, strict=True) if present}
