"""Batches that come twice, as they do when each DataLoader worker reads the same stream or has the same seed."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sapwood._observe.calls import Call
from sapwood.checks import stack
from sapwood.checks.marks import Marks, inputs
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run


class RepeatedData(Check):
    """Looks at tensors that no operator made, when they are first read. A batch that is used again is not read anew.

    A field is told by where it is read and by its shape. Workers take turns, so their copies come in a row: a, a, b, b.
    """

    kind = "repeated-data"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._known = Marks[bool]()
        self._digests: dict[tuple[Any, ...], list[int | None]] = {}
        self._reads = Counter[tuple[Any, ...]]()

    def after(self, call: Call, result: Any) -> None:
        site = call.site
        if site.op == "set":  # how a tensor arrives from a worker
            return
        if site.phase == "forward" and site.op != "lift_fresh":
            for tensor in inputs(call):
                if (
                    tensor.ndim
                    and not tensor.requires_grad
                    and tensor.layout is torch.strided
                    and not self._known.get(tensor)
                ):
                    self._known.set(tensor, True)
                    self._read(tensor)
        if not call.schema.is_view or site.op == "lift_fresh":
            self._known.set(result, True)

    def _read(self, tensor: Tensor) -> None:
        if self.run.updates < 200 and not tensor.is_meta and not tensor.is_nested and not tensor.is_quantized:
            field = stack.here(), tensor.shape[:1], tensor.ndim, tensor.dtype
            self._reads[field, self.run.backwards] += 1
            self._digests.setdefault((*field, self._reads[field, self.run.backwards]), []).append(_digest(tensor))

    def problems(self) -> Iterator[Problem]:
        fields = {field: digests for field, digests in self._digests.items() if len(digests) >= 4}
        if not fields:
            raise NotMade("no batches came from DataLoader workers, or from before the check")
        for (place, (rows,), *_), digests in fields.items():
            runs = [len(list(run)) for digest, run in itertools.groupby(digests) if digest is not None]
            if len(runs) >= 2 and min(runs[1:-1] or runs) >= 2 and sum(runs) > len(digests) / 2:
                message = f"A field of {rows} rows came {max(runs)} times in a row with the same values, in separate "
                message += f"tensors: {len(digests)} batches held {len(set(digests))} different ones."
                fix = "Give each DataLoader worker its own part of the data and its own seed, from get_worker_info()."
                yield self.problem(None, place, message, fix)


def _digest(tensor: Tensor) -> int | None:
    """None for values so plain, such as masks, positions or sorted labels, that they may well repeat."""
    rows = tensor[:64]
    values = rows.reshape(len(rows), rows[:1].numel())
    values = values[:, :: max(1, values.shape[1] // 509)].cpu().real.double()
    varied = len(values.unique()) >= 4 and (len(values) == 1 or (values != values[0]).any())
    return hash(values.numpy().tobytes()) if varied else None
