"""What is kept when a step begins, so that it can be undone and run again: all but the weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _torch
from sapwood.guard.subject import Census, Subject, holds_tensors
from sapwood.run import rng
from sapwood.run import state as states
from sapwood.tree.paths import Path, dotted
from sapwood.tree.walk import Spec, flatten

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(slots=True)
class Inputs:
    """A step's arguments, safe from what the step does to them."""

    leaves: list[Any]
    spec: Spec

    @classmethod
    def keep(cls, arguments: Arguments, census: Census) -> "Inputs":
        leaves, spec = flatten(arguments, sort=False)
        return cls(_copies(leaves, census), spec)

    def fresh(self, census: Census) -> Arguments:
        """The arguments for one more run."""
        arguments: Arguments = self.spec.unflatten(_copies(self.leaves, census))
        return arguments

    def kept(self) -> Arguments:
        """The arguments, to be read and not written."""
        arguments: Arguments = self.spec.unflatten(self.leaves)
        return arguments


def leaf_name(path: Path, arguments: Arguments) -> str:
    """The dotted name of the leaf at `path` in `(args, kwargs)`: within a lone argument, from that argument."""
    args, kwargs = arguments
    return dotted(path[2:] if len(args) + len(kwargs) == 1 and len(path) > 2 else path[1:])


def _copies(leaves: list[Any], census: Census) -> list[Any]:
    copies: dict[int, Any] = {}
    for leaf in leaves:
        if id(leaf) in copies:
            continue
        if isinstance(leaf, Tensor):
            if not leaf.requires_grad:
                copies[id(leaf)] = leaf.clone()
            elif not any(leaf is parameter for parameter in census.parameters):
                copies[id(leaf)] = leaf.detach().clone().requires_grad_()
        elif isinstance(leaf, np.ndarray | torch.Generator | np.random.Generator | np.random.RandomState):
            copies[id(leaf)] = copy.deepcopy(leaf)
    return [copies.get(id(leaf), leaf) for leaf in leaves]


def put_back(tensor: Tensor, saved: Tensor) -> None:
    """Give `tensor` the values of `saved`, in its own memory where possible, and unseen by autograd."""
    tensor, saved = _torch.local(tensor), _torch.local(saved)
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.layout is not torch.strided or tensor.shape != saved.shape or tensor.dtype != saved.dtype:
            tensor.data = saved.clone()
        elif 0 not in tensor.stride() or tensor.is_contiguous():  # nothing can have written to an expanded tensor
            tensor.data.copy_(saved)


class Moment:
    """The random state, the buffers, the modules' other tensors, the scaler and the user's `state` at one time.

    A module or an optimizer given as `state` is as large as the weights, so only a `whole` moment copies it.
    """

    def __init__(self, subject: Subject, census: Census, *, whole: bool = False) -> None:
        self.subject = subject
        self.random = rng.capture()
        self.scaler = subject.scaler and subject.scaler.state_dict()
        large = () if whole else (nn.Module, torch.optim.Optimizer)
        self.objects = {name: value for name, value in subject.state.items() if not isinstance(value, large)}
        if whole:
            self.objects |= {f"scheduler {index}": value for index, value in enumerate(subject.schedulers)}
        self.state = states.capture(self.objects, copy=True) if self.objects else {}
        self.modules = [(module, vars(module).copy(), _torch.members(module)[2].copy()) for module in census.modules]
        tensors = [b for _, _, buffers in self.modules for b in buffers.values() if b is not None]
        for _, attributes, _ in self.modules:
            if Tensor in map(type, attributes.values()):
                tensors += [v for v in attributes.values() if type(v) is Tensor and not v.requires_grad]
        self.trained = [(parameter, parameter.requires_grad) for parameter in census.parameters]
        self.tensors = [(t, t.detach().clone()) for t in tensors if not nn.parameter.is_lazy(t)]

    def buffers(self) -> dict[tuple[int, str], Tensor]:
        """The values that buffers had, by their module's id and their name."""
        saved = {id(tensor): values for tensor, values in self.tensors}
        return {
            (id(module), name): saved[id(buffer)]
            for module, _, buffers in self.modules
            for name, buffer in buffers.items()
            if id(buffer) in saved
        }

    def undo(self) -> None:
        """Put back what a failed step may have poisoned. Random state and the user's `state` go on from here."""
        for module, attributes, buffers in self.modules:
            _rebind(module, attributes, buffers)
        for tensor, saved in self.tensors:
            put_back(tensor, saved)
        for parameter, trained in self.trained:  # a step that is cut short does not unfreeze what it froze
            if parameter.requires_grad != trained:
                parameter.requires_grad_(trained)
        if self.subject.scaler is not None:
            if self.scaler:
                self.subject.scaler.load_state_dict(self.scaler)
            _torch.forget_overflow(self.subject.scaler, self.subject.optimizers)

    def restore(self) -> None:
        """Put back everything."""
        self.undo()
        states.restore(self.objects, self.state)
        rng.restore(self.random)


def _rebind(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any]) -> None:
    """Point the module's tensor attributes and buffers at what they were. Its counters and flags stay as they are."""
    live, live_buffers = vars(module), _torch.members(module)[2]
    pairs = [(attributes, live), (buffers, live_buffers)]
    # A cache that grew has its length in a plain number, and the two must go back together.
    regrown = any(_differ(old, new, lambda value: getattr(value, "shape", None)) for old, new in pairs)
    for old, new in pairs:
        for name in _differ(old, new, id, every=regrown):
            if name in old:
                new[name] = old[name]
            else:
                del new[name]
    if "training" in attributes:  # a compiled wrapper has none of its own
        module.training = attributes["training"]


def _differ(old: dict[str, Any], new: dict[str, Any], key: Callable[[Any], Any], every: bool = False) -> list[str]:
    def counts(value: Any) -> bool:
        return holds_tensors(value) or (every and isinstance(value, int | float))

    values = {name: (old.get(name), new.get(name)) for name in old | new}
    return [name for name, (a, b) in values.items() if (counts(a) or counts(b)) and key(a) != key(b)]
