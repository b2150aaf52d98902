"""The values of any tensor or array, read as small NumPy chunks so that nothing large is ever copied."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sapwood._tensors import stored_values, unwrapped

Chunk = NDArray[Any]

CHUNK = 1 << 17
"""The most values in a chunk: few enough to stay in the processor's cache."""


@dataclass(frozen=True)
class Values:
    """A tensor's description, the dense `parts` that hold its values, and the `zeros` that a sparse one leaves out."""

    shape: tuple[int, ...]
    dtype: Any
    device: torch.device
    numel: int
    parts: tuple[Any, ...] = ()
    zeros: int = 0

    def chunks(self) -> Iterator[Chunk]:
        """Every stored value once, in no set order. No chunk is empty, and none may be written to."""
        for part in self.parts:
            for block in _blocks(_in_memory_order(part)):
                if (chunk := _to_numpy(block)).size:
                    yield chunk


def values_of(tensor: Any) -> Values:
    if isinstance(tensor, torch.Tensor):
        return _of_tensor(tensor)
    array = np.asanyarray(tensor) if isinstance(tensor, np.ndarray | np.generic | int | float | complex) else None
    if array is None or not (array.dtype.kind in "biufc" or np.can_cast(array.dtype, np.float32)):
        found = type(tensor).__name__ if array is None else f"an array of {array.dtype}"
        raise TypeError(f"expected a tensor or a NumPy array of numbers, found {found}; sapwood.show takes any tree")
    part = array if type(array) is np.ndarray or not hasattr(array, "compressed") else array.compressed()
    return Values(array.shape, array.dtype, torch.device("cpu"), array.size, (np.asarray(part),))


def _of_tensor(tensor: torch.Tensor) -> Values:
    if torch.nn.parameter.is_lazy(tensor):
        return Values((0,), tensor.dtype, tensor.device, 0)
    tensor = unwrapped(tensor.detach())
    dtype, device, numel = tensor.dtype, tensor.device, tensor.numel()
    if tensor.is_nested:
        rows = tensor.unbind()
        sizes = (set(sizes) for sizes in zip(*(row.shape for row in rows), strict=True))
        return Values(
            (len(rows), *(size.pop() if len(size) == 1 else -1 for size in sizes)), dtype, device, numel, rows
        )
    shape = tuple(tensor.shape)
    if tensor.is_meta or (tensor.layout is torch.strided and tensor.untyped_storage().device.type == "meta"):
        return Values(shape, dtype, device, numel)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    part = stored_values(tensor.coalesce() if tensor.is_sparse else tensor)
    return Values(shape, dtype, device, numel, (part,), zeros=numel - part.numel())


def _in_memory_order(part: Any) -> Any:
    if part.ndim < 2:
        return part
    strides = part.stride() if isinstance(part, torch.Tensor) else part.strides
    order = sorted(range(part.ndim), key=lambda dim: -abs(strides[dim]))
    return part.permute(order) if isinstance(part, torch.Tensor) else part.transpose(order)


def _blocks(part: Any) -> Iterator[Any]:
    """Views of at most CHUNK values that cover `part`."""
    size = math.prod(part.shape)
    if size <= CHUNK:
        yield part
    elif rows := CHUNK // (size // len(part)):
        yield from (part[start : start + rows] for start in range(0, len(part), rows))
    else:
        for index in range(len(part)):
            yield from _blocks(part[index])


def _to_numpy(piece: Any) -> Chunk:
    """`piece` as a flat array of integers, float32, float64 or complex128."""
    if isinstance(piece, torch.Tensor):
        try:
            if piece.is_complex():
                piece = piece.to(torch.complex128)
            elif piece.is_floating_point() and piece.itemsize < 4:
                piece = piece.float()
            # Unlike `piece.numpy()`, this works inside `torch.func.grad`.
            piece = np.from_dlpack(unwrapped(piece.cpu().resolve_conj().resolve_neg()))
        except (BufferError, RuntimeError, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise TypeError(f"cannot read the values of this {piece.dtype} tensor: {reason}") from error
    kind = piece.dtype.kind
    if kind in "iu":
        dtype = piece.dtype.newbyteorder("=")
    else:
        dtype = {"b": np.uint8, "c": np.complex128}.get(kind, np.float32 if piece.itemsize <= 4 else np.float64)
    chunk: Chunk = piece.astype(dtype, copy=False).ravel()
    return chunk
