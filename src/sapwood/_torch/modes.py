"""The modes, autocast and transforms that are on in this thread."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.fx import _symbolic_trace
from torch.utils import _python_dispatch

from sapwood._torch.devices import accelerators_module, is_capturing


def is_faking() -> bool:
    """Whether operators run on fake tensors now, as they do while DTensor works out a sharding."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_tracing() -> bool:
    """Tell whether this thread's calls are being turned into a graph: by `jit.trace`, `fx`, `make_fx` or an export."""
    if torch._C._get_tracing_state() is not None or _is_fx_tracing():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    return is_faking() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_run_for_real() -> bool:
    """Tell whether this thread's calls are simply run: not traced, not captured, and not inside `vmap` or its like."""
    if _interpreter() is not None or _tracing_state() is not None or _is_fx_tracing():
        return False
    if _dispatch_modes() and is_tracing():
        return False
    return not (accelerators_module() and is_capturing())


# The recorder asks at each call of a loop, so these are looked up once.
_interpreter = torch._C._functorch.peek_interpreter_stack
_tracing_state = torch._C._get_tracing_state
_dispatch_modes = torch._C._len_torch_dispatch_stack


# Torch 2.14 keeps this flag for each thread. Before that it is a global.
_is_fx_tracing = getattr(_symbolic_trace, "_get_is_fx_tracing", None) or functools.partial(
    getattr, _symbolic_trace, "_is_fx_tracing_flag"
)


def unwatched() -> AbstractContextManager[Any]:
    """A block that no dispatch mode sees."""
    return _python_dispatch._disable_current_modes()


def hide_products(nodes: Iterable[Node]) -> None:
    """Keep the backward of `prod` and `cumprod` from the dispatch modes, under which it would round otherwise."""

    def leave_modes(_: object) -> None:  # the engine puts them back after each node
        while torch._C._len_torch_dispatch_stack():
            _python_dispatch._pop_mode()

    for node in nodes:
        if node.name().startswith(("ProdBackward", "CumprodBackward")):
            node.register_prehook(leave_modes)


def take_off_stack(mode: object) -> bool:
    """Remove a function mode from this thread's stack, wherever in it that is. False if it is not there."""
    above, top = [], None
    while torch._C._len_torch_function_stack() and (top := torch._C._pop_torch_function_stack()) is not mode:
        above.append(top)
    for other in reversed(above):
        torch._C._push_on_torch_function_stack(other)
    return top is mode


def put_on_stack(mode: object) -> None:
    """Put a function mode below those that a block has entered, and so will pop, and above the default device's."""
    if not torch._C._len_torch_function_stack():
        return torch._C._push_on_torch_function_stack(mode)
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    if mode not in modes:
        modes.insert(len(modes) - (modes[-1] is default), mode)
    for each in reversed(modes):
        torch._C._push_on_torch_function_stack(each)


def autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    """The types of device for which autocast is on, each with its dtype."""
    state: tuple[tuple[str, torch.dtype], ...] = ()
    for kind in filter(torch.is_autocast_enabled, _device_types()):
        state += ((kind, torch.get_autocast_dtype(kind)),)
    return state


@functools.cache
def _device_types() -> tuple[str, ...]:
    return tuple(dict.fromkeys(("cpu", "cuda", torch._C._get_accelerator().type)))


def is_in_transform() -> bool:
    """Whether this thread is inside `vmap`, `torch.func.grad` or their like."""
    return torch._C._functorch.peek_interpreter_stack() is not None


redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)
"""Runs a torch function past its own check for a function mode. Older releases cannot."""
