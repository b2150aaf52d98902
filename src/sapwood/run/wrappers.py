"""Modules and their names as they are without DataParallel, DDP and `torch.compile`."""

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from sapwood._torch import compiled_original


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any outer wrappers."""
    while (inner := _inside(module)) is not None:
        module = inner
    return module


def plain_name(qualified_name: str, root: nn.Module) -> str:
    """The name of a submodule, parameter or buffer of `root`, without the parts that wrappers add at any depth.

    >>> plain_name("module.0.module.weight", DataParallel(nn.Sequential(DataParallel(nn.Linear(1, 1)))))
    '0.weight'
    >>> plain_name("module.weight", nn.ModuleDict({"module": nn.Linear(1, 1)}))
    'module.weight'
    """
    if "module" not in qualified_name and "_orig_mod" not in qualified_name:
        return qualified_name
    kept = []
    current: object = root
    for part in qualified_name.split("."):
        if not isinstance(current, nn.Module):
            kept.append(part)
            continue
        child = getattr(current, part, None) if part in ("module", "_orig_mod") else _submodule(current, part)
        if child is None or child is not _inside(current):
            kept.append(part)
        current = child
    return ".".join(kept)


def _inside(module: nn.Module) -> nn.Module | None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return compiled_original(module)


def _submodule(module: nn.Module, name: str) -> object:
    # A property may compute a weight, and move state as it does; no property is a step on the way to a wrapper.
    return None if isinstance(getattr(type(module), name, None), property) else getattr(module, name, None)
