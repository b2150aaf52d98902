"""The only file that hooks modules, backward passes, optimizers, clipping, the scaler and data loaders.

Each hook reports to the tracker of the thread that runs it, and does nothing in a thread that has none. Torch is hooked
only while some listener wants the event, so a guarded call, which wants few kinds, costs only a few assignments.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _torch
from sapwood._loop import events
from sapwood._loop.events import Invocation
from sapwood._loop.tracker import Phase, Tracker, current, losses_among
from sapwood._observe.calls import tensors_in
from sapwood._patches import Patch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
CallEvent = (
    events.Batch
    | events.Forward
    | events.InnerForward
    | events.Backward
    | events.Clip
    | events.ZeroGrad
    | events.LoadState
    | events.SchedulerStep
    | events.Scaling
    | events.Opaque
)
Reader = Callable[[Tracker, Invocation], CallEvent | None]
"""Says which event a call is, or None if it is none."""


def install(kinds: Iterable[type], user: object) -> None:
    """Hook torch for these kinds of event, until `uninstall(user)`."""
    with _lock:
        hooks = _needs[user] = _hooks_for(frozenset(kinds))
        for hook in hooks - _needed_by_others(user):
            hook.apply()


def uninstall(user: object) -> None:
    """Take out the hooks that only `user` needs. It may be called again, and after an `install` that was cut short."""
    with _lock:
        if user in _needs:
            for hook in _needs[user] - _needed_by_others(user):
                hook.undo()
            del _needs[user]


def _needed_by_others(user: object) -> frozenset["_Hook"]:
    needed: frozenset[_Hook] = frozenset()
    for other, hooks in _needs.items():
        if other is not user:
            needed |= hooks
    return needed


@functools.cache
def _hooks_for(kinds: frozenset[type]) -> frozenset["_Hook"]:
    return frozenset(hook for kind in kinds for hook in _HOOKS.get(kind, ()))


# Calls that are wrapped


def reporting(read: Reader, original: Callable[..., Any]) -> Callable[..., Any]:
    """Make the wrapper that reports each call of `original` as the event that `read` takes it for."""

    # It refers to plain functions alone, so that cloudpickle can send one that a script holds to another process.
    @functools.wraps(original)
    @_torch.passing_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        event = _event_for(read, original, args, kwargs, sys._getframe(1))
        if event is None:
            return original(*args, **kwargs)
        return _run(event)

    return wrapper


@_torch.uncompiled
def _event_for(
    read: Reader, original: Callable[..., Any], args: Args, kwargs: Kwargs, frame: FrameType
) -> CallEvent | None:
    tracker = current.tracker
    if tracker is None:
        return None
    if tracker.forward is not None and read is _read_forward and events.InnerForward not in tracker.wanted:
        return None  # most calls of modules end here, so it comes before any other work
    event = read(tracker, Invocation(original, args, kwargs, frame))
    if event is None or _is_unheard(tracker, type(event)):
        return None
    return event


@_torch.passing_through
def _run(event: CallEvent) -> Any:
    tracker, call = current.tracker, event.call
    assert tracker is not None
    try:
        tracker.begin(event)
        result = call.function(*call.args, **call.kwargs)
        tracker.end(event, result)
    except BaseException as error:
        tracker.fail(event, error)
        raise
    return result


def _is_unheard(tracker: Tracker, kind: type) -> bool:
    """Tell whether the call is being traced, transformed or captured. A listener's work would become a part of that."""
    if _torch.is_run_for_real():
        return False
    if _torch.is_capturing() and kind in (events.Backward, events.OptimizerStep):
        tracker.begin(events.Capture())
    return True


def _read_batch(tracker: Tracker, call: Invocation) -> events.Batch:
    return events.Batch(call.args[0], call)


def _read_forward(tracker: Tracker, call: Invocation) -> events.Forward | events.InnerForward | None:
    module = call.args[0] if call.args else call.kwargs.get("module")
    if not isinstance(module, nn.Module):
        return None
    if tracker.forward is not None:
        return events.InnerForward(module, call)
    return events.Forward(module, call, _is_redirected(module))


def _is_redirected(module: nn.Module) -> bool:
    """Tell whether this DDP's model has had its `forward` set to another function, for one call.

    That is how Lightning runs `training_step` under DDP and FSDP.
    """
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    forward = vars(module).get("forward")
    if not inspect.isfunction(forward) or hasattr(forward, "__wrapped__"):
        return False
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _read_backward(tracker: Tracker, call: Invocation) -> events.Backward | None:
    engine = _torch.engine_call(call.args, call.kwargs, call.frame)
    roots = [root for root in engine.roots if isinstance(root, Tensor)]  # the others are edges of the graph
    inputs = list(tensors_in(engine.inputs)) if engine.inputs else []
    is_nested = tracker.phase is Phase.BACKWARD or _torch.running_node() is not None
    frees_graph = not engine.keeps_graph
    if is_nested:
        trains = False
    elif engine.accumulates:
        trains = True
    else:  # `make_graphed_callables` warms up with seeded passes from `torch.empty`, which train nothing
        trains = frees_graph and not engine.is_seeded and all(map(_is_weight, inputs))
    losses = []
    if trains and not engine.is_seeded:
        losses = tracker.scaled_losses or losses_among(roots)
    return events.Backward(
        roots=roots,
        losses=losses,
        inputs=inputs,
        accumulates=engine.accumulates,
        trains=trains,
        frees_graph=frees_graph,
        is_nested=is_nested,
        call=call,
    )


def _is_weight(tensor: Tensor) -> bool:
    """Tell a weight from an input that only wants a gradient, as that of an adversarial attack does."""
    return isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.grad is not None)


def _read_clip(tracker: Tracker, call: Invocation) -> events.Clip | None:
    if tracker.clip is not None:  # one of torch's clipping functions calls another
        return None
    named = dict(zip(_torch.argument_names(call.function), call.args, strict=False)) | call.kwargs
    if "parameters" not in named:  # torch will say what is wrong
        return None
    given = named["parameters"]
    parameters = [given] if isinstance(given, Tensor) else list(given)
    if isinstance(given, Iterator) and parameters:  # which is used up now
        call = call._replace(args=(), kwargs=named | {"parameters": parameters})
    by: Literal["L2 norm", "other norm", "value"] = "L2 norm"
    if "clip_value" in named:
        by = "value"
    elif named.get("norm_type", 2) != 2:
        by = "other norm"
    limit = named.get("clip_value", named.get("max_norm", 0.0))
    return events.Clip(parameters, limit, by, named.get("total_norm"), call)


def _read_zero_grad(tracker: Tracker, call: Invocation) -> events.ZeroGrad:
    return events.ZeroGrad(call.args[0], call)


def _read_load(tracker: Tracker, call: Invocation) -> events.LoadState:
    return events.LoadState(call.args[0], call.args[1] if len(call.args) > 1 else call.kwargs.get("state_dict"), call)


def _read_scheduler(tracker: Tracker, call: Invocation) -> events.SchedulerStep:
    return events.SchedulerStep(call.args[0], call)


def _read_scaling(tracker: Tracker, call: Invocation) -> events.Scaling | None:
    scaler = call.args[0]
    if not scaler.is_enabled():
        return None
    given = call.args[1] if len(call.args) > 1 else call.kwargs.get("optimizer")
    optimizer = given if isinstance(given, Optimizer) else None
    return events.Scaling(scaler, call.function.__name__, optimizer, call)


# Optimizers, for which torch has hooks


class _OptimizerHooks:
    """One pair of torch's global hooks. They stay for a whole block, since a table may not change inside a hook."""

    def apply(self) -> None:
        _torch.GLOBAL_STEP_PRE_HOOKS[_KEY] = _before_step
        _torch.GLOBAL_STEP_POST_HOOKS[_KEY] = _after_step

    def undo(self) -> None:
        _torch.GLOBAL_STEP_PRE_HOOKS.pop(_KEY, None)
        _torch.GLOBAL_STEP_POST_HOOKS.pop(_KEY, None)


@_torch.uncompiled
def _before_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    _torch.leave_graph()
    tracker, frame = current.tracker, _torch.caller()
    if tracker is None or _is_unheard(tracker, events.OptimizerStep):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    try:
        call = Invocation(type(optimizer).step, args, kwargs, frame)
        if not tracker.begin_step(optimizer, call, has_closure=callable(closure)):
            return None
        if callable(closure):
            return _with_closure(_reporting(tracker, optimizer, closure), args, kwargs)
        if own_hooks := _torch.step_pre_hooks(optimizer):
            # The optimizer's own hooks run after the global ones, and may clean or clip the gradients. Torch has not
            # begun to go through that table, so one more can join its end.
            own_hooks.pop(_KEY, None)
            own_hooks[_KEY] = _after_own_hooks
        else:
            tracker.gradients_are_final(optimizer)
    except BaseException as error:
        tracker.fail_step(frame, error)
        raise
    return None


@_torch.uncompiled
def _after_own_hooks(optimizer: Optimizer, *_: object) -> None:
    _torch.leave_graph()
    tracker, frame = current.tracker, _torch.caller()
    del _torch.step_pre_hooks(optimizer)[_KEY]  # the last hook of a table may take itself out
    if tracker is not None:
        try:
            tracker.gradients_are_final(optimizer)
        except BaseException as error:
            tracker.fail_step(frame, error)
            raise


@_torch.uncompiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    _torch.leave_graph()
    tracker, frame = current.tracker, _torch.caller()
    if tracker is not None:
        try:
            tracker.end_step(optimizer, frame)
        except BaseException as error:
            tracker.fail_step(frame, error)
            raise


def _reporting(tracker: Tracker, optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a step's closure. It keeps its attributes, and takes any arguments, for optimizers that use those."""

    @functools.wraps(closure)
    @_torch.passing_through
    def reported(*args: Any, **kwargs: Any) -> Any:
        if current.tracker is not tracker:  # the optimizer has kept it, or a replay runs it again
            return closure(*args, **kwargs)
        return tracker.run_closure(optimizer, functools.partial(closure, *args, **kwargs))

    return reported


def _with_closure(closure: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if "closure" in kwargs:
        return args, kwargs | {"closure": closure}
    return (args[0], closure, *args[2:]), kwargs


# Which hooks each kind of event needs


class _Hook(Protocol):
    def apply(self) -> None: ...

    def undo(self) -> None: ...


def _patch(owner: Any, name: str, read: Reader) -> Patch:
    return Patch(owner, name, functools.partial(reporting, read))


_KEY = "sapwood"
_MODULES = (_patch(nn.Module, "__call__", _read_forward), _patch(torch.func, "functional_call", _read_forward))
_OPTIMIZERS = (_OptimizerHooks(),)
_HOOKS: dict[type, tuple[_Hook, ...]] = {
    events.Batch: (
        _patch(_torch.LoaderIterator, "__next__", _read_batch),
        Patch(_torch.LoaderIterator, _torch.NEXT_INDEX, _torch.noting_indices),
    ),
    events.Forward: _MODULES,
    events.InnerForward: _MODULES,
    events.Backward: (_patch(torch.autograd, _torch.RUN_ENGINE, _read_backward),),
    events.Clip: tuple(_patch(cell, "cell_contents", _read_clip) for cell in _torch.CLIP_CELLS),
    events.ZeroGrad: (_patch(nn.Module, "zero_grad", _read_zero_grad), _patch(Optimizer, "zero_grad", _read_zero_grad)),
    events.LoadState: (_patch(nn.Module, "load_state_dict", _read_load),),
    events.SchedulerStep: (_patch(torch.optim.lr_scheduler.LRScheduler, "step", _read_scheduler),),
    events.Scaling: tuple(
        _patch(torch.amp.GradScaler, name, _read_scaling) for name in ("scale", "unscale_", "step", "update")
    ),
    events.OptimizerStep: _OPTIMIZERS,
    events.Closure: _OPTIMIZERS,
    events.Update: _OPTIMIZERS,
}
_needs: dict[object, frozenset[_Hook]] = {}
_lock = threading.RLock()
