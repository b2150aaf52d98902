"""Names as they are without DataParallel, DDP and `torch.compile`."""

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from sapwood._torch import COMPILED_PART

_PARALLEL = (DataParallel, DistributedDataParallel)


def plain_name(qualified_name: str, root: nn.Module) -> str:
    """The name of a submodule, parameter or buffer of `root`, without the parts that wrappers add at any depth.

    >>> plain_name("module.0.module.weight", DataParallel(nn.Sequential(DataParallel(nn.Linear(1, 1)))))
    '0.weight'
    >>> plain_name("module.weight", nn.ModuleDict({"module": nn.Linear(1, 1)}))
    'module.weight'
    """
    if "module" not in qualified_name and COMPILED_PART not in qualified_name:
        return qualified_name
    kept = []
    current: object = root
    for part in qualified_name.split("."):
        if part != COMPILED_PART and not (part == "module" and isinstance(current, _PARALLEL)):
            kept.append(part)
        current = _submodule(current, part)
    return ".".join(kept)


def _submodule(module: object, name: str) -> object:
    # A property may compute a weight, and move state as it does; no property is a step on the way to a wrapper.
    if not isinstance(module, nn.Module) or isinstance(getattr(type(module), name, None), property):
        return None
    return getattr(module, name, None)
