"""Decides which runs to make, from what the runs so far have shown.

1. Each side runs with hashes alone. If they are equal, that is all.
2. Each runs again with sketches, from the first step whose bits differ, and so does a twin of one. That tells whether
   any step is further apart than rounding explains.
3. If one is, all three run once more, with the operators of that step recorded. That names the place.
4. A side may differ only because it sets no seed, so it is run with other seeds.
"""

import dataclasses
import itertools
import secrets
from collections.abc import Iterator

from sapwood._text import counted
from sapwood.diff import seeds
from sapwood.diff.command import Command, DiffError
from sapwood.diff.compare import bits
from sapwood.diff.compare.causes import Traced
from sapwood.diff.compare.limits import SIDES, Side
from sapwood.diff.compare.steps import Parting
from sapwood.diff.lineup import line_up
from sapwood.diff.plan import Plan
from sapwood.diff.records import FLOAT32_ROUNDING, Step
from sapwood.diff.report import agreement
from sapwood.diff.report.draws import add_extra_draws
from sapwood.diff.report.steps import explain
from sapwood.diff.report.verdict import Verdict, amount, quoted
from sapwood.diff.search import Search
from sapwood.diff.sides import Runner, Script

_LARGE_MODEL = 10**6
"""Sketching all steps of a model with more parameters costs more than a first, short look at one."""


def compare(a: Command, b: Command, count: int, runner: Runner) -> Verdict:
    """Compare the first `count` updates of two commands."""
    entropy = secrets.randbits(32)
    inquiry = _Inquiry(a, b, Plan(count, entropy), runner)
    if not inquiry.is_worth_full_precision():
        return inquiry.verdict()

    # Autocast's rounding hides all but gross differences. Most bugs are still there without it.
    try:
        exact = _Inquiry(a, b, Plan(count, entropy, without_autocast=True), runner)
        without = exact.verdict()
    except DiffError:  # some kernels refuse float32, and it takes more memory
        verdict = inquiry.verdict()
        verdict.add("note", "the scripts did not run with autocast off, which would have given a closer look")
        return verdict
    if without.verdict == "differ" and not exact.has_seen_16_bits:
        without.add("note", "this was found with autocast off, whose rounding would hide it")
        return without
    verdict = inquiry.verdict()
    if without.verdict != "differ" and without.holds_to is not None:
        how = "have the same bits" if without.limit is None else f"agree within {amount(without.limit)}"
        verdict.add("float32", f"with autocast off, they {how} up to step {without.holds_to}")
    return verdict


class _Inquiry:
    """Makes each side's first run at once, and the later ones in `verdict`."""

    def __init__(self, a: Command, b: Command, plan: Plan, runner: Runner) -> None:
        self._count = plan.steps
        self._a = Script("a", a, plan, runner)
        self._b = Script("b", b, dataclasses.replace(plan, seed=plan.seed + 1), runner)
        self._scripts: dict[Side, Script] = {"a": self._a, "b": self._b}
        line_up(self._a, self._b, plan.steps)
        start = self._a.offset + self._b.offset
        self._steps = range(start, start + min(self._count, self._a.length, self._b.length))
        """The steps that both sides have, by the numbers of the one that began earlier."""
        self._unequal = bits.first_unequal(self._first_steps(self._a), self._first_steps(self._b))
        lasts = [script.first.step(script.offset + len(self._steps) - 1) for script in self._scripts.values()]
        self._stored_rounding = max(step.stored_rounding for step in lasts)
        self._rounding = max(self._stored_rounding, *(step.autocast_rounding for step in lasts))
        self.has_seen_16_bits = False

    def is_worth_full_precision(self) -> bool:
        return self._unequal is not None and self._stored_rounding == FLOAT32_ROUNDING < self._rounding

    def verdict(self) -> Verdict:
        verdict = agreement.same(self._steps) if self._unequal is None else self._not_same(self._unequal)
        if self._steps.start:
            resumed, unbroken = ("b", "a") if self._a.offset else ("a", "b")
            verdict.add("resumed", f"{resumed} begins at {unbroken}'s step {self._steps.start}")
        if verdict.verdict != "differ":
            self._check_ends(verdict)
        return verdict

    def _first_steps(self, script: Script) -> Iterator[Step]:
        return itertools.islice(script.steps(script.first), len(self._steps))

    def _check_ends(self, verdict: Verdict) -> None:
        for script in self._scripts.values():
            script.refuse_if_cut_short(script.first)
        length = len(self._steps)
        ended = [side for side, script in self._scripts.items() if script.length == length < self._count]
        if len(ended) == 1:
            verdict.add("note", f"{ended[0]} ended after {counted(length, 'update')}, and the other went on")

    def _not_same(self, first: int) -> Verdict:
        size = sum(parameter.before.count for parameter in self._a.first.step(0).parameters)
        ends = [len(self._steps)]
        if size > _LARGE_MODEL and 3 * (first + 1) < len(self._steps):
            ends.insert(0, first + 1)
        for end in ends:
            search = Search(self._scripts, first, end, self._rounding)
            if search.scan.parting is not None:
                return self._differ(search, search.scan.parting, first)
        return self._only_rounding(search, first)

    def _only_rounding(self, search: Search, first: int) -> Verdict:
        verdict = agreement.rounding(search.scan, self._steps, first, search.why_unknown)
        if self._rounding > FLOAT32_ROUNDING:
            verdict.add("note", "in reduced precision, a bug that changes the gradients by a few percent goes unseen")
        if self._a.command.is_same_as(self._b.command):
            self._add_unseeded(verdict, first + 1)
        if unsteady := [side for side, script in self._scripts.items() if not script.repeats]:
            verdict.add("note", f"two runs of {unsteady[0]} do not have the same bits either")
        return verdict

    def _differ(self, search: Search, parting: Parting, first: int) -> Verdict:
        traced, agreed = search.traced, self._steps[: parting.number]
        verdict = explain(parting, traced, self._steps[parting.number])
        verdict.holds_to = agreed[-1] if agreed else None
        self.has_seen_16_bits = traced is not None and traced.has_16_bits
        if _may_be_random(verdict, traced) and not self._add_unseeded(verdict, parting.number + 1):
            self._add_other_draws(verdict, parting.number, traced)
        agreement.add_agreement(verdict, search.scan, agreed, first)
        return verdict

    def _add_unseeded(self, verdict: Verdict, end: int) -> bool:
        """Say what keeps either side from repeating itself. Return False if nothing does."""
        is_one_command = self._a.command.is_same_as(self._b.command)
        lines = []
        for script, other in ((self._a, self._b), (self._b, self._a))[: 1 if is_one_command else 2]:
            for unseeded in seeds.find_unseeded(script, other.seed, end):
                lines.append(f"{'the script' if is_one_command else script.side} {unseeded.text}")
                if unseeded.place is not None:
                    lines.append(f"   {quoted(unseeded.place)}")
                    verdict.places.insert(0, unseeded.place)
        verdict.add("unseeded", *lines)
        if lines and verdict.kind == "forward":
            verdict.part_in("random")
        return bool(lines)

    def _add_other_draws(self, verdict: Verdict, number: int, traced: Traced | None) -> None:
        """Say why two sides that each repeat themselves have drawn other numbers, if they have."""
        if traced is None or verdict.kind == "forward":
            return
        ours, theirs = ([note.text for note in script.first.notes("seed")] for script in self._scripts.values())
        if len(ours) == len(theirs) and ours != theirs:
            seed_a, seed_b = next((x, y) for x, y in zip(ours, theirs, strict=True) if x != y)
            verdict.add("also", f"a sets the seed {seed_a} where b sets {seed_b}")
        batches = [batch for side in SIDES for batch in traced.trace(side).batches]
        if verdict.kind == "batch" and all(batch.has_own_generator for batch in batches):
            return
        pairs = zip(*(self._first_steps(script) for script in self._scripts.values()), strict=True)
        parted = next((at for at, (x, y) in enumerate(pairs) if x.random != y.random), None)
        if parted is None or parted > number:
            return
        if parted == 0 and self._steps.start:
            verdict.add("draws", "torch's random state is not what it was in the unbroken run; save and restore it")
            return
        traces = {side: traced.trace(side) for side in SIDES}
        if parted < number:
            for side, script in self._scripts.items():
                traces[side] = next(iter(script.trace(parted, parted).traces()), traces[side])
        add_extra_draws(verdict, traces, self._steps[parted])


def _may_be_random(verdict: Verdict, traced: Traced | None) -> bool:
    """Tell whether a difference could come from a missing seed. One at which each side has a line of its own cannot."""
    if verdict.kind != "forward":
        return verdict.kind in ("weights", "batch", "random")
    if traced is None or traced.cause is None:
        return True
    branches = traced.cause.branches.values()
    return any(branch.inputs for branch in branches) or len({branch.first.value.place for branch in branches}) == 1
