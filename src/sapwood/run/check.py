"""Reading tensors for NaN and Inf: a fused reading for every step, and an exact one to confirm a hit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _torch

_PLAIN = (Tensor, nn.Parameter)
_WIDE = (torch.float32, torch.float64, torch.bfloat16)
"""Types in which a sum of ordinary values does not overflow."""

_SMALL = 4096
"""Up to this many values, a call to torch costs more than the reading, so such tensors are joined first."""
_JOINED = 256
"""How many are joined at once, which bounds the scratch memory."""


class Found(NamedTuple):
    """The non-finite values of a tensor. Beside a NaN, infinities are not looked for."""

    nan: bool = False
    posinf: bool = False
    neginf: bool = False

    def __bool__(self) -> bool:
        return self.nan or self.posinf or self.neginf

    @property
    def could_be_mask(self) -> bool:
        return self.neginf and not (self.nan or self.posinf)

    @classmethod
    def between(cls, low: float, high: float) -> "Found":
        return cls(math.isnan(high), high == math.inf, low == -math.inf)


def stored(tensor: Tensor) -> Tensor | None:
    """The strided tensor that holds the values of `tensor` on this rank; None if it has none."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    tensor = _torch.local(tensor)
    if tensor.layout is torch.sparse_coo:
        tensor = _torch.coo_values(tensor)
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested or tensor.layout is not torch.strided:
        tensor = tensor.detach().values()
    if _torch.is_wrapper(tensor) or _torch.is_zero(tensor):  # quantised weights are a wrapper
        return None
    return tensor if tensor.numel() and tensor.untyped_storage().nbytes() else None  # FSDP frees storages


def floating(tensor: Tensor) -> Tensor | None:
    """`stored`, if its values are of a type that can be non-finite."""
    return stored(tensor) if tensor.is_floating_point() or tensor.is_complex() else None


def computable(values: Tensor) -> Tensor:
    """`values` in a type that has arithmetic, which float8 lacks."""
    return values.to(torch.bfloat16) if values.dtype.itemsize == 1 else values


def non_finite(values: Tensor) -> Tensor:
    """`~values.isfinite()`, several times faster."""
    return (computable(values) * 0).bool()


def anywhere(mask: Tensor) -> bool:
    """`mask.any()`, many times faster."""
    return bool(mask.numel() and mask.view(torch.uint8).max())


def size(tensors: Iterable[Tensor], *, bound: bool = False) -> float:
    """One number for all of `tensors`, with one transfer from each device.

    It is finite only if every value is. The converse does not hold, since finite values can overflow it: confirm a
    hit with `find`. With `bound`, no value is larger in magnitude; on a CPU that takes about twice the time.
    """
    read: dict[torch.device, list[Tensor]] = defaultdict(list)
    large: list[Tensor] = []
    small: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    remote: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    with torch.no_grad():
        for tensor in tensors:
            if type(tensor) not in _PLAIN or tensor.dtype not in _WIDE or not _is_dense(tensor):
                if (values := floating(tensor)) is None:
                    continue
                tensor = _real(values)
            if not tensor.is_cpu:
                remote[tensor.device, tensor.dtype].append(tensor)
            elif (count := tensor.numel()) > _SMALL:
                large.append(tensor)
            elif count:
                small[tensor.dtype].append(tensor)
        here: list[Tensor] = []
        for tensor in large:
            here += _reading(tensor, bound)
        for group in small.values():
            for start in range(0, len(group), _JOINED):
                here += _reading(_torch.joined(group[start : start + _JOINED]), bound)
        for (device, _), group in remote.items():
            read[device] += _torch.norms(group)
        readings = [torch.stack(group).tolist() for group in (here, *read.values()) if group]
    return sum(sum(map(abs, numbers)) for numbers in readings)


def find(tensors: Sequence[Tensor]) -> list[Found]:
    """What each of `tensors` holds, exactly, with one transfer from each device."""
    found = [Found()] * len(tensors)
    extremes: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    with torch.no_grad():
        for index, tensor in enumerate(tensors):
            if (values := floating(tensor)) is not None:
                extremes[values.device][index] = torch.stack(_extremes(_real(values)))
        for group in extremes.values():
            for index, (low, high) in zip(group, torch.stack(list(group.values())).tolist(), strict=True):
                found[index] = Found.between(low, high)
    return found


def find_in(values: Tensor) -> Found:
    """What one strided, floating tensor holds. Quick when it is finite."""
    values = _real(values.detach())
    if values.dtype in _WIDE and math.isfinite(values.sum().item()):
        return Found()
    low, high = _extremes(values)
    return Found.between(low.item(), high.item())


def is_non_finite_number(value: Any) -> bool:
    """Whether this is a Python or NumPy number, or an array, with NaN or Inf in it."""
    if isinstance(value, float):
        return not math.isfinite(value)
    numeric = isinstance(value, complex | np.inexact) or (isinstance(value, np.ndarray) and value.dtype.kind in "fc")
    return numeric and not np.isfinite(value).all()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta


def _real(values: Tensor) -> Tensor:
    if type(values) not in _PLAIN:
        values = values.as_subclass(Tensor)
    if values.is_complex():
        return torch.view_as_real(values.conj() if values.is_conj() else values)
    return computable(values)


def _reading(values: Tensor, bound: bool) -> tuple[Tensor, ...]:
    return _extremes(values) if bound or values.dtype not in _WIDE else (values.sum(),)


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    if values.is_contiguous():
        return torch.aminmax(values)
    return values.amin(), values.amax()  # `aminmax` would copy it
