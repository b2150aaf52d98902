"""Where a core's tensors go on this machine, which may not have the devices on which the core was written."""

from typing import Any

import torch

from sapwood import _random, _torch
from sapwood.guard.step.index import ModelIndex


def moves(content: dict[str, Any], index: ModelIndex) -> dict[str, str]:
    """For each device in a core, the one that takes its place: that on which the model now is.

    What was on the CPU beside a model on an accelerator stays there, as the lengths of packed sequences must.
    """
    recorded = [*_random.accelerators_in(content["random"]), *content["devices"].values()]
    accelerators = [name for name in recorded if name not in ("cpu", "meta")]
    tensors = (t for module in index.modules for t in (*module.parameters(False), *module.buffers(False)))
    in_use = list(dict.fromkeys(str(tensor.device) for tensor in tensors if not tensor.is_meta))
    if not in_use:
        return {name: name if _torch.has_device(name) else "cpu" for name in accelerators}
    home = next((name for name in in_use if name != "cpu"), "cpu")
    return {name: name if name in in_use else home for name in accelerators or ["cpu"]}


def moved_random_state(state: _random.RandomState, moves: dict[str, str]) -> _random.RandomState:
    """`state` with each accelerator's generator where its tensors go. Another kind of device cannot use it."""
    places = {name: moves[name] for name in _random.accelerators_in(state)}
    moved = {new: state[old] for old, new in places.items() if kind(new) == kind(old)}
    return moved | {name: value for name, value in state.items() if places.get(name, name) == name}


def kind(name: str | torch.device) -> str:
    """The type of a device, also of one that this torch has never heard of."""
    return str(name).partition(":")[0]
