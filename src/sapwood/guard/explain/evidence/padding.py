"""Compares a batch's size with earlier ones, and finds the sample that it was padded to by a few small reads."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sapwood.guard.explain.evidence.usual import Usual, shape_of
from sapwood.guard.explain.evidence.witness import BatchTensor

_MOST_SAMPLES = 1024
"""Each sample takes a few small reads, and on an accelerator each read waits for the device."""
_MOST_NAMED = 3
_PROBE = 4
"""So many positions at an end, all with one value, are taken for padding."""


class _Longest(NamedTuple):
    rows: list[int]
    length: int
    others: int
    """How many samples end in padding, or begin with it."""


class BatchSize(NamedTuple):
    text: str
    is_outgrown: bool
    """Whether it is well above every noted batch."""
    samples: list[str]
    """A line for each of the longest samples, where the others are padded."""
    indices: list[int] | None


def size_of(batch: list[BatchTensor], usual: Usual) -> BatchSize | None:
    """Describe the largest tensor of a batch, or the largest of those that have grown."""
    grown = [field for field in batch if usual.is_outgrown_by(field)]
    field = max(grown or batch, key=lambda each: math.prod(shape_of(each.tensor)), default=None)
    if field is None:
        return None
    shape, before = shape_of(field.tensor), usual.largest_before(field)
    text = f"this batch is {list(shape)}"
    if before == shape:
        text += ", as earlier ones were"
    elif before is not None:
        text += f"; the largest earlier batch on record was {list(before)}"

    longest = None
    if len(shape) > 1 and (grown or before is None):
        earlier = before if before is not None and len(before) == len(shape) else (1,) * len(shape)
        longest = _longest_in(field, max(range(len(shape)), key=lambda dim: shape[dim] / max(earlier[dim], 1)))
    if longest is None:
        return BatchSize(text, bool(grown), [], None)
    samples = []
    for row in longest.rows[:_MOST_NAMED]:
        where = f"row {row}, dataset index {field.indices[row]}," if field.indices else f"row {row}"
        samples.append(f"{where} has the full length of {longest.length:,}; {longest.others} others are padded to it")
    indices = [field.indices[row] for row in longest.rows] if field.indices else None
    return BatchSize(text, bool(grown), samples, indices)


def _longest_in(field: BatchTensor, dim: int) -> _Longest | None:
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
            return _Longest(full, batch.shape[dim], count - len(full))
    return None


def _is_constant(values: Tensor) -> bool:
    return bool(values.amin() == values.amax())
