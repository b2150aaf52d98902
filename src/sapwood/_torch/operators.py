"""What an operator declares, what is known of some kernels, and how to see a custom Function as one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
Operator = torch._ops.OpOverload

_UNDECLARED_WRITES = ("running_mean", "running_var")


@dataclass(frozen=True)
class Schema:
    """What an operator declares. `written` names the arguments that it writes, BatchNorm's statistics included."""

    namespace: str
    name: str
    arguments: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    out: tuple[str, ...] = ()
    is_view: bool = False
    gives_tensors: bool = True


@functools.cache
def schema(operator: Any) -> Schema:
    if not isinstance(operator, Operator):  # `cond` and its kin have none
        return Schema(operator.namespace, operator.name())
    declared = operator._schema
    name = declared.name.partition("::")[2]
    updates_statistics = "batch_norm" in name and "backward" not in name
    undeclared = _UNDECLARED_WRITES if updates_statistics else ()
    written = [a for a in declared.arguments if (a.alias_info and a.alias_info.is_write) or a.name in undeclared]
    return Schema(
        operator.namespace,
        name,
        arguments=tuple(a.name for a in declared.arguments),
        written=tuple(a.name for a in written),
        out=tuple(a.name for a in written if a.kwarg_only),
        is_view=operator.is_view or torch.Tag.inplace_view in operator.tags,
        gives_tensors=bool(written) or any("Tensor" in str(result.type) for result in declared.returns),
    )


def padded_with_inf(operator_name: str, named: Mapping[str, Any], result: Any = None) -> Tensor | None:
    """The argument or result of a call that holds Inf by design: efficient attention pads its logsumexp with it."""
    if "efficient_attention" not in operator_name:
        return None
    return cast(Tensor | None, named.get("logsumexp") if "backward" in operator_name else result and result[1])


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """The same computation in simpler operators, where torch has written it down."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def is_dispatched(operator: Any) -> bool:
    """Whether this is a tensor operator, and not a TorchScript built-in such as `aten.save`."""
    return isinstance(operator, Operator) and torch._C._dispatch_has_kernel(operator.name())


def dispatch_modes() -> list[Any]:
    """The dispatch modes that would see an operator of this thread now, the innermost last."""
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextlib.contextmanager
def past_all_modes() -> Iterator[None]:
    """A block that neither a dispatch mode, a function mode nor autograd sees."""
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes(), torch.no_grad():
        yield


@contextlib.contextmanager
def announcing_functions(announce: Callable[[type, Any], None]) -> Iterator[None]:
    """Call `announce(function, ctx)` whenever a custom autograd Function is applied, in any thread.

    `Function.apply` cannot be wrapped for this: libraries keep it under a name of their own, and since torch 2.14 it
    is C code. But every version makes the `ctx` first, and only then looks up `forward`.
    """

    def initialise(ctx: Any) -> None:
        if (function := getattr(ctx, "_forward_cls", None)) is not None:
            announce(function, ctx)

    BackwardCFunction.__init__ = initialise  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del BackwardCFunction.__init__


def kept_by(ctx: Any) -> list[Any]:
    """What a custom Function's `forward` has kept for its `backward`. Unlike `saved_tensors`, it runs no hook."""
    return [*(ctx.to_save or ()), *vars(ctx).values()]
