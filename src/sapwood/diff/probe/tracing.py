"""Records which values of one step are made from which, with a digest of each.

The trace runs from the end of the step before, or for the first step from the start of the script, to the update.
"""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _signals, _torch, tree
from sapwood._loop.by_hand import graph_of, leaves_of
from sapwood._loop.naming import NamedModel
from sapwood._observe.mode import OperatorMode
from sapwood._observe.sites import Site
from sapwood._tensors import dense_values
from sapwood.diff.probe.journal import current_place
from sapwood.diff.probe.memory import Memory, Node, ancestors
from sapwood.diff.probe.models import Models
from sapwood.diff.probe.operators import Operators
from sapwood.diff.records import Draw, Loaded, Place, Trace, Value

_MOST_BATCHES = 64
_MOST_INDICES = 8


class Tracer:
    """The listener tells it what the loop does. It does nothing until `start`."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._memory = Memory()
        self._operators = Operators(self._memory)
        self._mode: OperatorMode | None = None
        self._called: set[int] = set()
        self._in_eval_mode: set[tuple[str, str]] = set()
        self._losses: list[Node] = []
        self._gradients: dict[int, Node] = {}
        self._writers: dict[int, list[Site]] = {}
        self._batches: dict[Node, Loaded] = {}

    @property
    def is_on(self) -> bool:
        return self._mode is not None

    def start(self) -> None:
        """Trace until the process ends, which it does after this step."""
        if self._mode is None:
            self._mode = OperatorMode([self._operators], {})
            for named in self._models.alive():
                self.note_model(named)
            self._mode.__enter__()

    def note_model(self, named: NamedModel) -> None:
        if self._mode is None:
            return
        self._mode.locator.adopt(named.name, named.model)
        self._operators.has_seen_a_model = True
        for buffer in named.model.buffers():
            self._memory.declare(buffer, "constant")
        for parameter in named.model.parameters():
            self._writers[id(parameter)] = self._memory.writers(parameter)

    def note_forward(self, module: nn.Module, arguments: Any) -> None:
        if not self._is_recording():
            return
        if id(module) in self._called:  # the loop has come round to its next micro-batch
            self._next_part()
        self._called.add(id(module))
        if next(module.parameters(), None) is None:  # a loss, or a transform of the data
            return
        for node in filter(None, map(self._memory.read_with_digest, _tensors_of(arguments))):
            if node.value.origin not in ("computed", "weight") and not node.value.given_by:
                node.change(given_by="caller")

    def note_batch(self, iterator: Any, batch: Any) -> None:
        """Take a loader's batch as it comes. How it was made cannot be seen when a worker has made it."""
        indices = _torch.yielded_indices(iterator)
        if not self._is_recording():
            return
        if not isinstance(indices, list) or not all(isinstance(index, int) for index in indices):
            indices = None
        loaded = Loaded(indices and indices[:_MOST_INDICES], _torch.has_own_generator(iterator), current_place())
        for tensor in _tensors_of(batch):
            if (values := dense_values(tensor)) is None:
                continue
            node = Node(Value([], "data", None, self._operators.part, place=loaded.place, given_by="loader"))
            node.take_digest(values)
            self._memory.write_slice(values, node)  # a batch may be a view of the dataset
            self._batches[node] = loaded

    def begin_backward(self, losses: list[Tensor], scale: float) -> None:
        if not self._is_recording():
            return
        self._operators.backward_scale = scale
        self._losses += filter(None, map(self._memory.read_with_digest, losses))
        for leaf in leaves_of(graph_of(losses)):
            node = None if leaf.grad is None else self._memory.read(leaf.grad)
            if leaf.grad is not None and node is not None and node.site is None:  # nothing has cleared it
                self._memory.declare(leaf.grad, "old gradient")
        for named in self._models.alive():
            modules = _torch.unwrap(named.model).named_modules()
            self._in_eval_mode.update((named.name, name) for name, module in modules if not module.training)

    def end_backward(self) -> None:
        self._operators.backward_scale = None
        self._next_part()

    def note_gradients(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        if self.is_on:
            for weight, gradient in pairs:
                if (node := self._memory.read(gradient)) is not None:
                    self._gradients[id(weight)] = node

    def begin_update(self) -> None:
        self._operators.is_paused = self.is_on

    def end_update(self) -> None:
        """Go on only if the update was made inside the backward pass. Otherwise what follows is the next step's."""
        if self._operators.backward_scale is not None:
            self._operators.is_paused = False

    def finish(self, parameters: Mapping[str, Tensor]) -> Trace:
        """Keep what the losses and the gradients depend on. That leaves out logging and evaluation."""
        assert self._mode is not None
        self._operators.is_paused = True
        gradients = {name: self._gradients[id(p)] for name, p in parameters.items() if id(p) in self._gradients}
        nodes = ancestors([*self._losses, *gradients.values()])
        positions = {node: position for position, node in enumerate(nodes)}
        names = self._models.tensor_names()
        batches = {id(self._batches[node]): self._batches[node] for node in nodes if node in self._batches}
        return Trace(
            values=[self._finished(node, positions, names) for node in nodes],
            losses=[positions[node] for node in self._losses],
            gradients={name: positions[node] for name, node in gradients.items()},
            writes={name: _places(self._writers.get(id(weight), [])) for name, weight in parameters.items()},
            draws=[Draw(operator, count, _place(site)) for operator, count, site in self._operators.draws],
            batches=list(batches.values())[:_MOST_BATCHES],
            in_eval_mode=[self._models.qualified(*each) for each in sorted(self._in_eval_mode)],
            was_compiled=self._mode.locator.compiled,
        )

    def _finished(self, node: Node, positions: dict[Node, int], names: dict[int, str]) -> Value:
        parents = [positions[parent] for parent in node.parents]
        name = names.get(node.owner or 0, "")
        value = dataclasses.replace(node.value, parents=parents, name=name, views=_places(node.views))
        if (site := node.site) is None:
            return value
        return dataclasses.replace(
            value,
            op=site.op,
            place=_place(site),
            inner=site.inner and _place(site.inner),
            module=None if site.module is None else self._models.qualified(site.model, site.module),
            phase=site.phase,
        )

    def _is_recording(self) -> bool:
        return self.is_on and not self._operators.is_paused

    def _next_part(self) -> None:
        self._operators.part += 1
        self._called.clear()


def _tensors_of(value: Any) -> list[Tensor]:
    with _signals.errors_ignored():  # a batch may be of any class
        return [leaf for leaf in tree.leaves(value) if isinstance(leaf, torch.Tensor)]
    return []


def _place(site: Site) -> Place | None:
    if site.file is None or site.line is None:
        return None
    return Place(os.path.abspath(site.file), site.line)


def _places(sites: Iterable[Site]) -> list[Place]:
    return list(dict.fromkeys(filter(None, map(_place, sites))))
