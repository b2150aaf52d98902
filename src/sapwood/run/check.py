"""Reading tensors for NaN and Inf: a fused reading for every step, and an exact one to confirm a hit."""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood import _torch

_PLAIN = (Tensor, nn.Parameter)
_WIDE = (torch.float32, torch.float64, torch.bfloat16)
"""Types in which a sum of ordinary values does not overflow."""

_form = operator.attrgetter("__class__", "dtype", "layout", "is_nested", "is_meta")
_ORDINARY = {(cls, dtype, torch.strided, False, False) for cls in _PLAIN for dtype in _WIDE}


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


def size(tensors: Sequence[Tensor], *, bound: bool = False) -> float:
    """One number for all of `tensors`, with one transfer from each device.

    It is finite only if every value is. The converse does not hold, since finite values can overflow it: confirm a
    hit with `find`. With `bound`, no value is larger in magnitude, which on a CPU takes a little longer.
    """
    with torch.no_grad():  # on a CPU, a reduction for each tensor beats `_foreach_norm`, which runs on one thread
        readings: list[Tensor] = []
        remote: dict[torch.device, list[Tensor]] = {}
        for tensor in tensors:
            if _form(tensor) not in _ORDINARY:
                if (values := floating(tensor)) is None:
                    continue
                tensor = _real(values)
            if not tensor.is_cpu:
                remote.setdefault(tensor.device, []).append(tensor)
            elif not bound and tensor.dtype in _WIDE:
                readings.append(tensor.sum())
            elif tensor.numel():
                readings += _extremes(tensor)
        groups = [readings, *map(_torch.norms, remote.values())] if remote else [readings]
        return sum([sum(map(abs, torch.stack([*group]).tolist())) for group in groups if group])


class Reader:
    """`size`, made ready for `parameters` or their gradients.

    A step leaves the caches cold, so on a small model a look at each tensor's type, or a new tensor for its reading,
    costs as much as the reading. For float32 on a CPU, this does without both.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._slots: list[tuple[Tensor, Tensor]] = []
        if all(map(_is_simple, parameters)):
            with torch.inference_mode(False):
                self._numbers = torch.zeros(2 * len(parameters) + 2, dtype=torch.float32, device="cpu")
                self._slots = [(low, high) for low, high in self._numbers.view(-1, 2)]

    def any_half(self, tensors: list[Tensor]) -> bool:
        """Whether any of `tensors`, whose size has just been read, is in float16."""
        return not self._slots and any(tensor.dtype is torch.float16 for tensor in tensors)

    def size(self, tensors: list[Tensor], others: Sequence[Tensor] = (), *, bound: bool = False) -> float:
        """The size of `tensors`, which are such parameters or gradients, and of any `others`."""
        if len(others) == 1 and _is_simple(others[0]):  # the loss
            tensors, others = [*tensors, *others], ()
        if 0 < len(tensors) <= len(self._slots):
            recording = torch.is_grad_enabled()
            _torch.set_grad_enabled(False)
            try:
                for tensor, slot in zip(tensors, self._slots):  # noqa: B905
                    torch.aminmax(tensor, out=slot)
                numbers = self._numbers.tolist()[: 2 * len(tensors)]
                return sum(map(abs, numbers)) + (size(others) if others else 0.0)
            except RuntimeError:  # a sparse gradient, or the model has moved
                self._slots = []
            finally:
                _torch.set_grad_enabled(recording)
        return size([*tensors, *others], bound=bound)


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


def _is_simple(tensor: Tensor) -> bool:
    simple = _form(tensor) in _ORDINARY and tensor.dtype is torch.float32 and tensor.is_cpu
    return simple and tensor.is_contiguous() and tensor.numel() > 0


def _real(values: Tensor) -> Tensor:
    if type(values) not in _PLAIN:
        values = values.as_subclass(Tensor)
    if values.is_complex():
        return torch.view_as_real(values.conj() if values.is_conj() else values)
    return computable(values)


def _extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    if values.is_contiguous():
        return torch.aminmax(values)
    return values.amin(), values.amax()  # `aminmax` would copy it
