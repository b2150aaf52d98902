"""Reading tensors for NaN and Inf: a fused reading for every step, and an exact one to confirm a hit."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from sapwood import _torch
from sapwood._finite.exact import PLAIN, WIDE, extremes, real_values
from sapwood._tensors import floating_values

_form = operator.attrgetter("__class__", "dtype", "layout", "is_nested", "is_meta")
_ORDINARY = {(cls, dtype, torch.strided, False, False) for cls in PLAIN for dtype in WIDE}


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
                if (values := floating_values(tensor)) is None:
                    continue
                tensor = real_values(values)
            if not tensor.is_cpu:
                remote.setdefault(tensor.device, []).append(tensor)
            elif not bound and tensor.dtype in WIDE:
                readings.append(tensor.sum())
            elif tensor.numel():
                readings += extremes(tensor)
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


def _is_simple(tensor: Tensor) -> bool:
    simple = _form(tensor) in _ORDINARY and tensor.dtype is torch.float32 and tensor.is_cpu
    return simple and tensor.is_contiguous() and tensor.numel() > 0
