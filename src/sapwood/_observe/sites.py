"""Where an operator ran: its phase, module and source line, read from the Python stack and the autograd engine.

In the forward pass the stack says it all: the innermost frame of the user's gives the line, and the innermost
`Module.__call__` the module. The backward pass has no such frames. So each autograd node is remembered, by its number,
with the site of the call that made it, and the operators that the node runs stand there:

    y = self.head(x).sqrt()     Site("forward", "sqrt", line=1)
    y.backward()                Site("backward", "sqrt", line=1), for the `mul` and the `div` of that derivative
"""

import enum
import inspect
import os
import re
import sysconfig
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node

from sapwood import _torch
from sapwood._observe.frames import variables_of
from sapwood._observe.functions import CHECKPOINT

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
        if self.module is None:
            return None
        return ".".join(filter(None, (self.model, self.module)))


class FrameKind(enum.Enum):
    """What a frame says about the operators below it."""

    USER = enum.auto()
    FORWARD = enum.auto()  # a user's method of that name
    FUNCTION = enum.auto()  # the `forward` of a user's custom autograd Function
    MODULE_CALL = enum.auto()
    CUSTOM_FORWARD = enum.auto()  # `Function.apply`
    CUSTOM_BACKWARD = enum.auto()  # torch's call of a custom Function's `backward`
    CHECKPOINT = enum.auto()
    ENGINE = enum.auto()  # where a backward pass leaves Python
    AUTOGRAD = enum.auto()  # `backward` and `grad` before that, which make the first gradient
    STEP = enum.auto()  # an optimizer's
    UPDATE = enum.auto()  # clipping, unscaling and clearing
    COMPILED = enum.auto()
    LIBRARY = enum.auto()  # it says nothing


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
_MOST_NEW_NODES = 1000
"""More nodes than this are not made between two operators. Such a jump in their numbers is another thread's count."""


def plain(name: str) -> str:
    """An operator's name without its marks for private and in-place.

    >>> plain("_softmax"), plain("div_")
    ('softmax', 'div')
    """
    return name.strip("_")


def frame_kind(code: CodeType) -> FrameKind:
    """What a frame that runs `code` says about the operators below it."""
    return _kind_in_torch(code) if is_torchs(code) else _kind_outside_torch(code)


def _kind_outside_torch(code: CodeType) -> FrameKind:
    file = code.co_filename
    is_standard = file.startswith("<frozen") or os.path.dirname(file) == _STDLIB
    if is_standard or is_sapwoods(code) or _WRAPPERS.search(file):
        return FrameKind.LIBRARY
    if not code.co_qualname.endswith(".forward"):
        return FrameKind.USER
    if _is_forward_of(torch.autograd.Function, code):
        return FrameKind.FUNCTION
    return FrameKind.FORWARD


def _kind_in_torch(code: CodeType) -> FrameKind:
    file = code.co_filename.removeprefix(_TORCH).replace(os.sep, "/")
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
    is_unscaling = file == "amp/grad_scaler.py" and code.co_name not in ("scale", "apply_scale")
    if is_unscaling or code.co_name == "zero_grad":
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


class _Applied(NamedTuple):
    """A custom Function whose forward is running."""

    name: str
    caller: FrameType | None
    depth: int
    """How many of the stack's modules are inside it."""


@dataclass(slots=True)
class _Stack:
    """What the frames above an operator say."""

    phase: str
    user: FrameType | None = None
    """The innermost frame of the user's."""
    modules: list[nn.Module] = field(default_factory=list)
    """The modules that are running, the innermost first."""
    function: _Applied | None = None
    """The innermost custom Function."""
    in_checkpoint: bool = False
    in_custom_backward: bool = False
    end: FrameType | None = None
    """The frame at which the reading stopped: in a backward pass, the one that started the engine."""

    def note_function(self, name: str, frame: FrameType | None) -> None:
        if self.function is None:
            self.function = _Applied(name.lower(), users_frame(frame), len(self.modules))


class _NodeSites(NamedTuple):
    """The call that made an autograd node, and the latest write in place before it."""

    call: Site
    write: Site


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
        self._modules: dict[int, tuple[str, str]] = {}  # by id: its name, and its model's label
        self._kinds: dict[CodeType, FrameKind] = {}
        self._nodes: dict[int, _NodeSites] = {}
        self._first_node = self._next_node = _torch.next_node_number()
        self._last_write: Site | None = None
        for label, root in _by_label(model).items():
            self.adopt(label, root)

    def close(self) -> None:
        """Let go of the `top` frame, whose variables may hold this."""
        self._top = None

    def locate(self, frame: FrameType | None, schema: _torch.Schema) -> Site:
        """The site of the operator that `frame` is dispatching."""
        node = _torch.running_node()
        stack = self._read_stack(frame, in_backward=node is not None)
        site = self._site(stack.phase, plain(schema.name), stack.user, stack.modules)
        if node is not None:
            site = self._in_backward(site, node, stack)

        maker = site
        if (function := stack.function) is not None:  # its node stands at the line that applies it
            maker = self._site(stack.phase, function.name, function.caller, stack.modules[function.depth :])
            if function.name != CHECKPOINT.lower():
                site = site._replace(function=function.name)
        self._note_new_nodes(_NodeSites(maker, self._last_write or site))
        if schema.written:
            self._last_write = site
        return site

    def _note_new_nodes(self, sites: _NodeSites) -> None:
        """Remember the sites of the nodes that were made since the last operator."""
        number = _torch.next_node_number()
        if number == self._next_node:
            return
        first = self._next_node
        if not 0 < number - first < _MOST_NEW_NODES:
            first = number - 1
        for made in range(first, number):
            self._nodes[made] = sites
        self._next_node = number

    def _read_stack(self, frame: FrameType | None, *, in_backward: bool) -> _Stack:
        """Read the frames from `frame` outwards, as far as they belong to the run, or to its backward pass."""
        stack = _Stack("backward" if in_backward else "forward")
        while frame is not None:
            if frame is self._top:
                stack.user = stack.user or users_frame(frame, installed=False)
                break
            kind = self._kinds.get(frame.f_code)
            if kind is None:
                kind = self._kinds[frame.f_code] = frame_kind(frame.f_code)
            if kind is FrameKind.ENGINE and in_backward:
                break
            if kind is not FrameKind.LIBRARY:
                self._read_frame(frame, kind, stack)
            frame = frame.f_back
        stack.end = frame
        return stack

    def _read_frame(self, frame: FrameType, kind: FrameKind, stack: _Stack) -> None:
        if kind is FrameKind.MODULE_CALL:
            stack.modules.append(frame.f_locals["self"])
        elif kind is FrameKind.USER:
            stack.user = stack.user or frame
        elif kind is FrameKind.FORWARD:
            stack.user = stack.user or frame
            if not _is_module_call(frame.f_back):  # `module.forward(x)`, which goes round `__call__`
                owner = variables_of(frame).get("self")
                if isinstance(owner, nn.Module):
                    stack.modules.append(owner)
        elif kind is FrameKind.FUNCTION:  # since torch 2.14, `apply` has no frame of its own
            stack.user = stack.user or frame
            stack.note_function(frame.f_code.co_qualname.split(".")[-2], frame.f_back)
        elif kind is FrameKind.CUSTOM_FORWARD:
            stack.note_function(frame.f_locals["cls"].__name__, frame)
        elif kind is FrameKind.CUSTOM_BACKWARD:
            stack.in_custom_backward = True
        elif kind is FrameKind.CHECKPOINT:
            stack.in_checkpoint = True
        elif kind is FrameKind.COMPILED:
            self.compiled = True
        elif kind is FrameKind.AUTOGRAD and stack.user is None:
            stack.phase = "backward"
        elif kind is FrameKind.UPDATE or (kind is FrameKind.STEP and not _in_closure(frame)):
            stack.phase = "optimizer"

    def _in_backward(self, own: Site, node: Node, stack: _Stack) -> Site:
        """The site of an operator that `node` runs. `own` is what the stack alone says of it."""
        known = self._nodes.get(_torch.node_number(node))
        if known is None:
            forward = self._site_of_unknown(node, own, stack)
        elif node.name().endswith("CopySlices"):  # an in-place write to a view, whose node is made after it
            forward = known.write
        else:
            forward = known.call

        if stack.in_checkpoint and torch.is_grad_enabled():
            place = own if own.file else forward
            scope = own if stack.modules else forward
            return Site("backward", own.op, *place.place, module=scope.module, model=scope.model, recomputed=True)
        if own.file and not stack.in_custom_backward:  # a hook of the user's
            return own._replace(module=forward.module, model=forward.model)
        return Site(
            phase="backward",
            op=forward.op,
            file=forward.file,
            line=forward.line,
            module=forward.module,
            model=forward.model,
            inner=own if own.file else None,
            second=known is not None and forward.cause_phase == "backward",
        )

    def _site_of_unknown(self, node: Node, own: Site, stack: _Stack) -> Site:
        """The site of a node that no operator of the run has made: the line that began the backward pass."""
        op = node.name().rpartition("::")[2].partition("Backward")[0].lower()
        if op == "accumulategrad":  # which no call makes
            op = own.op
        elif not self._first_node <= _torch.node_number(node) < self._next_node:
            self.has_unseen_forward = True
        return self._site("backward", op, users_frame(stack.end), [])

    def _site(self, phase: str, op: str, user: FrameType | None, modules: list[nn.Module]) -> Site:
        """The site at the line of `user`, in the innermost of `modules` that is part of a model."""
        if self._discover and modules and id(modules[-1]) not in self._modules:
            outermost = modules[-1]
            self.adopt(labels([*self.roots.values(), outermost])[-1], outermost)
        known = (self._modules[id(module)] for module in modules if id(module) in self._modules)
        name, label = next(known, (None, ""))
        if user is None:
            return Site(phase, op, module=name, model=label)
        return Site(phase, op, file=user.f_code.co_filename, line=user.f_lineno, module=name, model=label)

    def adopt(self, label: str, root: nn.Module) -> None:
        """Name the modules of one more model. A shared module keeps its first name."""
        self.roots[label] = root
        pending = [("", root)]
        while pending:
            name, module = pending.pop()
            if id(module) in self._modules:
                continue
            self._modules[id(module)] = name, label
            is_wrapper = _torch.wrapped(module) is not None  # such as DDP, which adds nothing to a name
            for own, child in reversed(list(module.named_children())):
                pending.append((name if is_wrapper else f"{name}.{own}".lstrip("."), child))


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


def _by_label(model: Models) -> Mapping[str, nn.Module]:
    if model is None:
        return {}
    if isinstance(model, Mapping):
        return model
    models = [model] if isinstance(model, nn.Module) else list(model)
    return dict(zip(labels(models), models, strict=True))


def _is_module_call(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code is _torch.MODULE_CALL_CODE


def _is_forward_of(function: Any, code: CodeType) -> bool:
    """Whether `code` is the forward of this autograd Function or of one derived from it."""
    if getattr(inspect.unwrap(function.forward), "__code__", None) is code:
        return True
    return any(_is_forward_of(derived, code) for derived in function.__subclasses__())


def _in_closure(step: FrameType) -> bool:
    """Whether the operator belongs to the closure that an optimizer's step was given, not to its update."""
    if not torch.is_grad_enabled():
        return False
    variables = step.f_locals
    return any(map(callable, (*variables["args"][1:], *variables["kwargs"].values())))
