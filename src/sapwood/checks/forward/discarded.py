"""Statements such as `scores.masked_fill(mask, -1e9)`, which look as if they changed a tensor, and do not."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from sapwood._observe.calls import Call
from sapwood._observe.sites import Site
from sapwood.checks.evidence import bytecode, stack
from sapwood.checks.evidence.marks import inputs, storage
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Check, Run

_DRAWS = ("normal", "bernoulli", "random", "uniform")
"""A script may drop one to keep its generator in step (test_statements_that_are_run_for_their_effect)."""


class _Result(NamedTuple):
    site: Site
    module: nn.Module | None
    memory: "weakref.ref[Any]"


class ResultDiscarded(Check):
    """Notes the result of a call that is a whole statement. It is lost if its memory is gone at the next operator."""

    kind = "result-discarded"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._latest: _Result | None = None
        self._lost = defaultdict[tuple[Site, nn.Module | None], set[int]](set)

    def after(self, call: Call, result: Any) -> None:
        latest, self._latest = self._latest, None
        if latest is not None and latest.memory() is None:
            self._lost[latest.site, latest.module].add(self.run.updates)
        if not isinstance(result, Tensor) or not _could_be_in_place(call):
            return
        frame = stack.direct_caller()  # a module may be called for its hooks or its statistics
        if frame is not None and bytecode.drops_result(frame) and (memory := storage(result)) is not None:
            self._latest = _Result(call.site, self.module, weakref.ref(memory))

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        for (site, module), updates in self._lost.items():
            if len(updates) >= ENOUGH:  # and so it is no warm-up
                message = f"{site.op} returns a new tensor and does not change its input. The result was never used."
                yield self.problem(module, site, message, f"Assign the result, or call {site.op}_ to work in place.")


def _could_be_in_place(call: Call) -> bool:
    """Tell whether the script's own code has called an out-of-place operator that has an in-place twin."""
    site = call.site
    if site.phase != "forward" or call.schema.written or call.schema.is_view or site.op in _DRAWS:
        return False
    return hasattr(Tensor, f"{site.op}_") and bool(inputs(call)) and "-packages" not in (site.file or "")
