"""A tensor's version, and what is behind a sharded, sparse or wrapped one."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

VALIDATIONS = ("__init__", "_validate_sample")
"""The methods of `Distribution` itself that only check values, and raise ValueError."""


def version(tensor: Tensor) -> int:
    """A number that grows with each declared in-place write."""
    return 0 if tensor.is_inference() else tensor._version


def version_kept(tensor: Tensor) -> AbstractContextManager[None]:
    """Make a block at whose end `tensor` has the version that it has now."""
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def coo_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse COO tensor, coalesced or not."""
    return tensor._values()


def is_sharded(value: object) -> bool:
    """Whether this is a DTensor. It does not import them, which takes a second."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def untransformed(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func.grad` and `vmap`. Under `vmap` it holds all the samples."""
    while _is_transformed(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def base_of(tensor: Any) -> Tensor | None:
    """The tensor of which this one is a view."""
    return getattr(tensor, "_base", None)


def is_zero(tensor: Tensor) -> bool:
    """Whether this is autograd's tensor of zeros, which claims memory and has none: reading it is a segfault."""
    return tensor._is_zerotensor()


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass that holds its data in other tensors."""
    return _python_dispatch.is_traceable_wrapper_subclass(tensor)


def inner_tensors(wrapper: Any) -> list[Any]:
    """What a wrapper subclass holds its data in."""
    names, _ = wrapper.__tensor_flatten__()
    return [getattr(wrapper, name) for name in names]


def is_freed(tensor: Tensor) -> bool:
    """Whether a strided tensor has no memory behind it, as FSDP's gathered parameters have between steps."""
    return not tensor.data_ptr()
