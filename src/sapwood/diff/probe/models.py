"""The models that a loop has called, and the names of their tensors."""

import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sapwood import _torch
from sapwood._loop import naming
from sapwood._loop.naming import NamedModel
from sapwood._state.names import plain_name


class _Known(NamedTuple):
    label: str
    ref: "weakref.ref[nn.Module]"


class _Label(NamedTuple):
    text: str
    parameter_ids: set[int]


class Models:
    """A model that is built again, as on resuming, keeps its label. Names show labels only if there are several."""

    def __init__(self) -> None:
        self._known: list[_Known] = []
        self._modules = WeakIdKeyDictionary()
        self._labels: dict[tuple[object, ...], _Label] = {}
        """By the names and shapes of a model's parameters."""

    def register_module(self, module: nn.Module, frame: FrameType) -> NamedModel | None:
        """Take in the model that `module` belongs to. Return it, with its label, if it is new."""
        if module in self._modules:
            return None
        return self._register(naming.model_around(module, frame))

    def register_parameters(self, parameters: Iterable[Tensor], frame: FrameType) -> None:
        """Look for the models of any parameters that no call has shown, as when a script calls `model.forward`."""
        unknown = set(map(id, parameters))
        for _, model in self.alive():
            unknown.difference_update(map(id, model.parameters()))
        for named in naming.models_with(unknown, frame):
            self._register(named)

    def alive(self) -> list[NamedModel]:
        self._known = [known for known in self._known if known.ref() is not None]
        return [NamedModel(known.label, model) for known in self._known if (model := known.ref()) is not None]

    def holding(self, parameters: Iterable[Tensor]) -> list[NamedModel]:
        wanted = set(map(id, parameters))
        return [named for named in self.alive() if not wanted.isdisjoint(map(id, named.model.parameters()))]

    def qualified(self, label: str, name: str) -> str:
        if len(self._labels) < 2:
            return name
        return ".".join(filter(None, (label, name)))

    def named_parameters(self, named: NamedModel) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in named.model.named_parameters():
            yield self.qualified(named.name, plain_name(name, named.model)), parameter

    def named_buffers(self, named: NamedModel) -> Iterator[tuple[str, Tensor]]:
        """Give the floating-point buffers that a checkpoint would hold. The others are counters and caches."""
        for path, module in named.model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point() and name not in _torch.unsaved_buffers(module):
                    own = plain_name(f"{path}.{name}".lstrip("."), named.model)
                    yield self.qualified(named.name, own), buffer

    def tensor_names(self) -> dict[int, str]:
        """Name every parameter and buffer, by its id."""
        names = {}
        for label, model in self.alive():
            for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                names[id(tensor)] = self.qualified(label, plain_name(name, model))
        return names

    def _register(self, named: NamedModel) -> NamedModel | None:
        model = named.model
        inside = set(map(id, model.modules()))
        for module in model.modules():
            self._modules[module] = None
        layout = tuple((plain_name(name, model), _shape(each)) for name, each in model.named_parameters())
        own = set(map(id, model.parameters()))
        if not own or any(own < set(map(id, known.parameters())) for _, known in self.alive()):
            return None  # it is a loss, or a part of a model, such as `model[:2]`
        self._labels = {key: label for key, label in self._labels.items() if not label.parameter_ids < own}
        label = self._labels.setdefault(layout, _Label(named.name, own)).text
        self._known = [known for known in self._known if id(known.ref()) not in inside]
        self._known.append(_Known(label, weakref.ref(model)))
        return NamedModel(label, model)


def _shape(parameter: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
