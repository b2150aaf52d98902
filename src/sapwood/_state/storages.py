"""Tensors as they should be stored: `torch.save` writes the whole storage behind each, however little is in view."""

from collections import defaultdict

import torch


class Staging:
    """CPU memory for copies, used again at each round: new memory costs several times as much as the copy itself."""

    def __init__(self) -> None:
        self._free: dict[int, list[torch.Tensor]] = {}
        self._used: dict[int, list[torch.Tensor]] = {}

    def recycle(self) -> None:
        """Start a new round. The copies of the last one will be written over."""
        self._free, self._used = self._used, {}

    def copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        size = storage.nbytes()
        with torch.inference_mode(False):
            free = self._free.get(size)
            own = free.pop() if free else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._used.setdefault(size, []).append(own)
        return own.copy_(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)).untyped_storage()


def settle(tensors: list[torch.Tensor], staging: Staging | None) -> None:
    """Point each of `tensors`, aliases that the caller made, at memory that is worth storing.

    Views that together cover most of a storage go on sharing it. Otherwise each gets its own, and equal views stay
    tied. With `staging`, all of that memory is a copy on the CPU.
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
                own = _compact(tied[0], torch.device("cpu") if staging else tied[0].device)
                for tensor in tied:
                    _point(tensor, own)
        elif staging:
            own_storage = staging.copy(storage)
            for tensor in group:
                blank = torch.empty(0, dtype=dtype, device="cpu")
                _point(tensor, blank.set_(own_storage, tensor.storage_offset(), tensor.shape, tensor.stride()))


def _point(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.device == values.device:
        tensor.data = values
    else:  # only torch's built-in devices can take the `data` of another
        moved = torch.nn.Parameter(values, False) if isinstance(tensor, torch.nn.Parameter) else values.detach()
        torch.utils.swap_tensors(tensor, moved.requires_grad_(tensor.requires_grad))


def _span(tensor: torch.Tensor) -> int:
    """How many elements of the storage lie from the first in view to the last."""
    return tensor.numel() and 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _compact(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.detach()
    if _span(tensor) < tensor.numel():  # expanded or overlapping: a plain copy would be the larger
        return tensor.as_strided([_span(tensor)], [1]).to(device, copy=True).as_strided(tensor.shape, tensor.stride())
    return tensor.to(device, copy=True)
