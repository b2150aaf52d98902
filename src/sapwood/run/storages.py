"""Tensors as they should be stored: `torch.save` writes the whole storage behind each, however little is in view."""

from collections import defaultdict

import torch


def settle(tensors: list[torch.Tensor], copy: bool) -> None:
    """Point each of `tensors`, aliases that the caller made, at memory that is worth storing.

    Views that together cover most of a storage go on sharing it. Otherwise each gets its own, and equal views stay
    tied. With `copy`, all of that memory is new and on the CPU.
    """
    sharers = defaultdict(list)
    for tensor in tensors:
        storage = tensor.untyped_storage()
        sharers[tensor.device, storage.data_ptr()].append(tensor)
    for group in sharers.values():
        views = defaultdict(list)
        for tensor in group:
            views[tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()].append(tensor)
        storage, dtype = group[0].untyped_storage(), group[0].dtype
        # torch.save refuses one storage under two dtypes.
        alike = all(t.dtype == dtype and t.untyped_storage().nbytes() == storage.nbytes() for t in group)
        in_view = sum(min(tied[0].numel(), _span(tied[0])) for tied in views.values()) * dtype.itemsize
        if not alike or in_view < 0.9 * storage.nbytes():
            for tied in views.values():
                own = _compact(tied[0], torch.device("cpu") if copy else tied[0].device)
                for tensor in tied:
                    tensor.data = own
        elif copy:
            own_storage = _copied(storage)
            for tensor in group:
                blank = torch.empty(0, dtype=dtype, device="cpu")
                tensor.data = blank.set_(own_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _span(tensor: torch.Tensor) -> int:
    """How many elements of the storage lie from the first in view to the last."""
    return tensor.numel() and 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _compact(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.detach()
    if _span(tensor) < tensor.numel():  # expanded or overlapping: a plain copy would be the larger
        return tensor.as_strided([_span(tensor)], [1]).to(device, copy=True).as_strided(tensor.shape, tensor.stride())
    return tensor.to(device, copy=True)


def _copied(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return source.to("cpu", copy=True).untyped_storage()
