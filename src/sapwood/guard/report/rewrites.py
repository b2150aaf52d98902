"""What following a piece of advice does to the torch calls on one line."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sapwood._finite import exact
from sapwood._observe.calls import substituted

Function = Callable[..., Any]
Rewrite = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], Any]
"""Given a torch call, with its plain name: its result under a change, or NotImplemented."""

_EPSILONS = (1e-12, 1e-6, 1e-4, 1e-3, 1e-2)


def epsilons(dtype: torch.dtype, edge: float) -> list[float]:
    """Distances from `edge` that `dtype` can tell from none: the smallest, and a safe one."""
    info = torch.finfo(dtype)
    fitting = [eps for eps in _EPSILONS if eps >= max(info.tiny, abs(edge) * info.eps)]
    return list(dict.fromkeys([*fitting[:2], *fitting[-1:]]))


def clamping(op: str, low: float | None, high: float | None) -> Rewrite:
    return _of_operand(op, lambda x, _: x.clamp(low, high))


def shifting(op: str, eps: float) -> Rewrite:
    return _of_operand(op, lambda x, _: x + eps)


def without_zero_divisors(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give 0 for each term whose divisor is 0, and divide those by 1."""
    at = {"div": 1, "rdiv": 0, "reciprocal": 0}.get(name)
    if at is None or at >= len(args) or not isinstance(args[at], Tensor) or _is_in_place(function):
        return NotImplemented
    is_zero = args[at] == 0
    safe = args[at].masked_fill(is_zero, 1)
    return function(*args[:at], safe, *args[at + 1 :], **kwargs).masked_fill(is_zero, 0)


def masking(op: str, harmless: float) -> Rewrite:
    """Give `op` a harmless value wherever its result would not be finite."""

    def masked(x: Tensor, result: Callable[[], Tensor]) -> Tensor:
        return x.masked_fill(exact.non_finite(result()), harmless)

    return _of_operand(op, masked)


def in_float32(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    floats: list[Tensor] = []

    def widened(tensor: Tensor) -> Tensor:
        floats.extend([tensor] * tensor.is_floating_point())
        return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize == 2 else tensor

    if name == "get" or _is_in_place(function):
        return NotImplemented
    args, kwargs = substituted((args, kwargs), widened)
    if not floats:
        return NotImplemented
    with torch.autocast(floats[0].device.type, enabled=False):
        return function(*args, **kwargs)


def with_finite_mask(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """On the line that writes a mask: the lowest finite number in place of -inf."""
    if not any(isinstance(value, float) and value == -math.inf for value in (*args, *kwargs.values())):
        return NotImplemented
    like = next((a.dtype for a in args if isinstance(a, Tensor) and a.is_floating_point()), torch.get_default_dtype())
    lowest = torch.finfo(kwargs.get("dtype") or like).min

    def finite(value: Any) -> Any:
        return lowest if isinstance(value, float) and value == -math.inf else value

    return function(*map(finite, args), **{key: finite(value) for key, value in kwargs.items()})


def with_zeros_for_masks(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name not in ("mul", "rmul", "sub", "rsub", "add", "radd") or _is_in_place(function):
        return NotImplemented
    return function(*substituted(args, lambda t: t.masked_fill(t.isinf(), 0)), **kwargs)


def with_eps_in_norm(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(("input", "ord", "dim", "keepdim"), args, strict=False)) | kwargs
    order = given.get("ord", given.get("p"))
    if name not in ("norm", "linalg_norm", "linalg_vector_norm") or not args or order not in (None, 2, "fro"):
        return NotImplemented
    return (args[0].square().sum(given.get("dim"), keepdim=given.get("keepdim", False)) + 1e-6).sqrt()


def as_sum_over_count(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A mean of nothing becomes 0."""
    if name == "mean" and isinstance(args[0], Tensor) and not args[0].numel():
        return torch.sum(*args, **kwargs)
    if not inspect.isfunction(function) or kwargs.get("reduction") != "mean":
        return NotImplemented
    mean = function(*args, **kwargs)
    return function(*args, **kwargs | {"reduction": "sum"}) if mean.isnan() else mean


def with_zero_infinity(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs | {"zero_infinity": True}) if name == "ctc_loss" else NotImplemented


def zeroed(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs).zero_() if "empty" in name else NotImplemented


def _of_operand(op: str, change: Callable[[Tensor, Callable[[], Tensor]], Tensor]) -> Rewrite:
    """Change the divisor of a division, or the first operand of any other `op`."""

    def rewrite(name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        divides = op in ("div", "reciprocal")
        at = {"div": 1, "rdiv": 0, "reciprocal": 0}.get(name) if divides else 0 if name in (op, f"i{op}") else None
        if at is None or at >= len(args) or not isinstance(args[at], Tensor):
            return NotImplemented
        apart = (lambda t: t.detach().clone()) if _is_in_place(function) else Tensor.detach
        changed = change(args[at], lambda: function(*substituted(args, apart), **kwargs))
        if at == 0 and _is_in_place(function):
            return function(args[0].copy_(changed), *args[1:], **kwargs)
        return function(*args[:at], changed, *args[at + 1 :], **kwargs)

    return rewrite


def _is_in_place(function: Function) -> bool:
    return function.__name__.endswith("_") and not function.__name__.endswith("__")
