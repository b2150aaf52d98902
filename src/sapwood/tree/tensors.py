"""Moving the tensors of a tree, and lining up their shapes."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import PackedSequence

from sapwood.tree.maps import map_once
from sapwood.tree.paths import kind, replace

T = TypeVar("T")
Array = TypeVar("Array", torch.Tensor, NDArray[Any])
Shaped = Sequence[int] | torch.Tensor | NDArray[Any]

_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float", torch.float64: "double"}
"""Unlike `Module.to`, these methods leave complex parameters alone."""


def to_device(
    tree: T,
    device: torch.device | str | int | None = None,
    *,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> T:
    """`tree` with its tensors on `device`, and the floating ones in `dtype`.

    A module is moved and cast in place. Any other leaf with a `to` method is asked to move, but not to cast.

    >>> to_device({"x": torch.ones(1), "y": torch.tensor([3]), "id": "cat"}, "cpu", dtype=torch.float16)
    {'x': tensor([1.], dtype=torch.float16), 'y': tensor([3]), 'id': 'cat'}
    """
    if isinstance(device, torch.dtype):
        raise TypeError(f"expected a device, found {device}; write dtype={device}")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"expected a dtype such as torch.float16, found {dtype!r}")
    target = None if device is None else torch.device(device)
    to_cpu = target is not None and target.type == "cpu"
    moved: dict[int, Any] = {}
    originals = []  # a container may make its children as it is read, and a freed tensor's id is used again

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return move_object(leaf) if callable(getattr(type(leaf), "to", None)) else leaf
        cast_to = dtype if dtype is not None and leaf.is_floating_point() else None
        if to_cpu and cast_to is None and leaf.is_cpu:
            return leaf
        if (result := moved.get(key := id(leaf))) is None:
            # torch takes time over each argument that it is given.
            result = moved[key] = leaf.to(target, cast_to, non_blocking) if cast_to or non_blocking else leaf.to(target)
            originals.append(leaf)
        return result

    def move_object(leaf: Any) -> Any:
        if id(leaf) not in moved:
            originals.append(leaf)
            packed = isinstance(leaf, PackedSequence)
            moved[id(leaf)] = _move_packed(leaf, move) if packed else _move_itself(leaf, target, dtype, non_blocking)
        return moved[id(leaf)]

    return cast(T, map_once(move, tree, closed=PackedSequence, sort=False))


def _move_itself(leaf: Any, device: torch.device | None, dtype: torch.dtype | None, non_blocking: bool) -> Any:
    if device is not None and not isinstance(leaf, np.ndarray):  # the `to` of an array with units converts them
        options = {"non_blocking": True} if non_blocking and _takes(leaf.to, "non_blocking") else {}
        result = leaf.to(device, **options)
        leaf = leaf if result is None else result
    if dtype is not None and isinstance(leaf, torch.nn.Module):
        return getattr(leaf, _CASTS[dtype])() if dtype in _CASTS else leaf.to(dtype)
    return leaf


def _takes(method: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(method).bind_partial(**{keyword: None})
    except (TypeError, ValueError):
        return False
    return True


def _move_packed(packed: PackedSequence, move: Callable[[Any], Any]) -> Any:
    """torch reads `batch_sizes` on the CPU, wherever the data is."""
    for field in ("data", "sorted_indices", "unsorted_indices"):
        packed = replace(packed, move(getattr(packed, field)), field)
    return packed


def unsqueeze_right(tensor: Array, shape_or_tensor: Shaped) -> Array:
    """A view of `tensor` with trailing dimensions of size one, up to the rank of the target.

    >>> unsqueeze_right(torch.ones(2), (2, 3, 4)).shape
    torch.Size([2, 1, 1])
    """
    if not isinstance(tensor, torch.Tensor | np.ndarray | np.generic):
        raise TypeError(f"expected a tensor or a NumPy array, found {kind(type(tensor))}")
    shape: tuple[int, ...] = _shape(shape_or_tensor)
    if tensor.ndim > len(shape):
        raise ValueError(
            f"cannot line up shape {tuple(tensor.shape)} with {shape}: "
            f"expected at most {len(shape)} dimensions, found {tensor.ndim}"
        )
    return cast(Array, cast(Any, tensor)[(..., *[None] * (len(shape) - tensor.ndim))])


def expand_right(tensor: Array, shape_or_tensor: Shaped) -> Array:
    """A view of `tensor` with the target's shape, broadcast with the leading dimensions lined up.

    >>> expand_right(torch.ones(2, 1), (2, 3, 4)).shape
    torch.Size([2, 3, 4])
    """
    lined_up, shape = unsqueeze_right(tensor, shape_or_tensor), _shape(shape_or_tensor)
    for dim, (size, wanted) in enumerate(zip(lined_up.shape, shape, strict=True)):
        if size != wanted and size != 1:
            raise ValueError(
                f"cannot expand shape {tuple(tensor.shape)} to {shape}: "
                f"expected size {wanted} or 1 in dimension {dim}, found {size}"
            )
    return lined_up.expand(shape) if isinstance(lined_up, torch.Tensor) else np.broadcast_to(lined_up, shape)


def _shape(target: Any) -> tuple[int, ...]:
    shape = getattr(target, "shape", target)
    if not isinstance(shape, Sequence) or not all(hasattr(size, "__index__") for size in shape):
        raise TypeError(f"expected a shape or a tensor as the target, found {target!r}")
    return tuple(shape)
