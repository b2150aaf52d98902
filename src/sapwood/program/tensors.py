"""A tensor as a variable."""

import functools

import torch
from torch import Tensor

from sapwood.program.record import Variable, attribute


def described(tensor: Tensor) -> Variable:
    """The kind, dtype and shape of a real or fake tensor, without a name."""
    shape = None if tensor.is_nested else tuple([size if type(size) is int else str(size) for size in tensor.size()])
    return _variable(tensor.layout, tensor.dtype, shape)


@functools.lru_cache(1024)
def _variable(layout: torch.layout, dtype: torch.dtype, shape: tuple[int | str, ...] | None) -> Variable:
    kind = "nested" if shape is None else "dense" if layout == torch.strided else attribute(layout).strip("_")
    return Variable("", kind, attribute(dtype), shape)
