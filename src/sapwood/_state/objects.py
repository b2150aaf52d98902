"""The one state capture: the state of named objects, taken and put back. Checkpoints and cores share it."""

import contextlib
import random
from collections.abc import Iterator, Mapping, MutableMapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from sapwood import _random, _torch, tree
from sapwood._state import loaders
from sapwood._state.forms import generator_state, with_state
from sapwood._state.mismatch import MismatchError, is_torchs_own, mismatches
from sapwood._state.names import plain_name
from sapwood._text import printable

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def check(objects: Mapping[str, Any]) -> None:
    """Refuse objects whose state cannot be both taken and put back."""
    for name, value in objects.items():
        if not (_is_stateful(value) or isinstance(value, (MutableMapping, *_GENERATORS))):
            advice = (
                "use torchdata's StatefulDataLoader"
                if isinstance(value, DataLoader)
                else f"put plain values in a dict that you keep, as in {{'progress': {{{name!r}: ...}}}}"
            )
            raise TypeError(
                f"object {name!r}: expected state_dict() and load_state_dict(), a dict or a random generator, "
                f"found {type(value).__name__}; {advice}"
            )


def capture(objects: Mapping[str, Any], *, copy: bool = False) -> dict[str, Any]:
    """The state of each object, by name, with no wrapper's prefix in any key.

    It shares tensors with the objects, unless `copy` is set.

    >>> list(capture({"model": nn.DataParallel(nn.Linear(1, 1))})["model"])
    ['weight', 'bias']
    """
    check(objects)
    states = {name: _state_of(value) for name, value in objects.items()}
    return {name: _copy(state, {}) for name, state in states.items()} if copy else states


def restore(objects: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Put `states` into `objects`: all of them, or none and a ValueError that names the keys at fault.

    States that no object asks for are passed over. The objects share no memory with `states` afterwards, and the
    global random state is as it was.
    """
    with restoring(objects, states):
        pass


@contextlib.contextmanager
def restoring(objects: Mapping[str, Any], states: Mapping[str, Any]) -> Iterator[None]:
    """`restore`, undone if the block raises. The copy for that is on the CPU, since a device may have no room."""
    homes: dict[int, torch.device] = {}
    with _random.kept():  # a data loader draws a seed whenever it starts an iterator
        before = {name: _copy(state, {}, homes) for name, state in capture(objects).items()}
    if problems := mismatches(objects, before, states):
        raise MismatchError(problems)
    touched = []
    try:
        with _random.kept():
            # Generators go last, since loading a data loader draws from the one that it was given.
            for name in sorted(objects, key=lambda name: not _is_stateful(objects[name])):
                touched.append(name)
                _load_named(name, objects[name], states[name])
        yield
    except BaseException:
        with _random.kept():
            for name in [*touched, *(name for name in objects if isinstance(objects[name], _GENERATORS))]:
                _undo(objects[name], before[name], homes)
        raise


def _undo(value: Any, state: Any, homes: dict[int, torch.device]) -> None:
    if homes and not isinstance(value, nn.Module | Optimizer):  # those two know where their tensors belong
        away = [leaf for leaf in tree.leaves(state) if id(leaf) in homes]
        state = _copy(state, {id(leaf): _moved(leaf, homes[id(leaf)]) for leaf in away})
    _load(value, state)


def _is_stateful(value: object) -> bool:
    return all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))


def _state_of(value: Any) -> Any:
    if isinstance(value, nn.Module):
        module = _torch.unwrap(value)
        state = module.state_dict()
        # A wrapper and its module get one name. The module comes second, so its version stays.
        versions = {plain_name(key, module): version for key, version in _torch.module_versions(state).items()}
        return _torch.with_versions({plain_name(key, module): part for key, part in state.items()}, versions)
    if isinstance(value, _GENERATORS):
        return {"generator": value}
    if not _is_stateful(value):
        return dict(value)
    return loaders.state_of(value) if isinstance(value, DataLoader) else value.state_dict()


def _copy(state: Any, copies: dict[Any, Any], homes: dict[int, torch.device] | None = None) -> Any:
    """A deep copy in which tied tensors stay tied. `copies` gives, by id, leaves whose copy is already chosen.

    With `homes`, plain tensors are copied to the CPU, and it is told by the id of each copy which device that left.
    """

    def copy(leaf: Any) -> Any:
        if type(leaf) in (int, float, bool, str):
            return leaf
        if id(leaf) in copies:
            return copies[id(leaf)]
        if not isinstance(leaf, torch.Tensor) or nn.parameter.is_lazy(leaf):
            try:
                return deepcopy(leaf)
            except TypeError:  # an open file or a lock: a handle, not state
                return leaf
        key = _view(leaf)
        if key in copies:
            return copies[key]
        if homes is not None and type(leaf) in (torch.Tensor, nn.Parameter) and not (leaf.is_cpu or leaf.is_meta):
            copies[key] = _moved(leaf, torch.device("cpu"))
            homes[id(copies[key])] = leaf.device
        else:
            copies[key] = _like(leaf, leaf.detach().clone())
        return copies[key]

    return tree.map(copy, state)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return _like(tensor, tensor.detach().to(device))


def _like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values` as a leaf that is as trainable as `original`."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(values, original.requires_grad)
    return values.requires_grad_(original.requires_grad)


def _view(tensor: torch.Tensor) -> object:
    """A key that tensors share when they are the same view of the same memory."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested or not tensor.data_ptr():
        return id(tensor)
    flags = tensor.requires_grad, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), flags


def _load_named(name: str, value: Any, state: Any) -> None:
    try:
        _load(value, state)
    except Exception as error:
        if isinstance(error, OSError) or _torch.is_out_of_memory(error):  # no fault of the state
            raise
        reason = printable(" ".join(str(error).split()), 600)
        raise MismatchError([f"{name!r} refused its state with {type(error).__name__}: {reason}"]) from error


def _load(value: Any, state: Any) -> None:
    if isinstance(value, nn.Module):
        _load_module(_torch.unwrap(value), state)
    elif isinstance(value, Optimizer):
        _load_optimizer(value, state)
    elif isinstance(value, DataLoader):
        loaders.load(value, _copy(state, {}))
    elif isinstance(value, _GENERATORS):
        with_state(value, generator_state(state["generator"]))
    elif _is_stateful(value):
        value.load_state_dict(_copy(state, _on_live_devices(_pairs(state, value.state_dict()))))
    else:
        _load_values(value, state)


def _load_module(module: nn.Module, state: Mapping[str, Any]) -> None:
    live = module.state_dict(keep_vars=True)
    names = {plain_name(key, module): key for key in live}
    # Torch copies parameters and buffers into place. Any other entry is handed over as it is.
    copied = {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
    wrapped = {}
    for name, value in state.items():
        key = names.get(name, name)
        is_extra = key.endswith(_torch.EXTRA_STATE_SUFFIX)
        placed = _on_live_devices(_pairs(value, live.get(key))) if is_extra else {}
        wrapped[key] = value if id(live.get(key)) in copied else _copy(value, placed)
    saved_versions = _torch.module_versions(state)
    versions = {
        key: dict(saved_versions.get(plain_name(key, module), version))
        for key, version in _torch.module_versions(live).items()
    }
    module.load_state_dict(_torch.with_versions(wrapped, versions))


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    # Torch moves the state to its parameters, but not the tensors among the options, such as a learning rate.
    own = _copy(state, _on_live_devices(_pairs(state.get("param_groups"), optimizer.param_groups)))
    optimizer.load_state_dict(own)
    # Torch casts floating state to its parameter's dtype, which rounds float32 state beside bfloat16 weights.
    # Only the elementwise state of its own optimizers needs that cast.
    indices = [index for group in own.get("param_groups", ()) for index in group["params"]]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for index, parameter in zip(indices, parameters, strict=False):
        for key, saved in own.get("state", {}).get(index, {}).items():
            loaded = optimizer.state[parameter].get(key)
            cast = isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor) and saved.dtype != loaded.dtype
            if cast and not (saved.shape == parameter.shape and is_torchs_own(optimizer)):
                optimizer.state[parameter][key] = saved.to(loaded.device)


def _load_values(values: MutableMapping[Any, Any], state: Mapping[Any, Any]) -> None:
    pairs = _pairs(state, dict(values))
    copies = _on_live_devices(pairs)
    for saved, live in pairs:  # an optimizer or a loader may hold these too, so they must stay the same objects
        if isinstance(live, _GENERATORS) and type(saved) is type(live):
            copies[id(saved)] = with_state(live, generator_state(saved))
        elif isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor) and live.is_leaf and live.requires_grad:
            if saved.shape != live.shape:
                raise ValueError(f"a tensor was saved as {list(saved.shape)} and is {list(live.shape)} here")
            live.detach().copy_(saved.detach())
            copies[id(saved)] = live
    own = _copy(state, copies)
    values.clear()
    values.update(own)


def _pairs(saved: Any, live: Any) -> list[tuple[Any, Any]]:
    """The leaves that stand at the same path in both trees."""
    leaves = dict(tree.items(live))
    return [(leaf, leaves[path]) for path, leaf in tree.items(saved) if path in leaves]


def _on_live_devices(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Files are read onto the CPU; a tensor goes to the device of the one that it replaces."""
    return {
        id(saved): _moved(saved, live.device)
        for saved, live in pairs
        if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor)
        if saved.device != live.device and not live.is_meta
    }
