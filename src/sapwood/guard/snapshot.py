"""A copy of the weights and the optimizers' state, to undo an update."""

from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._observe.calls import Call
from sapwood._tensors import dense_values
from sapwood.guard.census import Census
from sapwood.guard.moment import put_back
from sapwood.guard.subject import Subject, parameters_of


class Snapshot:
    """Weights and optimizer state as they are now.

    A `lazy` snapshot is an observer of a watched run, and copies a tensor only when the run is about to write to it.
    A replay that ends before the update therefore copies nothing.
    """

    def __init__(self, subject: Subject, census: Census, *, lazy: bool = False) -> None:
        others = [p for optimizer in subject.bystanders for p in parameters_of(optimizer)]
        parameters = {id(p): p for p in (*census.parameters, *others)}.values()
        self.weights = [(p, p.data) for p in parameters if not nn.parameter.is_lazy(p)]
        self.optimizers = [
            (optimizer, optimizer.state, _outline(optimizer.state), optimizer.param_groups, _settings(optimizer))
            for optimizer in (*subject.optimizers, *subject.bystanders)
        ]
        self.changed_weights = False
        """Whether a lazy snapshot's `restore` has had to change a parameter."""
        self._copies: list[tuple[Tensor, Tensor, bool]] = []
        self._waiting: dict[Any, list[tuple[Tensor, bool]]] = defaultdict(list)
        rest = tree.leaves([(list(state.values()), groups) for _, _, state, _, groups in self.optimizers])
        tensors = [(data, True) for _, data in self.weights] + [(t, False) for t in rest if isinstance(t, Tensor)]
        for tensor, is_weight in tensors:
            if lazy and (values := dense_values(tensor)) is not None and not tensor.is_sparse:
                self._waiting[values.untyped_storage()].append((tensor, is_weight))
            else:
                self._copies.append((tensor, tensor.detach().clone(), False))

    def before(self, call: Call) -> None:
        for written in call.written():
            if (values := dense_values(written)) is not None:
                for tensor, is_weight in self._waiting.pop(values.untyped_storage(), ()):
                    self._copies.append((tensor, tensor.detach().clone(), is_weight))

    def after(self, call: Call, result: Any) -> None:
        pass

    def restore(self) -> None:
        for tensor, saved, is_weight in self._copies:
            self.changed_weights |= is_weight and not _torch.local(tensor).equal(_torch.local(saved))
            put_back(tensor, saved)
        for parameter, data in self.weights:
            if type(data) is Tensor and not data.is_meta and not data.is_sparse and not parameter.is_set_to(data):
                self.changed_weights |= not parameter.equal(data)  # the step said `p.data = ...`
                parameter.data = data
        for optimizer, table, state, groups, settings in self.optimizers:
            optimizer.state, optimizer.param_groups = table, groups
            table.clear()
            table.update(_outline(state))
            for group, saved_group in zip(groups, settings, strict=False):
                group.update(saved_group)


def _outline(state: dict[Any, Any]) -> dict[Any, Any]:
    """The same tensors in containers of their own."""
    return {parameter: tree.map(lambda leaf: leaf, entries) for parameter, entries in state.items()}


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
