"""The losses that the backward passes of one step began from."""

from typing import Any

import torch
from torch import Tensor

from sapwood import _torch
from sapwood.guard.step.results import Items

_MOST = 256
"""More losses than this are added up, so that a loop which never updates does not collect them for ever."""


class Losses:
    """Keeps them on their device until they are read with the gradients.

    It keeps copies, since the next run of a CUDA graph overwrites that graph's outputs. With `keeps_originals` it keeps
    the tensors themselves, which a live trace knows by their memory.
    """

    def __init__(self, *, keeps_originals: bool) -> None:
        self._keeps_originals = keeps_originals
        self.unread: list[Tensor] = []
        """Those that no update has used up."""
        self.largest: float | None = None
        """The largest size among those that have been read."""
        self._latest: tuple[Tensor, int] | None = None
        self._latest_value: float | None = None

    def add(self, losses: list[Tensor]) -> None:
        for loss in losses:
            original = loss.detach()
            self.unread.append(original if self._keeps_originals else original.clone())
            self._latest, self._latest_value = (original, _torch.version(original)), None
        if len(self.unread) > _MOST:
            device = self.unread[0].device
            self.unread = [torch.stack([_torch.local(t).reshape(()).float().to(device) for t in self.unread]).sum()]
            self._latest = None

    def note_values(self, values: list[float]) -> None:
        """Take in what a reading of `unread` has given."""
        self.largest = max(map(abs, values))
        self._latest_value = values[-1]

    def drop(self) -> None:
        self.unread = []

    def with_known_values(self, items: Items) -> Items:
        """Put its number in the place of the latest loss, wherever a step's result holds that.

        That spares a second wait for the device in a step that returns its loss.
        """
        if self._latest_value is None:
            return items
        return [(name, self._value_of(leaf)) for name, leaf in items]

    def _value_of(self, leaf: Any) -> Any:
        if self._latest is None or type(leaf) is not Tensor:
            return leaf
        loss, version = self._latest
        if type(loss) is not Tensor or leaf.layout is not torch.strided or leaf.numel() != 1:
            return leaf
        is_same = leaf.untyped_storage() is loss.untyped_storage() and leaf.storage_offset() == loss.storage_offset()
        return self._latest_value if is_same and _torch.version(leaf) == version else leaf
