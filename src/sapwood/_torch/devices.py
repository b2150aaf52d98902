"""Which devices are here, and the kernels that work on many tensors at once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache
def accelerator() -> torch.device | None:
    """The kind of accelerator that torch was built for, whether this machine has one or not."""
    try:
        return torch.accelerator.current_accelerator()
    except RuntimeError:  # how torch 2.6 says that there is none
        return None


def is_capturing() -> bool:
    """Tell whether a CUDA graph is being captured. A wait for the device is then an error, and no kernel runs."""
    module = accelerators_module()
    if not hasattr(module, "is_current_stream_capturing"):
        return False
    if hasattr(module, "is_initialized") and not module.is_initialized():  # asking sooner would initialise CUDA
        return False
    return bool(module.is_current_stream_capturing())


@functools.cache
def accelerators_module() -> Any:
    """Give `torch.cuda` or its like, or None for a build that has only the CPU."""
    kind = torch._C._get_accelerator().type
    return None if kind == "cpu" else getattr(torch, kind, None)


def has_device(name: str) -> bool:
    """Whether this machine has the device of this name, which may be of a kind that this torch has never heard of."""
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        return False
    return bool(module.is_available() and (device.index or 0) < module.device_count())


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. On the CPU, torch says so only in the words of a RuntimeError."""
    words = ("can't allocate memory", "not enough memory", "out of memory", "allocation failed", "std::bad_alloc")
    said = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def norms(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The L2 norm of each tensor, in float32 or wider. For tensors of one device and type it is one kernel."""
    narrow = tensors[0].dtype.itemsize < 4
    return torch._foreach_norm(tuple(tensors), 2, dtype=torch.float32 if narrow else None)


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each tensor, outside the graph. On an accelerator it is one kernel for all of one type."""
    with torch.no_grad():
        groups: dict[Any, list[Tensor]] = {}
        copies = {}
        for tensor in tensors:
            if tensor.is_cpu or type(tensor) is not Tensor or tensor.layout is not torch.strided:
                copies[id(tensor)] = tensor.clone()
            else:
                copies[id(tensor)] = torch.empty_like(tensor)
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        for group in groups.values():
            torch._foreach_copy_([copies[id(tensor)] for tensor in group], group)
    return [copies[id(tensor)] for tensor in tensors]
