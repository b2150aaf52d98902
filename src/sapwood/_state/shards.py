"""Sharded tensors (FSDP2's DTensors): taken out of a state to be saved, and put back at any world size."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sapwood import tree
from sapwood._state.objects import capture
from sapwood._torch import distributed_part, is_sharded
from sapwood.tree.paths import Path, dotted
from sapwood.tree.walk import flatten

Reader = Callable[[dict[str, torch.Tensor]], None]
"""Fills this rank's part of each tensor, given by its dotted path."""


def take_out(states: dict[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """`states` with a meta tensor in the place of each sharded one, and the sharded ones by their dotted paths."""
    sharded = {dotted(path): leaf for path, leaf in tree.items(states) if is_sharded(leaf)}
    if not sharded:
        return states, {}
    whole = tree.map(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta") if is_sharded(t) else t, states)
    return whole, sharded


def put_back(
    states: dict[str, Any], objects: Mapping[str, Any], read: Reader | None = None, unread: Collection[str] = ()
) -> dict[str, Any]:
    """`states` with its tensors split as those of `objects` are.

    Those whose dotted paths are `unread` are filled by `read`, and are whole if the object is not sharded.
    """
    models = _sharded_models(objects, states)
    if read is None and not models:
        return states
    leaves, spec = flatten(states)
    targets = {}
    for index, (path, saved) in enumerate(zip(spec.paths(), leaves, strict=True)):
        if not isinstance(saved, torch.Tensor):
            continue
        model = models.get(path)
        if dotted(path) in unread:
            leaves[index] = targets[dotted(path)] = _blank(saved, model)
        elif model is not None and model.shape == saved.shape:
            leaves[index] = distributed_part(saved, model.device_mesh, model.placements)
    if read is not None:
        read(targets)
    return dict(spec.unflatten(leaves))


def _sharded_models(objects: Mapping[str, Any], states: dict[str, Any]) -> dict[Path, Any]:
    """For each path, the sharded tensor to follow. A new optimizer has no state yet, and follows its parameters."""
    models = {}
    for name, value in objects.items():
        if isinstance(value, Optimizer) and isinstance(states.get(name), Mapping):
            parameters = dict(enumerate(parameter for group in value.param_groups for parameter in group["params"]))
            for path, _ in tree.items(states[name].get("state")):
                if path and is_sharded(parameters.get(path[0])):
                    models[name, "state", *path] = parameters[path[0]]
    live = capture({name: value for name, value in objects.items() if not isinstance(value, DataLoader)})
    return models | {path: leaf for path, leaf in tree.items(live) if is_sharded(leaf)}


def _blank(saved: torch.Tensor, model: Any) -> torch.Tensor:
    if model is not None and model.shape == saved.shape:
        return torch.empty_like(model.detach(), dtype=saved.dtype)
    whole = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
    return whole if model is None else distributed_part(whole, model.device_mesh, None)
