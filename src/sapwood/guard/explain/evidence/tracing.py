"""Replays a step that raised, to get its lineage.

It watches functions and not operators. Many checks of shapes raise before any operator runs, and only a function shows
what had a graph before the call and has none after it.
"""

import contextlib
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sapwood import _signals, _torch, tree
from sapwood._loop.events import Event, Listener, OptimizerStep
from sapwood._loop.listeners import listening
from sapwood._loop.training import Training
from sapwood._observe.calls import substituted, tensors_in
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import FrameKind, Locator, Site, frame_kind, is_torchs, is_users, users_frame
from sapwood.guard.blame import raised, tracebacks
from sapwood.guard.explain.evidence import graphs
from sapwood.guard.explain.evidence.lineage import Dataflow, Operation, TensorVersion, values_behind
from sapwood.guard.explain.evidence.names import Name, names_in_frames, names_in_models, users_frames
from sapwood.guard.explain.evidence.usual import shape_of
from sapwood.guard.explain.evidence.witness import Retake, Start
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.replay.updates import Stop

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_COMMON_DTYPES = (torch.float32, torch.int64, torch.bool)
_ESCAPES = ("item", "tolist", "numpy", "float", "array")
_NEAR = 4
"""An escaped value is at most so many values from its graph, as in `loss.detach().cpu().double().numpy()`."""
_MOST_TRIED = 4
"""How many operands are cast, one at a time. A recurrent layer or a `cat` may have dozens."""


def lineage_of(replayer: Replayer, retake: Retake, live: BaseException, *, tries_casts: bool) -> Dataflow:
    """Replay once. With `tries_casts`, the call that raises is made again with each operand in other dtypes."""
    arguments = replayer.arguments()
    tracer = _Tracer(replayer.training, names_in_frames(users_frames(live)), tries_casts=tries_casts)
    for path, leaf in tree.items(arguments):
        if isinstance(leaf, Tensor):
            tracer.starts[id(leaf)] = retake.starts.get(path, Start())
    with replayer.run(arguments=arguments, around=tracer.installed()) as outcome:
        if outcome.error is not None and _is_alike(outcome.error, live):
            tracer.note_failure(outcome.error)
    lineage, unrun = tracer.lineage, tracer.unrun_backward
    lineage.spans_steps = retake.spans_steps
    lineage.has_raised = lineage.failed is not None
    if unrun is not None and unrun.site.place == tracebacks.users_place(live):
        lineage.failed = unrun  # its graph shows what is wrong with it, also unrun
    return lineage


def _is_alike(error: BaseException, live: BaseException) -> bool:
    """Tell whether a replay's exception is the live one. The compiler raises one of its own, from its own frames."""
    if type(live).__name__ != "TorchRuntimeError":
        return raised.is_alike(error, live)
    return raised.came_out_of_torch(error)


class _Tracer(TorchFunctionMode, Listener):
    wants = (OptimizerStep,)

    def __init__(self, training: Training, names: dict[int, Name], *, tries_casts: bool) -> None:
        super().__init__()
        self.lineage = Dataflow()
        self.starts: dict[int, Start] = {}
        self.unrun_backward: Operation | None = None
        """The backward pass before which the replay was ended, as it must be under DDP."""
        self._training = training
        self._names = names
        self._tries_casts = tries_casts
        self._locator = Locator(training.roots)
        self._values: dict[int, tuple[weakref.ref[Tensor], TensorVersion]] = {}
        self._memories: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._raised: tuple[Operation, int] | None = None
        """The latest call that raised, with the id of its exception."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._names |= names_in_models(self._training)  # only now are the models as they were when the step began
        with listening(self), self:
            yield

    def before(self, event: Event) -> None:
        if type(event) is OptimizerStep and (frame := users_frame(event.call.frame)) is not None:
            site = Site("optimizer", "step", frame.f_code.co_filename, frame.f_lineno)
            self.lineage.updates.append((event.optimizer, site, len(self.lineage.operations)))

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        if _torch.is_in_transform() or any(map(nn.parameter.is_lazy, tensors)):
            return function(*args, **kwargs)
        versions = [_torch.version(tensor) for tensor in tensors]
        first_node = _torch.next_node_number()
        try:
            result = function(*args, **kwargs)
        except Stop:
            if function in _BACKWARD:
                self.unrun_backward = self._add(function, tensors, args, kwargs)
                self._note_stale(tensors)
            raise
        except Exception as error:
            operation = self._add(function, tensors, args, kwargs)
            self._raised = operation, id(error)
            if operation.is_backward:
                self._note_stale(graphs.roots_of(error))
            elif self._tries_casts:
                self.lineage.cures = self._cures(function, args, kwargs, tensors)
            raise

        written = [t for t, version in zip(tensors, versions, strict=True) if _torch.version(t) != version]
        if len(written) > 1 and not _name_of(function).startswith("_foreach"):
            written = written[:1]  # the others are views of it, which share its version
        made = [tensor for tensor in tensors_in(result) if all(tensor is not each for each in tensors)]
        if written or made or function in _BACKWARD:
            operation = self._add(function, tensors, args, kwargs)
            operation.nodes = range(first_node, _torch.next_node_number())
            operation.written = [self._value_of(tensor, operation.site) for tensor in written]
            operation.outputs = [self._new_value(tensor, operation) for tensor in (*made, *written)]
        elif _name_of(function) in _ESCAPES and tensors:
            self._note_escape(tensors[0])
        return result

    def _note_stale(self, roots: list[Tensor]) -> None:
        node = graphs.stale_node(roots)
        self.lineage.stale_node = None if node is None else _torch.node_number(node)

    def _note_escape(self, tensor: Tensor) -> None:
        site = self._locator.locate(sys._getframe(), _torch.Schema("torch", ""))
        behind = itertools.islice(values_behind([self._value_of(tensor, site)]), _NEAR)
        if any(value.requires_grad for value in behind):
            self.lineage.escapes.append(site)

    def note_failure(self, error: BaseException) -> None:
        """Find the call that `error` came from: a function, or else a module that checks its input in Python."""
        if self._raised is not None and self._raised[1] in map(id, tracebacks.chain(error)):
            self.lineage.failed = self._raised[0]
            return
        self.lineage.cures = []
        levels = list(traceback.walk_tb(error.__traceback__))
        calls = [frame for frame, _ in levels if frame.f_code is _torch.MODULE_CALL_CODE]
        users = [(frame, line) for frame, line in levels if is_users(frame.f_code)]
        if not (calls and users and is_torchs(levels[-1][0].f_code)):
            return
        variables = variables_of(calls[-1])
        module = variables["self"]
        prefix = next((prefix for prefix, each in self._training.named_modules() if each is module), None)
        frame, line = users[-1]
        name = type(module).__name__
        site = Site("forward", name, frame.f_code.co_filename, line, prefix and prefix.rstrip("."))
        tensors = [*tensors_in((variables["args"], tuple(variables["kwargs"].values()))), *module.parameters()]
        inputs = [self._value_of(tensor, site) for tensor in tensors]
        self.lineage.failed = Operation(name, site, len(self.lineage.operations), inputs)

    def _add(self, function: Any, tensors: list[Tensor], args: Any, kwargs: Any) -> Operation:
        name = "backward" if function in _BACKWARD else _name_of(function)
        site = self._locator.locate(sys._getframe(), _torch.Schema("torch", name))
        operation = Operation(
            name=name,
            site=site._replace(op=name),
            order=len(self.lineage.operations),
            inputs=[self._value_of(tensor, site) for tensor in tensors],
            numbers=list(_numbers_in((args, tuple(kwargs.values())))),
            grad_enabled=torch.is_grad_enabled(),
        )
        if inspect.isfunction(function):
            kwargs = (
                dict(zip(function.__code__.co_varnames[: function.__code__.co_argcount], args, strict=False)) | kwargs
            )
        for role, given in kwargs.items():
            if role != "self" and (isinstance(given, Tensor) or role == "inputs"):
                for tensor in tensors_in(given):
                    operation.roles.setdefault(self._value_of(tensor, site), role)
        if not operation.grad_enabled and any(value.requires_grad for value in operation.inputs):
            operation.callers = _callers()
        self.lineage.operations.append(operation)
        return operation

    def _value_of(self, tensor: Tensor, use: Site) -> TensorVersion:
        ref, value = self._values.get(id(tensor), (None, None))
        if ref is not None and value is not None and ref() is tensor:
            # A custom Function gives its result a graph only after the calls that made it.
            value.requires_grad |= isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
            return value
        value = self._new_value(tensor, None)
        value.first_use = use
        value.start = self.starts.get(id(tensor), Start())
        value.name = value.start.name or self._names.get(id(tensor))
        value.has_old_graph = tensor.grad_fn is not None or value.start.node is not None
        value.has_freed_graph = tensor.grad_fn is not None and graphs.is_freed(tensor.grad_fn)
        return value

    def _new_value(self, tensor: Tensor, maker: Operation | None) -> TensorVersion:
        memory = object()
        if tensor.layout is torch.strided and not _torch.is_wrapper(tensor):
            memory = self._memories.setdefault(tensor.untyped_storage(), memory)
        value = TensorVersion(
            shape=shape_of(tensor),
            dtype=tensor.dtype,
            device=tensor.device,
            requires_grad=tensor.requires_grad,
            is_weight=isinstance(tensor, nn.Parameter),
            memory=memory,
            maker=maker,
        )
        if value.is_weight:
            value.name = self._names.get(id(tensor))
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _cures(
        self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> list[tuple[TensorVersion, torch.dtype]]:
        """Find each cast of one operand, other than a weight, with which the call does not raise."""
        cures = []
        dtypes = dict.fromkeys([*(tensor.dtype for tensor in tensors), *_COMMON_DTYPES])
        for operand in [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)][:_MOST_TRIED]:
            for dtype in dtypes:
                if dtype == operand.dtype:
                    continue
                with _signals.errors_ignored(), torch.no_grad():
                    _call_with_cast(function, args, kwargs, operand, dtype)
                    cures.append((self._values[id(operand)][1], dtype))
        return cures


def _call_with_cast(function: Any, args: Any, kwargs: Any, operand: Tensor, dtype: torch.dtype) -> None:
    args, kwargs = substituted((args, kwargs), lambda tensor: tensor.to(dtype) if tensor is operand else tensor)
    function(*args, **kwargs)


def _callers() -> list[Site]:
    """List the user's lines on the stack, as far out as the replay. One that calls `checkpoint` has that as its op."""
    sites = []
    op = ""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code is lineage_of.__code__:
            break
        if frame_kind(frame.f_code) is FrameKind.CHECKPOINT:
            op = "checkpoint"
        elif is_users(frame.f_code):
            sites.append(Site("forward", op, frame.f_code.co_filename, line))
            op = ""
    return sites


def _name_of(function: Any) -> str:
    """Give the name that the user knows: `data` for that property, and `add_` for `+=`."""
    name: str = getattr(function, "__name__", "a function")
    if name in ("__get__", "__set__"):
        return str(getattr(function.__self__, "__name__", name))
    if name in ("__getitem__", "__setitem__"):
        return "indexing" if name == "__getitem__" else "an assignment to an index"
    return name.strip("_") if name.startswith("__") else name


def _numbers_in(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif isinstance(value, list | tuple) and len(value) < 16:  # a longer one is data, and no shape
        for item in value:
            yield from _numbers_in(item)
