"""Finds the rows into which the loop itself has written a NaN or Inf, as in `x[2] = nan`.

Whichever samples such a step is replayed on, it fails. So the rows are read from the batch as the step left it, and
from what the model was given.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _torch, tree
from sapwood._finite import exact
from sapwood.guard.blame.taint import Rows
from sapwood.guard.replay.replayer import Replayer
from sapwood.guard.samples.batch import RowBatch


def written_rows(replayer: Replayer, batch: RowBatch) -> list[int]:
    """Give the rows that became non-finite in a tensor whose other rows are still those of an argument."""
    originals = _with_rows(batch.arguments, batch.size)
    found: list[int] = []

    def look_at(values: Any) -> None:
        for tensor in _with_rows(values, batch.size):
            for original in originals:
                if not found:
                    found.extend(_spoilt_rows(tensor, original))

    def see(module: nn.Module, args: tuple[Any, ...]) -> None:
        with _torch.unwatched():
            look_at(args)

    arguments = replayer.arguments(batch.arguments)
    with replayer.run(arguments=arguments, around=_hooked(replayer, see)):
        look_at(arguments)
    return found


@contextlib.contextmanager
def _hooked(replayer: Replayer, hook: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for model in replayer.training.models:
            if not isinstance(model, torch.jit.ScriptModule):
                stack.enter_context(model.register_forward_pre_hook(hook))
        yield


def _with_rows(values: Any, size: int) -> list[Tensor]:
    tensors = [leaf.detach() for leaf in tree.leaves(values) if type(leaf) is Tensor and leaf.is_floating_point()]
    return [
        each for each in tensors if each.layout is torch.strided and not each.is_nested and each.shape[:1] == (size,)
    ]


def _spoilt_rows(tensor: Tensor, original: Tensor) -> list[int]:
    if tensor.shape != original.shape:
        return []
    original = original.to(tensor.device, tensor.dtype)
    is_new = exact.non_finite(tensor) & ~exact.non_finite(original)
    rows = Rows.of(is_new.contiguous())
    if rows is None or len(rows.bad) == rows.size or not bool(((tensor == original) | is_new).all()):
        return []
    return rows.bad
