"""The dense values behind any tensor: sparse, nested or sharded."""

import torch
from torch import Tensor, nn

from sapwood import _torch


def dense_values(tensor: Tensor) -> Tensor | None:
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


def floating_values(tensor: Tensor) -> Tensor | None:
    """`dense_values`, if its values are of a type that can be non-finite."""
    return dense_values(tensor) if tensor.is_floating_point() or tensor.is_complex() else None


def computable(values: Tensor) -> Tensor:
    """`values` in a type that has arithmetic, which float8 lacks."""
    return values.to(torch.bfloat16) if values.dtype.itemsize == 1 else values
