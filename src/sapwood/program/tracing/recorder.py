"""Recording a real run as a program."""

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sapwood import _torch, tree
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import FrameKind, Locator, Models, frame_kind, plain
from sapwood._state.names import plain_name
from sapwood.program.inputs import named_inputs, parameter_names
from sapwood.program.record import Operator, Phase, Record, Role, attribute
from sapwood.program.tracing import naming
from sapwood.program.tracing.aliases import Held, Label, Tensors, Traced

_PLAIN = (int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Recorder(Observer):
    """Turns the calls of an `OperatorMode` into a program. `fn` lends its parameters' names to the inputs.

    Autograd hooks tell it what each gradient belongs to. They change no value, and they are
    gone after `program` or `close`, or with the recorder.
    """

    def __init__(
        self, model: Models, args: Sequence[Any], kwargs: Mapping[str, Any], fn: Callable[..., object] | None = None
    ) -> None:
        self.roots = Locator(model).roots
        """The models, by label. More may be added during the run."""
        self._tensors = Tensors()
        self._traced: dict[int, Traced] = {}
        self._known: list[Held] = []
        self._hooked: set[Held] = set()
        self._hooks = contextlib.ExitStack()
        self._optimizers: set[torch.optim.Optimizer] = set()
        self.close = weakref.finalize(self, self._hooks.close)
        with _torch.unwatched():
            self._label_weights()
            for name, leaf, _ in named_inputs((args, kwargs), parameter_names(fn)):
                if isinstance(leaf, Tensor):
                    self._known.append(held := self._tensors.read(_torch.local(leaf)))
                    held.label = held.label or Label(name, "input")

    def before(self, call: Call) -> None:
        if len(self.roots) != self._labelled_roots:
            self._label_weights()
        site = call.site
        if site.phase == "optimizer":
            self._optimizers.update(_stepping_optimizers())
        operator = Operator(
            str(call.operator), phase=cast(Phase, site.phase), module=site.path, file=site.file, line=site.line
        )
        traced = self._traced[call.index] = Traced(len(self._traced), plain(call.schema.name), operator)
        for name, value in call.named().items():
            if isinstance(value, Tensor):
                traced.inputs[name] = [self._read(value)]
            elif value is not None:
                if tensors := list(tensors_in(value)):
                    traced.inputs[name] = [self._read(tensor) for tensor in tensors]
                if not tensors or len(tensors) != len(value):
                    operator.attributes[name] = _attribute(value)

    def after(self, call: Call, result: Any) -> None:
        traced, write = self._traced[call.index], self._tensors.write
        written = {id(tensor) for tensor in call.written()}
        if fresh := [tensor for tensor in tensors_in(result) if id(tensor) not in written]:
            traced.outputs["result"] = [write(tensor, traced, in_place=False, changes_data=False) for tensor in fresh]
        for name in call.schema.written if written else ():
            if tensors := list(tensors_in(call.named().get(name))):
                changes_data = not call.schema.is_view
                traced.outputs[name] = [write(t, traced, in_place=True, changes_data=changes_data) for t in tensors]

    def position(self, call_index: int) -> int | None:
        """Which operator of block 0 a call became."""
        traced = self._traced.get(call_index)
        return traced.position if traced else None

    def program(self, result: object = None) -> Record:
        """What has been recorded. `result` is what the run returned. A call that raised has no outputs."""
        self.close()
        with _torch.unwatched():
            self._label_weights()  # again, for those that the run made or replaced
            for optimizer in self._optimizers:
                _label_state(self._tensors, optimizer)
            results = [self._tensors.read(_torch.local(t)) for t in tree.leaves(result) if isinstance(t, Tensor)]
        return Record((naming.block(list(self._traced.values()), self._known, results),), "trace")

    def _label_weights(self) -> None:
        self._labelled_roots = len(self.roots)
        for label, root in self.roots.items():
            for name, role, tensor in _weights(root, label):
                self._known.append(held := _keep(self._tensors, tensor, Label(name, role)))
                if role == "parameter" and tensor.is_leaf:
                    _label_stored(self._tensors, held, tensor)

    def _read(self, tensor: Tensor) -> Held:
        held = self._tensors.read(tensor)
        # A tensor from outside may be read only where gradients are off, as by a custom Function, and still get one.
        if held not in self._hooked and tensor.requires_grad and (torch.is_grad_enabled() or not held.writer):
            self._hooked.add(held)
            for hook in _gradient_hooks(self._tensors, tensor, held):
                self._hooks.enter_context(hook)
        return held


def _attribute(value: object) -> Any:
    """Of a function, a generator, a storage or a tensor in a mixed list, only a name is kept."""
    if isinstance(value, list | tuple):
        return [_attribute(item) for item in value]
    return attribute(value) if isinstance(value, _PLAIN) else getattr(value, "__name__", type(value).__name__)


def _weights(root: nn.Module, label: str) -> Iterator[tuple[str, Role, Tensor]]:
    """Parameters and buffers, named as without the wrappers of DDP and `torch.compile`."""
    for name, module in root.named_modules():
        _, parameters, buffers = _torch.members(module)
        for own, tensor in (*parameters.items(), *buffers.items()):
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                path = filter(None, (label, plain_name(name, root), own))
                yield ".".join(path), "parameter" if own in parameters else "buffer", tensor


def _keep(tensors: Tensors, tensor: Tensor, label: Label) -> Held:
    """Give `tensor` a label for all that it has held and will hold, unless it has one."""
    held = tensors.read(_torch.local(tensor))
    first = held.first or held
    first.kept_as = first.kept_as or label
    return held


def _gradient_hooks(tensors: Tensors, tensor: Tensor, held: Held) -> list[RemovableHandle]:
    try:
        node, index = tensor.grad_fn, tensor.output_nr
    except RuntimeError:  # a view that autograd can no longer differentiate
        return []
    if node is not None:  # a hook on the tensor would keep the user's later hooks from following in-place writes
        return [node.register_prehook(lambda gradients: _label_gradient(tensors, held, gradients[index]))]
    if isinstance(tensor, nn.Parameter):  # in case it belongs to none of the models
        held.label = held.label or Label("parameter", "parameter")
    return [
        tensor.register_hook(functools.partial(_label_gradient, tensors, held)),
        tensor.register_post_accumulate_grad_hook(functools.partial(_label_stored, tensors, held)),
    ]


def _label_gradient(tensors: Tensors, owner: Held, gradient: Tensor | None) -> None:
    if gradient is None:
        return
    held = tensors.read(_torch.local(gradient))
    writer, after = held.writer, owner.writer.position if owner.writer else -1
    if writer and writer.operator.phase == "backward" and writer.position > after:  # not one that the user gave
        held.label = held.label or Label("grad", "gradient", owner)


def _label_stored(tensors: Tensors, owner: Held, leaf: Tensor) -> None:
    if leaf.grad is not None:
        _keep(tensors, leaf.grad, Label("grad", "gradient", owner))


def _stepping_optimizers() -> list[torch.optim.Optimizer]:
    """List the optimizers whose `step` is on the stack."""
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame_kind(frame.f_code) is FrameKind.STEP]
    return [variables_of(frame)["args"][0] for frame in frames]


def _label_state(tensors: Tensors, optimizer: torch.optim.Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(state, dict):
            owner = tensors.read(_torch.local(parameter))
            for name, value in state.items():
                if isinstance(value, Tensor):
                    _keep(tensors, value, Label(str(name), "state", owner.first or owner))
