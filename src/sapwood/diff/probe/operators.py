"""Turns each operator of a traced step into the values that it makes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sapwood import _random, _torch
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.sites import Site
from sapwood._tensors import dense_values
from sapwood.diff.probe.memory import Memory, Node, count_of
from sapwood.diff.records import Origin, Value

_SIZES = frozenset(["size", "shape", "stride", "normalized_shape", "input_sizes", "output_mask", "N", "C", "HxW"])
"""Arguments that say nothing new, and that differ between a batch and its micro-batches."""
_OVERWRITING = frozenset(["copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_", "random_", "exponential_"])
_MOST_DRAWS = 2000
_MOST_VIEWS = 8


class Operators(Observer):
    """Fills `memory`. The public attributes say where in the loop the operators stand, and are the tracer's to set."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.is_paused = False
        self.has_seen_a_model = False
        self.part = 0
        self.backward_scale: float | None = None
        """In a backward pass that trains: how many times larger this rank's gradients are than its share of the true
        ones. Dividing by it lets ranks and loss scales be compared."""
        self.draws: list[tuple[str, int, Site]] = []
        """The uses of torch's global generator: the operator, how many numbers it drew, and where."""
        self._inputs: tuple[Node, ...] = ()
        self._is_computed = False
        self._random_before: list[Tensor] = []

    def before(self, call: Call) -> None:
        if self.is_paused:
            return
        with _torch.past_all_modes():
            self._random_before = _random_state(call)
            operands = list(_operands(call))
            nodes = list(filter(None, map(self._memory.read, operands)))
            self._is_computed = not _is_view(call) and self._computes(call, operands, nodes)
            if self._is_computed:  # now, since the call may write to them
                nodes = list(filter(None, map(self._memory.read_with_digest, operands)))
            self._inputs = tuple(nodes)

    def after(self, call: Call, result: Any) -> None:
        if self.is_paused or "c10d" in call.schema.namespace:  # a collective's result is not there yet
            return
        with _torch.past_all_modes():
            if _is_view(call):
                self._after_view(call, result)
            else:
                self._after_operator(call, result)
        self._inputs = ()

    def _computes(self, call: Call, operands: list[Tensor], nodes: list[Node]) -> bool:
        if not operands or any(map(self._is_weight, call.written())) or self._moves_a_weight(call):
            return False
        if self.backward_scale is not None or any(operand.requires_grad for operand in operands):
            return True
        return any(node.value.origin in ("computed", "weight") for node in nodes)

    def _after_view(self, call: Call, result: Any) -> None:
        if not self._inputs:
            return
        parent = self._inputs[0]
        for values in _dense(tensors_in(result)):
            if not self._memory.knows(values):  # `reshape` and `to` may copy
                self._memory.write(values, parent)
            elif count_of(values) < count_of(call.args[0]):
                origin = "data" if parent.value.origin == "draw" else parent.value.origin
                node = self._new_node(call, values, origin, (parent,))
                node.owner = parent.owner
                self._memory.write_slice(values, node)
            elif call.schema.name != "detach" and self.backward_scale is None:
                parent.views = (*parent.views, call.site)[-_MOST_VIEWS:]

    def _after_operator(self, call: Call, result: Any) -> None:
        is_drawn = not all(map(torch.equal, self._random_before, _random_state(call)))
        outputs = list({id(tensor): tensor for tensor in (*tensors_in(result), *call.written())}.values())
        for values in _dense(outputs):
            if self._moves_a_weight(call):
                self._memory.move(call.args[0], values)
            elif self._is_weight(values):
                old = self._memory.read(values)
                assert old is not None
                self._memory.write(values, Node(Value([], "weight", None), site=call.site, owner=old.owner))
            else:
                origin = self._origin(call, is_drawn)
                self._memory.write(values, self._new_node(call, values, origin, self._inputs, is_drawn=is_drawn))
        if is_drawn and call.kwargs.get("generator") is None and len(self.draws) < _MOST_DRAWS:
            self.draws.append((call.schema.name, outputs[0].numel() if outputs else 0, call.site))

    def _origin(self, call: Call, is_drawn: bool) -> Origin:
        if self._is_computed:
            return "computed"
        if is_drawn:
            return "draw"
        if call.schema.name == "lift_fresh":  # it comes from a list or an array
            return "data"
        return "constant" if all(node.value.origin == "constant" for node in self._inputs) else "data"

    def _new_node(
        self, call: Call, values: Tensor, origin: Origin, parents: tuple[Node, ...], *, is_drawn: bool = False
    ) -> Node:
        value = Value(
            parents=[],
            origin=origin,
            digest=None,
            part=self.part,
            operator=call.schema.name,
            arguments=_arguments(call),
            follows_backward=self.backward_scale is not None or any(each.value.follows_backward for each in parents),
            is_drawn=is_drawn,
        )
        node = Node(value, parents, call.site)
        is_gradient = origin == "computed" and not call.site.recomputed and values.is_floating_point()
        if is_gradient and self.backward_scale is not None:
            node.take_digest(values, 1 / self.backward_scale)
        elif origin in ("computed", "draw"):
            node.take_digest(values)
        return node

    def _is_weight(self, tensor: Tensor) -> bool:
        values = dense_values(tensor)
        if values is None or not (isinstance(tensor, torch.nn.Parameter) or self._memory.knows(values)):
            return False
        node = self._memory.read(tensor)
        return node is not None and node.value.origin == "weight"

    def _moves_a_weight(self, call: Call) -> bool:
        """Tell whether the call is a part of `model.to(...)`, after which a weight is still the same weight."""
        return call.schema.name == "_to_copy" and not self.has_seen_a_model and self._is_weight(call.args[0])


def _is_view(call: Call) -> bool:
    return call.schema.is_view and call.schema.name != "lift_fresh"


def _dense(tensors: Any) -> Iterator[Tensor]:
    return (values for values in map(dense_values, tensors) if values is not None)


def _operands(call: Call) -> Iterator[Tensor]:
    """Give the tensors whose values the call reads. Some it only overwrites, and of some it takes only the shape."""
    name = call.schema.name
    if name.endswith("_like") or name.startswith("new_") or name == "lift_fresh":
        return iter(())
    args = call.args[1:] if name in _OVERWRITING else call.args
    return tensors_in((args, [value for key, value in call.kwargs.items() if key not in call.schema.out]))


def _random_state(call: Call) -> list[Tensor]:
    """Give the states that a call may draw from. Attention is declared random even when it drops nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(call.operator, "tags", ()):
        return []
    if (generator := call.kwargs.get("generator")) is not None:
        return [generator.get_state()]
    return list(_random.capture_torchs().values())


def _arguments(call: Call) -> str:
    plain = []
    for name, value in call.named().items():
        if name not in _SIZES and isinstance(value, bool | int | float | str | torch.dtype):
            plain.append(f"{name}={value:.7g}" if isinstance(value, float) else f"{name}={value}")
    return ", ".join(plain)
