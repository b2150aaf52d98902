"""A module's own tables, its wrappers, and what its state dict notes."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module inside DataParallel, DDP or a `torch.compile` wrapper; None for any other module."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return module._modules["module"]
    children = module._modules  # no dict in a scripted module
    return children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any outer wrappers."""
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def members(module: nn.Module) -> tuple[Mapping[str, nn.Module | None], dict[str, Any], dict[str, Any]]:
    """A module's own tables of children, parameters and buffers: several times faster than `parameters()`."""
    return module._modules, module._parameters, module._buffers


COMPILED_PART = "_orig_mod"
"""What `torch.compile` adds to the names of a module's parts."""

EXTRA_STATE_SUFFIX = "_extra_state"
"""Ends the key of what `get_extra_state` gave, in a state dict."""


def module_versions(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a state dict notes beside its items: the version of each submodule, by its name."""
    return getattr(state, "_metadata", {})


def with_versions(items: Mapping[str, Any], versions: Mapping[str, Any]) -> Any:
    """A state dict of `items` with these `module_versions`."""
    state = OrderedDict(items)
    vars(state)["_metadata"] = OrderedDict(versions)
    return state


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of a module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set
