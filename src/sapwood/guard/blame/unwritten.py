"""Tells the garbage in a tensor from `torch.empty` from what a kernel has since written there.

The bits alone cannot tell: a replay often gets the very memory in which the failed step has left its NaN. So each
non-finite element of a new tensor is replaced by a NaN with a payload of its own, a stamp. An element that still has
the stamp when it is read was never written. Finite garbage stays as it is.

>>> values = torch.tensor([1.0, torch.nan, torch.inf])
>>> stamp = Stamp.put_on(values, serial=0)
>>> values[1] = torch.nan
>>> stamp.found_in(values)
tensor([False, False,  True])
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood._finite import exact

UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}

_QUIET_NAN = {
    torch.float16: (torch.int16, 0x7E00),
    torch.bfloat16: (torch.int16, 0x7FC0),
    torch.float32: (torch.int32, 0x7FC0 << 16),
    torch.float64: (torch.int64, 0x7FF8 << 48),
}
"""For each type that has room for a payload: the integers of its width, and the bits of its plain NaN."""

_PAYLOADS = 62
"""bfloat16 has six bits for one. Processors make NaNs with none of them set, and CUDA with all."""


class Stamp(NamedTuple):
    """The bits of one allocation's NaN."""

    dtype: torch.dtype
    bits: int

    @classmethod
    def put_on(cls, values: Tensor, serial: int) -> "Stamp | None":
        """Stamp the non-finite elements of a new tensor. Returns None if it has none, or cannot bear a stamp.

        Stamps differ by `serial`, since a kernel may copy one tensor's garbage into the next.
        """
        real = _real(values)
        is_expanded = not real.is_contiguous() and 0 in real.stride()  # which cannot be written
        if real.dtype not in _QUIET_NAN or is_expanded or not exact.find_in(real):
            return None
        integers, quiet = _QUIET_NAN[real.dtype]
        bits = quiet + 1 + serial % _PAYLOADS
        real.view(integers).masked_fill_(exact.non_finite(real), bits)
        return cls(real.dtype, bits)

    def found_in(self, values: Tensor) -> Tensor:
        """Which elements of `values` bear this stamp."""
        real = _real(values)
        if real.dtype is not self.dtype:
            return torch.zeros_like(values, dtype=torch.bool)
        integers, _ = _QUIET_NAN[real.dtype]
        stamped = real.view(integers) == self.bits
        return stamped.any(-1) if values.is_complex() else stamped


def _real(values: Tensor) -> Tensor:
    values = values.detach()
    return exact.real_values(values) if values.is_complex() else values
