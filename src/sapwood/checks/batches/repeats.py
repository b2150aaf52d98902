"""Batches that come twice, as they do when each DataLoader worker reads the same stream or has the same seed."""

import itertools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sapwood._observe.calls import Call
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import users_frame
from sapwood._text import counted
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import Marks, inputs, sampled_rows
from sapwood.checks.problem import Problem
from sapwood.checks.run import BackwardPass, Check, NotMade, Run

_MOST_FIELDS = 16


class RepeatedData(Check):
    """Looks at tensors that no operator made, when they are first read. A batch that is used again is not read anew.

    A field is told by where it is read and by its shape. Workers take turns, so their copies come in a row: a, a, b, b.
    """

    kind = "repeated-data"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._known = Marks[bool]()
        self._digests = defaultdict[tuple[Any, ...], list[int | None]](list)
        self._reads = Counter[tuple[Any, ...]]()

    def after(self, call: Call, result: Any) -> None:
        site = call.site
        if site.op == "set":  # how a tensor arrives from a worker
            return
        if site.phase == "forward" and site.op != "lift_fresh":
            for tensor in inputs(call):
                self._read(tensor)
        if not call.schema.is_view or site.op == "lift_fresh":
            self._known.set(result, True)

    def before_backward(self, backward: BackwardPass) -> None:
        """A field that only tells what the dataset drew, such as an angle, is read by no operator."""
        frame = users_frame(sys._getframe())
        for batch in variables_of(frame).values() if frame else ():
            if type(batch) is dict and len(batch) <= _MOST_FIELDS:
                for value in batch.values():
                    self._read(value)

    def _read(self, tensor: Any) -> None:
        if not isinstance(tensor, Tensor) or not tensor.ndim or tensor.requires_grad or self._known.get(tensor):
            return
        self._known.set(tensor, True)
        if (values := sampled_rows(tensor)).numel():
            field = stack.here(), len(tensor), tensor.ndim, tensor.dtype
            self._reads[field, self.run.backwards] += 1
            self._digests[*field, self._reads[field, self.run.backwards]].append(_digest(values))

    def problems(self) -> Iterator[Problem]:
        fields = {field: digests for field, digests in self._digests.items() if len(digests) >= 4}
        if not fields:
            raise NotMade("no batches came from DataLoader workers, or from before the check")
        for (place, rows, *_), digests in fields.items():
            runs = [len(list(run)) for digest, run in itertools.groupby(digests) if digest is not None]
            times = math.gcd(*runs[:-1])
            is_regular = times >= 2 and runs[-1] <= times and (len(runs) > 2 or times <= 4)
            if is_regular and sum(runs) > len(digests) / 2:
                message = f"A field of {counted(rows, 'row')} came {times} times in a row with the same values, in "
                message += f"separate tensors: {len(digests)} batches held {len(set(digests))} different ones."
                fix = "Give each DataLoader worker its own part of the data and its own seed, from get_worker_info()."
                yield self.problem(None, place, message, fix)


def _digest(values: Tensor) -> int | None:
    """None for values so plain, such as masks, positions or sorted labels, that they may well repeat."""
    varied = len(values.unique()) >= 4 if len(values) == 1 else (values != values[0]).any()
    return hash(values.numpy().tobytes()) if varied else None  # test_batches_of_one_class_each
