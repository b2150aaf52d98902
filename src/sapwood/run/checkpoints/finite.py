"""Whether a state is worth resuming from: a NaN or Inf in the weights is not, a mask is."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from sapwood import tree
from sapwood._finite import exact, masks
from sapwood._state.names import plain_name
from sapwood._tensors import floating_values
from sapwood.tree.paths import dotted


def at_start(objects: Mapping[str, Any]) -> dict[str, masks.Earlier]:
    """What the modules' tensors hold before training, by name."""
    tensors = _module_tensors(objects)
    return {name: masks.Earlier(_kinds(t), t.shape) for name, t in tensors if not nn.parameter.is_lazy(t)}


def non_finite(objects: Mapping[str, Any], states: Mapping[str, Any], start: Mapping[str, masks.Earlier]) -> list[str]:
    """The names of the tensors that spoil `states`, the state of `objects`."""
    spoilt = [name for name, t in _module_tensors(objects) if _spoils_module(name, t, start.get(name, masks.Earlier()))]
    for name, value in objects.items():
        if not isinstance(value, nn.Module):
            spoilt += [dotted((name, *path)) for path, leaf in tree.items(states[name]) if _spoils(value, leaf)]
    return spoilt


def _spoils_module(name: str, tensor: torch.Tensor, earlier: masks.Earlier) -> bool:
    if not (found := _kinds(tensor)):
        return False
    if isinstance(tensor, nn.Parameter):
        return not masks.fits_parameter(found, earlier.kinds.could_be_mask)
    return not masks.fits_buffer(name, tensor, found, earlier)


def _spoils(owner: object, leaf: object) -> bool:
    if not isinstance(leaf, torch.Tensor):
        return False
    if isinstance(owner, Optimizer) or isinstance(leaf, nn.Parameter):
        return bool(_kinds(leaf))
    # Another object may keep weights, as a moving average does. A dict's tensors and a lone number are records.
    keeps_weights = not isinstance(owner, Mapping | torch.utils.data.DataLoader) and leaf.ndim > 0
    return keeps_weights and _kinds(leaf).nan


def _module_tensors(objects: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, module in objects.items():
        if isinstance(module, nn.Module):
            for key, value in module.state_dict(keep_vars=True).items():
                if isinstance(value, torch.Tensor):
                    yield f"{name}.{plain_name(key, module)}", value


def _kinds(tensor: torch.Tensor) -> exact.NonFiniteKinds:
    """What this rank's part of `tensor` holds."""
    values = floating_values(tensor)
    return exact.NonFiniteKinds() if values is None else exact.find_in(values)
