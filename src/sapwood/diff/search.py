"""Looks for the first step that rounding does not explain, and makes sure of it before it counts."""

from typing import Any

from sapwood.diff.command import DiffError
from sapwood.diff.compare import causes, graphs, steps
from sapwood.diff.compare.causes import Traced
from sapwood.diff.compare.graphs import Graph
from sapwood.diff.compare.limits import MARGIN, SIDES, Side, Yardstick
from sapwood.diff.compare.steps import CLEAR, Parting, Scan, Stretch
from sapwood.diff.records import FLOAT32_ROUNDING
from sapwood.diff.runs import Run
from sapwood.diff.sides import Script

_MOST_RESTARTS = 3
_MOST_NOISE = 0.03
"""No value's noise counts for more, or an unrelated value would agree with it."""


class Search:
    """Compares the steps from `first` up to `end` by their sketches. The result is in the public attributes."""

    def __init__(self, scripts: dict[Side, Script], first: int, end: int, rounding: float) -> None:
        self._scripts, self._first, self._end, self._rounding = scripts, first, end, rounding
        self._runs = {side: script.sketch(first, end) for side, script in scripts.items()}
        # A twin of the unbroken side could write a shaken checkpoint, which the resumed side would then read.
        self._original = min(scripts.values(), key=lambda script: (not script.repeats, script.offset))
        self._shake_from, self._shake_by = first, rounding
        self._restarts = 0
        self._allows_tentative = True
        self._earlier: list[Stretch] = []
        self._twins = [self._twin(1)]
        self.traced: Traced | None = None
        self.why_unknown: str | None = None
        """What has made the later steps incomparable, if that is known."""
        self.scan = self._scan_with_restarts()
        self._confirm()

    def _shaking(self, direction: int) -> dict[str, Any]:
        start = self._original.offset + self._shake_from
        return {"shake": direction, "shake_from": start, "shake_by": self._shake_by}

    def _twin(self, direction: int) -> Run:
        return self._original.run(self._end, "with noise", self._first, **self._shaking(direction))

    def _scan(self, runs: dict[Side, Run]) -> Scan:
        a, b = (self._scripts[side].steps(runs[side], self._first) for side in SIDES)
        twins = [self._original.steps(twin, self._first) for twin in self._twins]
        yardstick = Yardstick(
            side=self._original.side,
            side_repeats=self._original.repeats,
            rounding=self._rounding,
            start=self._shake_from,
            can_restart=self._original.repeats and self._restarts < _MOST_RESTARTS,
            allows_tentative=self._allows_tentative,
        )
        return steps.scan(a, b, twins, self._first, yardstick, self._earlier)

    def _scan_with_restarts(self) -> Scan:
        """Scan the steps. At each leap, go on with new twins, which are shaken by more than the sides have drifted."""
        while (scan := self._scan(self._runs)).leap is not None:
            self._restarts += 1
            self._earlier, self._shake_from = scan.stretches, scan.leap.number
            self._shake_by = max(self._rounding, MARGIN * scan.leap.drift)
            self._twins = [self._twin(direction) for direction in (1, -1)[: len(self._twins)]]
        return scan

    def _confirm(self) -> None:
        """Trace the step. Unless that shows the cause, ask a second twin, since one may be quiet by chance."""
        parting = self.scan.parting
        if parting is None or (parting.setting is not None and not parting.over("gradient")):
            return
        if self._is_after_a_skip(parting):
            self.scan.parting = None
            return
        self.traced = self._trace(parting)
        # In a later step, what a trace shows may also be the drift of the steps before.
        is_clear = parting.number == self._first and any(gap.excess > CLEAR for gap in parting.gaps)
        if parting.over("before") or (self._has_forward_cause() and is_clear):
            return
        self._allows_tentative = self._has_forward_cause()
        self._twins.append(self._twin(-1))
        self.scan = self._scan_with_restarts()
        if self.scan.parting is not None and self.scan.parting.number != parting.number:
            self.traced = self._trace(self.scan.parting)
        if self.scan.parting is not None and self._is_chance(self.scan.parting):
            self.scan.parting = None

    def _is_after_a_skip(self, parting: Parting) -> bool:
        """Tell whether only one side's scaler has skipped an update, as it does by design when float16 overflows."""
        skips = {"a": parting.a.skipped_updates, "b": parting.b.skipped_updates}
        if skips["a"] == skips["b"] or self._rounding == FLOAT32_ROUNDING:
            return False
        side = max(skips, key=skips.__getitem__)
        self.why_unknown = f"{side}'s GradScaler has skipped an update, so the runs are at other batches"
        return True

    def _has_forward_cause(self) -> bool:
        cause = None if self.traced is None else self.traced.cause
        return cause is not None and cause.flip is None and not cause.leading.first.value.follows_backward

    def _is_chance(self, parting: Parting) -> bool:
        """Tell whether a difference began with a rounding error, or did not come again in runs with unsteady bits."""
        traced = self.traced
        if parting.over("before"):
            return False
        if traced is None:
            return False
        if traced.cause is not None and traced.cause.flip is not None:
            op = traced.cause.flip.value.op
            self.why_unknown = f"a rounding error has flipped a result of {op}, after which any two runs drift apart"
            return True
        is_steady = all(script.repeats for script in self._scripts.values())
        return not (is_steady or traced.parts_again or traced.was_compiled)

    def _trace(self, parting: Parting) -> Traced | None:
        if not parting.over("gradient") and not parting.over("before"):
            return None
        try:
            runs = {side: script.trace(self._first, parting.number) for side, script in self._scripts.items()}
            twin = self._original.trace(self._first, parting.number, "with noise, operators", **self._shaking(-1))
        except DiffError:  # the step's records still tell what has parted
            return None
        both = {side: Graph(run.traces()) for side, run in runs.items()}
        if not all(graph.traces for graph in both.values()):
            return None
        # The twin of a side that does not repeat itself may be far off for that reason.
        most = _MOST_NOISE if self._original.repeats else min(100 * self._rounding, _MOST_NOISE)
        both[self._original.side].measure_noise(Graph(twin.traces()), most)
        graphs.match(both["a"], both["b"], self._shake_by)
        cause = causes.in_forward_pass(both["a"], both["b"]) or causes.in_backward_pass(
            both["a"],
            both["b"],
            names_a=[name for gap in parting.over("gradient") for name in gap.a],
            names_b=[name for gap in parting.over("gradient") for name in gap.b],
        )
        return Traced(both, cause, parts_again=self._scan(runs).parting is not None)
