"""Who holds the memory: weights, gradients, the optimizer, graphs and variables. Nothing here allocates a tensor.

The collector does not see what a graph has saved, so graphs are walked from the variables of the exception's frames.
Each storage counts once, for the first holder that is found to have it.
"""

import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._loop.training import Training
from sapwood._observe.calls import tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import is_torchs
from sapwood.guard.explain.evidence import graphs, names

_MODULE_DEPTH = 2
"""Activations are added up by so many parts of a module's name, as in `blocks.3`."""


@dataclass
class HoldingVariable:
    """A variable of the script's, with the memory that it keeps alive. Those of torch's frames have no name."""

    name: str
    frame: FrameType
    latest: str
    """An expression for the tensor in it whose graph is the newest."""
    tensors: int = 0
    own_bytes: int = 0
    graph_bytes: int = 0
    passes: int = 0
    """How often the graphs that it holds use any one weight: that many forward passes, or steps of a recurrence."""
    by_module: Counter[str] = field(default_factory=Counter)

    @property
    def bytes(self) -> int:
        return self.own_bytes + self.graph_bytes


class Holders:
    """Counts what lies on one kind of device."""

    def __init__(self, training: Training, error: BaseException, device_type: str) -> None:
        self._device_type = device_type
        self._storages: set[tuple[torch.device, int]] = set()
        self._nodes: set[Node] = set()
        named = list(training.named_parameters())
        self._modules = {id(weight): ".".join(name.split(".")[:-1][:_MODULE_DEPTH]) for name, weight in named}
        self.weights = self._count(tensor for _, tensor in (*named, *training.named_buffers()))
        self.gradients = self._count(weight.grad for _, weight in named if weight.grad is not None)
        self.optimizer = self._count(tensor for _, tensor in training.named_optimizer_state())

        found = []
        for frame, name, value in names.variables_in(names.users_frames(error)):
            found.append((frame, name, dict(names.tensors_within(name, value))))
        # A list of losses comes before the latest of them, and a loss before the activations that it is made of.
        found.sort(key=lambda each: _precedence(each[2].values()), reverse=True)
        self.variables = [self._variable(*each) for each in found if each[2]]
        # Inside a Sequential, or a backward pass, only torch's own frames lead to the graph.
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            tensors = list(tensors_in(list(variables_of(frame).values()))) if is_torchs(frame.f_code) else []
            if tensors:
                self.variables.append(self._variable(frame, "", {str(id(tensor)): tensor for tensor in tensors}))

    def _variable(self, frame: FrameType, name: str, held: dict[str, Tensor]) -> HoldingVariable:
        tensors = list(held.values())
        latest = max(held, key=lambda text: _precedence([held[text]]))
        variable = HoldingVariable(name, frame, latest, tensors=len(tensors))
        nodes = list(graphs.nodes_behind((tensor.grad_fn for tensor in tensors), self._nodes))
        uses: Counter[int] = Counter()
        module = ""
        for node in sorted(nodes, key=_torch.node_number):
            if not _torch.is_view_node(node):
                weights = [id(weight) for weight in graphs.weights_of(node) if id(weight) in self._modules]
                uses.update(weights)
                module = self._modules[weights[0]] if weights else module
            size = self._count(_torch.saved_by(node)[0])
            variable.graph_bytes += size
            variable.by_module[module] += size
        variable.passes = max(uses.values(), default=0)
        variable.own_bytes = self._count(tensors)
        return variable

    def _count(self, tensors: Iterable[Tensor]) -> int:
        total = 0
        for tensor in map(_torch.local, tensors):
            is_plain = tensor.layout is torch.strided and not (
                _torch.is_wrapper(tensor) or nn.parameter.is_lazy(tensor)
            )
            if not is_plain or tensor.device.type != self._device_type:
                continue
            storage = tensor.untyped_storage()
            key = tensor.device, storage.data_ptr()
            if key not in self._storages:
                self._storages.add(key)
                total += storage.nbytes()
        return total


def _precedence(tensors: Iterable[Tensor]) -> tuple[int, int]:
    numbers = [_torch.node_number(tensor.grad_fn) for tensor in tensors if tensor.grad_fn is not None]
    return len(numbers), max(numbers, default=0)
