"""Finds the sample that a batch was padded to, by reading a few positions of each."""

from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.guard.explain.evidence.witness import Field

_MOST_SAMPLES = 1024
"""Each sample takes a few small reads, and on an accelerator each read waits for the device."""
_PROBE = 4
"""So many positions at an end, all with one value, are taken for padding."""


class Longest(NamedTuple):
    rows: list[int]
    length: int
    others: int
    """How many samples end in padding, or begin with it."""


def longest_in(field: Field, dim: int) -> Longest | None:
    """Find the samples with no padding at either end of dimension `dim`, if most of the batch has some."""
    batch = field.tensor.detach()
    sample_dim = 1 if dim == 0 else 0
    if batch.ndim < 2 or batch.layout is not torch.strided or batch.shape[dim] < 2 * _PROBE:
        return None
    count = batch.shape[sample_dim]
    if count > _MOST_SAMPLES or (field.indices and len(field.indices) != count):
        return None
    for first in (batch.shape[dim] - _PROBE, 0):
        ends = batch.narrow(dim, first, _PROBE).unbind(sample_dim)
        full = [row for row, end in enumerate(ends) if not _is_constant(end)]
        if full and len(full) <= count / 2:
            return Longest(full, batch.shape[dim], count - len(full))
    return None


def _is_constant(values: Tensor) -> bool:
    return bool(values.amin() == values.amax())
