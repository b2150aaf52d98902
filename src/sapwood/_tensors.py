"""The dense values behind any tensor: sparse, nested, sharded, or inside a transform of `torch.func`."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _torch

_PACKED: weakref.WeakKeyDictionary[Any, set[range]] = weakref.WeakKeyDictionary()
"""By storage: the bytes that hold packed weights."""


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
    """`dense_values`, if they are numbers that can be non-finite. Integers are not, and nor are packed weights."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = dense_values(tensor)
    if values is None:
        return None
    if getattr(tensor, "quant_state", None) is not None and not tensor.requires_grad:
        note_packed(values)
    return None if is_packed(values) else values


def note_packed(values: Tensor) -> None:
    """Remember that the memory of `values` holds packed bits, for as long as that memory lives.

    bitsandbytes keeps two 4-bit weights in a byte. With `bnb_4bit_quant_storage` it declares them as bfloat16, float16
    or float32, and some then have the bits of a NaN. Only the parameter has a `quant_state`, and its views do not.
    """
    _PACKED.setdefault(values.untyped_storage(), set()).add(_extent(values))


def is_packed(values: Tensor) -> bool:
    """Whether a strided tensor lies within memory that is known to hold packed bits."""
    if not _PACKED:
        return False
    own = _extent(values)
    extents = _PACKED.get(values.untyped_storage(), ())
    return any(extent.start <= own.start and own.stop <= extent.stop for extent in extents)


def _extent(values: Tensor) -> range:
    """The bytes of its storage that a tensor spans. In FSDP's flat parameter, other weights lie beside them."""
    first = int(values.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    return range(first * values.element_size(), (last + 1) * values.element_size())


def computable(values: Tensor) -> Tensor:
    """`values` in a type that has arithmetic, which float8 lacks."""
    return values.to(torch.bfloat16) if values.dtype.itemsize == 1 else values
