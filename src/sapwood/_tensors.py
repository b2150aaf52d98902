"""The dense values behind any tensor: sparse, nested, sharded, or inside a transform of `torch.func`."""

import torch
from torch import Tensor, nn

from sapwood import _torch


def unwrapped(tensor: Tensor) -> Tensor:
    """What this rank holds of `tensor`, outside any transform. Gathering would wait for ranks that may never call."""
    return _torch.local(_torch.untransformed(tensor))


def stored_values(tensor: Tensor) -> Tensor:
    """The values that `tensor` stores on this rank, in a strided tensor. Those of a sparse one are not coalesced."""
    tensor = unwrapped(tensor)
    if tensor.layout is torch.strided and not tensor.is_nested:
        return tensor
    if tensor.layout is torch.sparse_coo:
        values = _torch.coo_values(tensor)
    else:
        values = tensor.to_dense() if tensor.is_mkldnn else tensor.detach().values()
    return _torch.untransformed(values)  # inside a transform, each result is wrapped again


def dense_values(tensor: Tensor) -> Tensor | None:
    """`stored_values`, or None if `tensor` has no values in memory of its own."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    tensor = stored_values(tensor)
    if _torch.is_wrapper(tensor) or _torch.is_zero(tensor):  # quantised weights are a wrapper
        return None
    return tensor if tensor.numel() and tensor.untyped_storage().nbytes() else None  # FSDP frees storages


def floating_values(tensor: Tensor) -> Tensor | None:
    """`dense_values`, if its values are of a type that can be non-finite."""
    return dense_values(tensor) if tensor.is_floating_point() or tensor.is_complex() else None


def computable(values: Tensor) -> Tensor:
    """`values` in a type that has arithmetic, which float8 lacks."""
    return values.to(torch.bfloat16) if values.dtype.itemsize == 1 else values
