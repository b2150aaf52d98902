"""Which of NaN, +Inf and -Inf a tensor holds, and where."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sapwood._tensors import computable, floating_values

PLAIN = (Tensor, nn.Parameter)
_CHUNK = 1 << 18
WIDE = (torch.float32, torch.float64, torch.bfloat16)
"""Types in which a sum of ordinary values does not overflow."""


class NonFiniteKinds(NamedTuple):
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
    def between(cls, low: float, high: float) -> "NonFiniteKinds":
        return cls(math.isnan(high), high == math.inf, low == -math.inf)


def non_finite(values: Tensor) -> Tensor:
    """`~values.isfinite()`, several times faster, and with no temporary as large as `values`."""
    if values.numel() > _CHUNK and values.is_contiguous():
        return torch.cat([non_finite(part) for part in values.view(-1).split(_CHUNK)]).view(values.shape)
    return (computable(values) * 0).bool()


def anywhere(mask: Tensor) -> bool:
    """`mask.any()`, many times faster."""
    return bool(mask.numel() and mask.view(torch.uint8).max())


def find(tensors: Sequence[Tensor]) -> list[NonFiniteKinds]:
    """What each of `tensors` holds, exactly, with one transfer from each device."""
    found = [NonFiniteKinds()] * len(tensors)
    ranges: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    with torch.no_grad():
        for index, tensor in enumerate(tensors):
            if (values := floating_values(tensor)) is not None:
                ranges[values.device][index] = torch.stack(extremes(real_values(values)))
        for group in ranges.values():
            for index, (low, high) in zip(group, torch.stack(list(group.values())).tolist(), strict=True):
                found[index] = NonFiniteKinds.between(low, high)
    return found


def find_in(values: Tensor) -> NonFiniteKinds:
    """What one strided, floating tensor holds. Quick when it is finite."""
    values = real_values(values.detach())
    if values.dtype in WIDE and math.isfinite(values.sum().item()):
        return NonFiniteKinds()
    low, high = extremes(values)
    return NonFiniteKinds.between(low.item(), high.item())


def is_non_finite_number(value: Any) -> bool:
    """Whether this is a Python or NumPy number, or an array, with NaN or Inf in it."""
    if isinstance(value, float):
        return not math.isfinite(value)
    numeric = isinstance(value, complex | np.inexact) or (isinstance(value, np.ndarray) and value.dtype.kind in "fc")
    return numeric and not np.isfinite(value).all()


def real_values(values: Tensor) -> Tensor:
    if type(values) not in PLAIN:
        values = values.as_subclass(Tensor)
    if values.is_complex():
        return torch.view_as_real(values.conj() if values.is_conj() else values)
    return computable(values)


def extremes(values: Tensor) -> tuple[Tensor, Tensor]:
    if values.is_contiguous():
        return torch.aminmax(values)
    return values.amin(), values.amax()  # `aminmax` would copy it
