"""Weak references to the models, optimizers and parameters in a call, so that `del model` frees the model at once."""

import weakref
from collections import OrderedDict
from typing import Any

from torch import nn

from sapwood import _torch

_MOST_MODULES = 1024
"""Past this the cache starts afresh, so that a loop which makes a module at each step cannot fill it."""


class Borrowed(weakref.ref[Any]):
    """Refers to an object of the script's, which a replay uses as it is by then. Calling it gives that, or None."""

    __slots__ = ()


class BorrowedLayers(Borrowed):
    """Refers to a `Sequential`, and builds it again if only its layers are left, as after `features[:16](x)`."""

    __slots__ = ("layers",)
    layers: dict[str, Any]

    def __call__(self) -> Any:
        whole = super().__call__()
        if whole is not None:
            return whole
        layers = OrderedDict((name, resolved(layer)) for name, layer in self.layers.items())
        if any(layer is None for layer in layers.values()):
            return None
        return nn.Sequential(layers)


class BorrowedModules:
    """Makes the reference to each module once."""

    def __init__(self) -> None:
        self._known: dict[int, Borrowed] = {}

    def of(self, module: nn.Module) -> Borrowed | nn.Module:
        """Borrow a module. One with no parameters is given back, since `nn.MSELoss()(a, b)` must be replayed too."""
        borrowed = self._known.get(id(module))
        if borrowed is not None and weakref.ref.__call__(borrowed) is module:
            return borrowed
        if not _has_parameters(module):
            return module
        if type(module) is nn.Sequential:
            borrowed = BorrowedLayers(module)
            layers = _torch.members(module)[0]
            borrowed.layers = {name: self.of(layer) for name, layer in layers.items() if layer is not None}
        else:
            borrowed = Borrowed(module)
        if len(self._known) >= _MOST_MODULES:
            self._known.clear()
        self._known[id(module)] = borrowed
        return borrowed


def resolved(value: Any) -> Any:
    """Give the object that `value` has borrowed, or else `value` itself."""
    return value() if isinstance(value, Borrowed) else value


def _has_parameters(module: nn.Module) -> bool:
    if "_modules" not in vars(module):  # its `__init__` has not run yet
        return False
    children, parameters, _ = _torch.members(module)
    for parameter in parameters.values():
        if parameter is not None:
            return True
    return any(_has_parameters(child) for child in children.values() if child is not None)
