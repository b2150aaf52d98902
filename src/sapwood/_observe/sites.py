"""Where an operator ran: its phase, module and source line, read from the Python stack and the autograd engine."""

import enum
import inspect
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._observe.frames import variables_of

Models = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module] | None
"""The models of a run. A mapping gives each its label."""


class Site(NamedTuple):
    """Where an operator ran. An operator of the backward pass stands at the forward call that it differentiates.

    `module` is qualified within its model: "" for the root, None outside it. `model` labels that model when there
    are several. `op` is the plain name that a user knows: "sqrt" for every operator in the backward of sqrt.
    """

    phase: str
    op: str
    file: str | None = None
    line: int | None = None
    module: str | None = None
    model: str = ""
    recomputed: bool = False
    """A forward operator that activation checkpointing runs again; its phase is "backward"."""
    function: str | None = None
    """The name of the custom autograd Function whose forward this operator is part of."""
    inner: "Site | None" = None
    """In the backward of a custom Function: the operator's own name and line."""
    second: bool = False
    """Whether it differentiates a backward pass, for a second derivative."""

    @property
    def place(self) -> tuple[str | None, int | None]:
        return self.file, self.line

    @property
    def cause_phase(self) -> str:
        """The phase that a fault here belongs to. Checkpointing only repeats what the forward pass did."""
        return "forward" if self.recomputed else self.phase

    @property
    def path(self) -> str | None:
        """The module's name, after its model's label if it has one."""
        return None if self.module is None else ".".join(filter(None, (self.model, self.module)))


class FrameKind(enum.Enum):
    """What a frame says about the operators below it."""

    USER = enum.auto()
    FORWARD = enum.auto()
    FUNCTION = enum.auto()
    MODULE_CALL = enum.auto()
    CUSTOM_FORWARD = enum.auto()
    CUSTOM_BACKWARD = enum.auto()
    CHECKPOINT = enum.auto()
    ENGINE = enum.auto()
    AUTOGRAD = enum.auto()
    STEP = enum.auto()
    UPDATE = enum.auto()
    COMPILED = enum.auto()
    LIBRARY = enum.auto()


_TORCH = os.path.dirname(torch.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib")
_SAPWOOD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_SAPWOOD, "cli", "demo_")  # the demo's model is a user's code
_WRAPPERS = re.compile(r"-packages[/\\](accelerate|lightning|lightning_fabric|pytorch_lightning)[/\\]")
"""Packages that wrap models and optimizers, and compute nothing of their own."""
_KINDS_IN_TORCH = {
    "utils/checkpoint.py": FrameKind.CHECKPOINT,
    "autograd/__init__.py": FrameKind.AUTOGRAD,
    "nn/utils/clip_grad.py": FrameKind.UPDATE,
}


def plain(name: str) -> str:
    """An operator's name without its marks for private and in-place.

    >>> plain("_softmax"), plain("div_")
    ('softmax', 'div')
    """
    return name.strip("_")


def frame_kind(code: CodeType) -> FrameKind:
    file = code.co_filename
    if not file.startswith(_TORCH):
        standard = file.startswith("<frozen") or os.path.dirname(file) == _STDLIB
        if standard or is_sapwoods(code) or _WRAPPERS.search(file):
            return FrameKind.LIBRARY
        if not code.co_qualname.endswith(".forward"):
            return FrameKind.USER
        return FrameKind.FUNCTION if _is_forward_of(torch.autograd.Function, code) else FrameKind.FORWARD
    file = file.removeprefix(_TORCH).replace(os.sep, "/")
    if code is _torch.MODULE_CALL_CODE:
        return FrameKind.MODULE_CALL
    if code is _torch.ENGINE_CODE:
        return FrameKind.ENGINE
    if code in _torch.CUSTOM_BACKWARD_CODES:
        return FrameKind.CUSTOM_BACKWARD
    if _torch.is_compile_wrapper(code):
        return FrameKind.COMPILED
    if file == "autograd/function.py" and code.co_name == "apply":
        return FrameKind.CUSTOM_FORWARD
    if file == "optim/optimizer.py" and code.co_name == "wrapper":
        return FrameKind.STEP
    scaling = file == "amp/grad_scaler.py" and code.co_name not in ("scale", "apply_scale")
    if scaling or code.co_name == "zero_grad":
        return FrameKind.UPDATE
    return _KINDS_IN_TORCH.get(file, FrameKind.LIBRARY)


def is_users(code: CodeType) -> bool:
    """Whether `code` is outside torch, Sapwood and the standard library."""
    return frame_kind(code) in (FrameKind.USER, FrameKind.FORWARD, FrameKind.FUNCTION)


def is_torchs(code: CodeType) -> bool:
    return code.co_filename.startswith(_TORCH)


def is_sapwoods(code: CodeType) -> bool:
    return code.co_filename.startswith(_SAPWOOD) and not code.co_filename.startswith(_DEMO)


def users_frame(frame: FrameType | None, *, installed: bool = True) -> FrameType | None:
    """The innermost frame of a user's from `frame` outwards. Code in `installed` packages may count or not."""
    while frame is not None:
        if is_users(frame.f_code) and (installed or "-packages" not in frame.f_code.co_filename):
            break
        frame = frame.f_back
    return frame


class Locator:
    """Finds the site of each operator of one run. It needs no hook: the stack says which module is running.

    With no `model`, the outermost modules that are called become the `roots`, and each after the first has a label.
    """

    def __init__(self, model: Models, top: FrameType | None = None) -> None:
        self._top = top
        self.roots: dict[str, nn.Module] = {}
        self.compiled = False
        """Whether an operator ran inside something given to `torch.compile`."""
        self.has_unseen_forward = False
        """Whether a backward pass went through a call that was made before the run, or in another thread."""
        self._discover = model is None
        self._modules: dict[int, tuple[str, str]] = {}
        self._kinds: dict[CodeType, FrameKind] = {}
        self._nodes: dict[int, tuple[Site, Site]] = {}
        self._first_node = self._next_node = _torch.next_node_number()
        self._last_write: Site | None = None
        if not isinstance(model, Mapping):
            models = [] if model is None else [model] if isinstance(model, nn.Module) else list(model)
            model = dict(zip(labels(models), models, strict=True))
        for label, root in model.items():
            self._adopt(label, root)

    def close(self) -> None:
        """Let go of the `top` frame, whose variables may hold this."""
        self._top = None

    def locate(self, frame: FrameType | None, schema: _torch.Schema) -> Site:
        """The site of the operator that `frame` is dispatching."""
        node = _torch.running_node()
        site, applied = self._read_stack(frame, plain(schema.name), node)
        number = _torch.next_node_number()
        if number != self._next_node:
            first = self._next_node if 0 < number - self._next_node < 1000 else number - 1  # else: another thread
            for made in range(first, number):
                self._nodes[made] = applied or site, self._last_write or site
            self._next_node = number
        if schema.written:
            self._last_write = site
        return site

    def _read_stack(self, frame: FrameType | None, op: str, node: Node | None) -> tuple[Site, Site | None]:
        """The operator's site, and that of the custom Function that it is part of."""
        user: FrameType | None = None
        modules: list[nn.Module] = []
        kinds: set[FrameKind] = set()
        custom: tuple[str, FrameType | None, int] | None = None
        phase = "forward" if node is None else "backward"
        while frame is not None:
            if frame is self._top:
                user = user or users_frame(frame, installed=False)
                break
            code = frame.f_code
            kind = self._kinds.get(code) or self._kinds.setdefault(code, frame_kind(code))
            if kind is FrameKind.LIBRARY:
                pass
            elif kind is FrameKind.USER or kind is FrameKind.FORWARD:
                user = user or frame
                if kind is FrameKind.FORWARD and not self._is_call(frame.f_back):
                    owner = variables_of(frame).get("self")  # `module.forward(x)`, which goes round `__call__`
                    modules += [owner] if isinstance(owner, nn.Module) else []
            elif kind is FrameKind.FUNCTION:  # since torch 2.14, `apply` has no frame of its own
                user = user or frame
                custom = custom or (code.co_qualname.split(".")[-2].lower(), users_frame(frame.f_back), len(modules))
            elif kind is FrameKind.MODULE_CALL:
                modules.append(frame.f_locals["self"])
            elif kind is FrameKind.ENGINE and node is not None:
                break
            elif kind is FrameKind.CUSTOM_FORWARD:
                custom = custom or (frame.f_locals["cls"].__name__.lower(), users_frame(frame), len(modules))
            elif kind is FrameKind.COMPILED:
                self.compiled = True
            elif kind is FrameKind.AUTOGRAD and user is None:
                phase = "backward"
            elif kind is FrameKind.UPDATE or (kind is FrameKind.STEP and not _in_closure(frame)):
                phase = "optimizer"
            else:
                kinds.add(kind)
            frame = frame.f_back
        site = self._site(phase, op, user, modules)
        if node is not None:
            site = self._in_backward(site, node, kinds, bool(modules), frame)
        if custom is None:
            return site, None
        name, caller, depth = custom
        if name != "checkpointfunction":  # which only passes on what the user's code computes
            site = site._replace(function=name)
        return site, self._site(phase, name, caller, modules[depth:])

    def _in_backward(
        self, own: Site, node: Node, kinds: set[FrameKind], in_module: bool, engine: FrameType | None
    ) -> Site:
        number = _torch.node_number(node)
        call, write = self._nodes.get(number, (None, None))
        forward = write if node.name().endswith("CopySlices") else call  # an in-place write to a view
        if forward is None:  # made before the watch began, or by no call at all (AccumulateGrad)
            name = node.name().rpartition("::")[2].partition("Backward")[0].lower()
            self.has_unseen_forward |= name != "accumulategrad" and not self._first_node <= number < self._next_node
            forward = self._site("backward", own.op if name == "accumulategrad" else name, users_frame(engine), [])
        if FrameKind.CHECKPOINT in kinds and torch.is_grad_enabled():
            place = own if own.file else forward
            scope = own if in_module else forward
            return Site("backward", own.op, place.file, place.line, scope.module, scope.model, recomputed=True)
        if own.file and FrameKind.CUSTOM_BACKWARD not in kinds:  # a hook of the user's
            return own._replace(module=forward.module, model=forward.model)
        second = call is not None and forward.phase == "backward" and not forward.recomputed
        return Site("backward", *forward[1:6], inner=own if own.file else None, second=second)

    def _site(self, phase: str, op: str, user: FrameType | None, modules: list[nn.Module]) -> Site:
        if self._discover and modules and id(modules[-1]) not in self._modules:
            self._adopt(labels([*self.roots.values(), modules[-1]])[-1], modules[-1])
        module, model = next((self._modules[id(m)] for m in modules if id(m) in self._modules), (None, ""))
        if user is None:
            return Site(phase, op, None, None, module, model)
        return Site(phase, op, user.f_code.co_filename, user.f_lineno, module, model)

    def _adopt(self, label: str, root: nn.Module) -> None:
        self.roots[label] = root
        pending = [("", root)]
        while pending:
            name, module = pending.pop()
            if id(module) not in self._modules:
                self._modules[id(module)] = name, label
                wrapper = _torch.wrapped(module) is not None
                children = [(name if wrapper else f"{name}.{k}".lstrip("."), m) for k, m in module.named_children()]
                pending += reversed(children)

    def _is_call(self, frame: FrameType | None) -> bool:
        return frame is not None and frame.f_code is _torch.MODULE_CALL_CODE


def labels(models: Sequence[nn.Module]) -> list[str]:
    """What tells several models apart: their class names, numbered where these repeat. A lone model needs none.

    >>> labels([nn.ReLU(), nn.Tanh(), nn.ReLU()])
    ['ReLU', 'Tanh', 'ReLU_2']
    """
    seen: Counter[str] = Counter()
    names = []
    for model in models:
        name = type(_torch.unwrap(model)).__name__
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return [""] if len(models) == 1 else names


def _is_forward_of(function: Any, code: CodeType) -> bool:
    """Whether `code` is the forward of this autograd Function or of one derived from it."""
    own = getattr(inspect.unwrap(function.forward), "__code__", None) is code
    return own or any(_is_forward_of(derived, code) for derived in function.__subclasses__())


def _in_closure(step: FrameType) -> bool:
    """Whether the operator belongs to the closure that an optimizer's step was given, not to its update."""
    arguments = step.f_locals
    return torch.is_grad_enabled() and any(map(callable, (*arguments["args"][1:], *arguments["kwargs"].values())))
