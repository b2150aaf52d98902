"""Calls a model again, in eval mode and on changed inputs, and leaves it as it was."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _random, _torch, tree
from sapwood._loop.by_hand import graph_of, leaves_of
from sapwood._observe.calls import Call, Observer
from sapwood._observe.mode import OperatorMode
from sapwood._observe.sites import Site
from sapwood._state.attributes import attributes_kept
from sapwood.checks.evidence.marks import storage, tensors_of
from sapwood.checks.evidence.stack import Place
from sapwood.guard.replay.undo import CopyOnWrite
from sapwood.program.inputs import parameter_names

_PLAIN = (Tensor, np.ndarray, np.generic, int, float, str, torch.dtype, torch.device)
_PARALLEL = ("torch.distributed", "torch.nn.parallel")
_MODES = ("training", "train", "is_training", "is_train")
"""The arguments by which some models are told their mode, in place of `eval()`."""


class Unsafe(Exception):
    """Says why calling a model again could disturb the run, or would tell nothing."""


class Probe:
    """One call that a model had in training. It is made again only once the training is over."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], place: Place) -> None:
        self.module, self.place = _torch.unwrap(module), place
        names = dict(enumerate(parameter_names(self.module)))
        args = tuple(False if value is True and names.get(at) in _MODES else value for at, value in enumerate(args))
        kwargs = kwargs | {name: False for name in _MODES if kwargs.get(name) is True}
        self.arguments = tree.map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
        self.inputs = {path: leaf for path, leaf in tree.items(self.arguments) if isinstance(leaf, Tensor)}
        self.device = next(module.parameters()).device.type
        self.autocast = torch.get_autocast_dtype(self.device) if torch.is_autocast_enabled(self.device) else None

    def outputs(
        self,
        changed: dict[Any, Tensor] | None = None,
        observers: Sequence[Observer] = (),
        apart_from: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Give the outputs that take part in training, with `changed` in place of the inputs at those paths.

        Those whose graph holds a parameter of `apart_from` are left out.
        """
        self._refuse_if_unsafe()
        arguments = self.arguments
        for path, tensor in (changed or {}).items():
            arguments = tree.replace(arguments, tensor, *path)
        args, kwargs = tree.map_tensors(torch.clone, arguments)
        with (
            _attributes_kept(self.module),
            contextlib.closing(_Undone()) as writes,
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            torch.autocast(self.device, self.autocast, enabled=self.autocast is not None),
            torch.enable_grad(),  # as in training: without it, torch's transformers take a path of their own
            OperatorMode([writes, scores := _Scores(), *observers], self.module),
        ):
            self.module.eval()
            outputs = [t for t in tensors_of(self.module(*args, **kwargs)) if t.requires_grad and t.numel() > 1]
            return [tensor.detach().clone() for tensor in outputs or scores if not _reaches(tensor, apart_from)]

    @functools.cached_property
    def plain(self) -> list[Tensor]:
        outputs = self.outputs()
        if outputs and all(output.isnan().all() for output in outputs):
            raise Unsafe("all its outputs are NaN; sapwood run explains that")
        return outputs

    def module_at(self, site: Site) -> nn.Module:
        modules: dict[str | None, nn.Module] = dict(self.module.named_modules())
        return modules.get(site.module, self.module)

    def _refuse_if_unsafe(self) -> None:
        for module in self.module.modules():
            if any(cls.__module__.startswith(_PARALLEL) for cls in type(module).__mro__):
                raise Unsafe("it is distributed over several ranks")
        for leaf in tree.leaves(self.arguments):
            if not isinstance(leaf, _PLAIN):
                raise Unsafe(f"it takes a {type(leaf).__name__}, which a call might change")


def _reaches(output: Tensor, parameters: Sequence[Tensor]) -> bool:
    if not parameters:
        return False
    return not set(map(id, parameters)).isdisjoint(map(id, (output, *leaves_of(graph_of([output])))))


class _Scores(Observer, list[Tensor]):
    """What goes into the losses, which stands for the outputs of a model that returns nothing but its loss."""

    def after(self, call: Call, result: Any) -> None:
        if call.site.op.startswith(("log_softmax", "mse_loss", "binary_cross_entropy")) and call.args[0].requires_grad:
            self.append(call.args[0])


class _Undone(CopyOnWrite):
    """Undoes, on closing, what was written to older tensors and drawn from any generator."""

    def __init__(self) -> None:
        super().__init__()
        self._undo = contextlib.ExitStack()
        self._undo.callback(_random.restore, _random.capture())

    def before(self, call: Call) -> None:
        if "c10d" in call.schema.namespace:
            raise Unsafe("it communicates with other ranks")
        super().before(call)
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, torch.Generator):
                self._undo.callback(value.set_state, value.get_state())

    def close(self) -> None:
        with self._undo:
            self.put_gradients_back()
            self.undo()


@contextlib.contextmanager
def _attributes_kept(model: nn.Module) -> Iterator[None]:
    """Put back every module's attributes, counters and modes among them, and what their containers hold."""
    tensors = [(tensor, tensor.data) for tensor in (*model.parameters(), *model.buffers()) if storage(tensor)]
    modes = [(module, module.training) for module in model.modules()]  # a scripted module has its own elsewhere
    try:
        with attributes_kept(model.modules()):
            yield
    finally:
        for tensor, data in tensors:
            if not tensor.is_set_to(data):
                tensor.data = data
        for module, training in modes:
            module.training = training
