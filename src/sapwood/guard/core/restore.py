"""Putting what a core holds into live objects, on a machine that may not have the devices that it names."""

import copy
import dataclasses
from typing import Any

import torch

from sapwood import _random, _torch, tree
from sapwood._loop.index import ModelIndex, parameters_of
from sapwood._loop.training import Training
from sapwood._state import objects as states
from sapwood._state import shards
from sapwood._text import listed, printable
from sapwood.guard.core import contents
from sapwood.guard.step.snapshots import put_back


def restore_into(training: Training, content: dict[str, Any], path: str) -> None:
    """Load the `content` of the core at `path` into as much as `training` has of it."""
    index, saved = training.index(), content["states"]
    for noun, given in (("model", training.models), ("optimizer", training.optimizers)):
        count = sum(name.startswith(f"{noun} ") for name in saved)
        if given and len(given) != count:
            names = f" ({printable(', '.join(content['models']))})" if noun == "model" and content["models"] else ""
            raise ValueError(f"{path} holds {count} {noun}(s){names}, and {len(given)} were given")
    objects = {name: live for name, live in contents.stateful_objects(training).items() if saved.get(name) is not None}
    whole = {name: _with_frozen(saved[name], content["frozen"].get(name), objects[name], path) for name in objects}
    states.restore(objects, shards.put_back(whole, objects))
    for prefix, module in dataclasses.replace(training, names=None).named_modules():
        module.training = content["training"].get(prefix, module.training)
        for name, carried in content["carried"].get(prefix, {}).items():
            device = next(iter(tree.leaves(getattr(module, name, None))), None)
            device = getattr(device, "device", None) or next((p.device for p in module.parameters()), index.device)
            setattr(module, name, tree.map_tensors(lambda t, to=device: t.detach().to(to, copy=True), carried))
    for optimizer, loose in zip(training.optimizers, content["loose"], strict=False):
        for position, values in loose.items():
            put_back(parameters_of(optimizer)[position], values)
    _random.restore(_moved_random_state(content["random"], moves(content, index)))


def _with_frozen(state: Any, checksums: dict[str, str] | None, model: Any, path: str) -> Any:
    """`state`, with the model's own values where the core has only their checksums."""
    if not checksums:
        return state
    live = {key: value for key, value in states.capture({"model": model})["model"].items() if key in checksums}
    if wrong := [key for key in checksums if key in live and contents.checksum(live[key]) != checksums[key]]:
        raise ValueError(
            f"{path} holds only checksums of the frozen weights, and the model's differ from them: "
            f"{listed(wrong, 3, printable)}; load the weights that the run began with first"
        )
    filled = copy.copy(state)
    filled.update(live)
    return filled


def moves(content: dict[str, Any], index: ModelIndex) -> dict[str, str]:
    """Give for each device in a core the one that takes its place: that on which the model now is.

    What was on the CPU beside a model on an accelerator stays there, as the lengths of packed sequences must.
    """
    of_models = content["model_devices"] or _random.accelerators_in(content["random"])  # as older cores tell it
    recorded = [*of_models, *content["devices"].values()]
    accelerators = [name for name in recorded if name not in ("cpu", "meta")]
    tensors = (t for module in index.modules for t in (*module.parameters(False), *module.buffers(False)))
    in_use = list(dict.fromkeys(str(tensor.device) for tensor in tensors if not tensor.is_meta))
    if not in_use:
        return {name: name if _torch.has_device(name) else "cpu" for name in accelerators}
    home = next((name for name in in_use if name != "cpu"), "cpu")
    return {name: name if name in in_use else home for name in accelerators or ["cpu"]}


def _moved_random_state(state: _random.RandomState, moves: dict[str, str]) -> _random.RandomState:
    """`state` with each accelerator's generator where its tensors go. Another kind of device cannot use it."""
    places = {name: moves.get(name, name) for name in _random.accelerators_in(state)}
    moved = {new: state[old] for old, new in places.items() if kind(new) == kind(old)}
    return moved | {name: value for name, value in state.items() if places.get(name, name) == name}


def kind(name: str | torch.device) -> str:
    """The type of a device, also of one that this torch has never heard of."""
    return str(name).partition(":")[0]
