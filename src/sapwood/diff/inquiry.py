"""Decides which runs to make, from what the runs so far have shown.

1. Each side runs with hashes alone. If they are equal, that is all.
2. Each runs again with sketches, from the first step whose bits differ, and so does a twin of one. That tells whether
   any step is further apart than rounding explains.
3. If one is, all three run once more, with the operators of that step recorded. That names the place.
4. A side may differ only because it sets no seed, so it is run with other seeds.
"""

import itertools
import secrets
from collections.abc import Iterator

from sapwood._text import counted
from sapwood.diff import seeds
from sapwood.diff.command import Command, DiffError
from sapwood.diff.compare import bits
from sapwood.diff.compare.causes import Traced
from sapwood.diff.compare.limits import SIDES, Side
from sapwood.diff.compare.steps import Parting, Scan
from sapwood.diff.plan import Plan
from sapwood.diff.records import FLOAT32_ROUNDING, Step
from sapwood.diff.report.draws import add_extra_draws
from sapwood.diff.report.steps import explain, without_effect_text
from sapwood.diff.report.verdict import Verdict, amount, quoted, steps_text
from sapwood.diff.search import Search
from sapwood.diff.sides import Runner, Script

_FURTHEST_CHECKPOINT = 1000
"""How many steps more than it was asked for the unbroken run is given, to reach the other's checkpoint."""
_BLIND_SEARCH = 5
"""If nothing says how old a checkpoint is, the unbroken run is searched for it over so many times its steps."""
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
    def __init__(self, a: Command, b: Command, plan: Plan, runner: Runner) -> None:
        self._count = plan.steps
        self._a = Script("a", a, plan, runner)
        self._b = Script("b", b, Plan(plan.steps, plan.seed + 1, without_autocast=plan.without_autocast), runner)
        self._scripts: dict[Side, Script] = {"a": self._a, "b": self._b}
        self._line_up()
        self._base = self._a.offset + self._b.offset
        """The number that the user knows the first common step by."""
        self._end = min(self._count, self._a.length, self._b.length)
        self._unequal = bits.first_unequal(*(self._first_steps(script) for script in self._scripts.values()))
        self.has_seen_16_bits = False

    def _first_steps(self, script: Script) -> Iterator[Step]:
        return itertools.islice(script.steps(script.first), self._end)

    def _line_up(self) -> None:
        """If one side resumes from a checkpoint of the other, find the step at which it does."""
        starts = {side: script.first.step(0) for side, script in self._scripts.items()}
        if bits.Bits.of(starts["a"]).before == bits.Bits.of(starts["b"]).before:
            return
        for unbroken, resumed in ((self._a, self._b), (self._b, self._a)):
            start = starts[resumed.side]
            offset = bits.step_that_starts_like(start, unbroken.first.steps())
            if offset is None:
                offset = bits.updates_before(start) - bits.updates_before(starts[unbroken.side])
            is_lone_loader = start.has_loaded and not starts[unbroken.side].has_loaded
            if offset == 0 and is_lone_loader and unbroken.first.length == self._count:
                unbroken.run_further(_BLIND_SEARCH * self._count)
                offset = bits.step_that_starts_like(start, unbroken.first.steps()) or 0
            if offset <= 0:
                continue
            if offset > self._count + _FURTHEST_CHECKPOINT:
                raise DiffError(
                    f"{resumed.side} resumes after {offset:,} updates, and {unbroken.side} would have to make all of "
                    f"those in each of its runs. Use an earlier checkpoint, or allow it with --steps {offset}."
                )
            if unbroken.first.length == unbroken.first.plan.steps < offset + self._count:
                unbroken.run_further(offset + self._count)
            if unbroken.first.length > offset:
                unbroken.offset = offset
                return

    def is_worth_full_precision(self) -> bool:
        stored, autocast = self._roundings()
        return self._unequal is not None and stored == FLOAT32_ROUNDING < autocast

    def _roundings(self) -> tuple[float, float]:
        lasts = [script.first.step(script.offset + self._end - 1) for script in self._scripts.values()]
        return max(step.stored_rounding for step in lasts), max(step.autocast_rounding for step in lasts)

    def verdict(self) -> Verdict:
        verdict = self._same() if self._unequal is None else self._not_same(self._unequal)
        if self._base:
            resumed, unbroken = ("b", "a") if self._a.offset else ("a", "b")
            verdict.add("resumed", f"{resumed} begins at {unbroken}'s step {self._base}")
        if verdict.verdict != "differ":
            self._check_ends(verdict)
        return verdict

    def _check_ends(self, verdict: Verdict) -> None:
        for script in self._scripts.values():
            script.refuse_if_cut_short(script.first)
        ended = [side for side, script in self._scripts.items() if script.length == self._end < self._count]
        if len(ended) == 1:
            verdict.add("note", f"{ended[0]} ended after {counted(self._end, 'update')}, and the other went on")

    def _same(self) -> Verdict:
        last = self._base + self._end - 1
        return Verdict("same", f"the runs have the same bits in {steps_text(self._base, last)}.", holds_to=last)

    def _not_same(self, first: int) -> Verdict:
        size = sum(parameter.before.count for parameter in self._a.first.step(0).parameters)
        ends = [self._end]
        if size > _LARGE_MODEL and 3 * (first + 1) < self._end:
            ends.insert(0, first + 1)
        for end in ends:
            search = Search(self._scripts, first, end, max(self._roundings()))
            if search.scan.parting is not None:
                break
        if search.scan.parting is None:
            return self._rounding(search, first)
        return self._differ(search, search.scan.parting, first)

    def _rounding(self, search: Search, first: int) -> Verdict:
        scan = search.scan
        last = scan.stretches[-1].last if scan.stretches else first - 1
        verdict = Verdict("rounding", "the runs differ, but their noise is too large to tell rounding from a bug.")
        if last >= 0:
            verdict.headline = f"the runs are the same up to rounding in {steps_text(self._base, self._base + last)}."
            verdict.holds_to = self._base + last
            verdict.limit = max((stretch.limit for stretch in scan.stretches), default=0.0)
        self._add_agreement(verdict, scan, first)
        if last + 1 < self._end:
            later = steps_text(self._base + last + 1, self._base + self._end - 1)
            why = "rounding errors have grown too large to tell them from a bug"
            if search.flip is not None:
                why = f"a rounding error has changed a result of {search.flip}, and the runs go their own ways"
            verdict.add("unknown", f"{later}: {why}")
        if max(self._roundings()) > FLOAT32_ROUNDING:
            verdict.add("note", "in reduced precision, a bug that changes the gradients by less than that goes unseen")
        if scan.without_effect is not None:
            verdict.add("note", without_effect_text(scan.without_effect))
        if self._a.command.is_same_as(self._b.command):
            self._add_unseeded(verdict, first + 1)
        if unsteady := [side for side, script in self._scripts.items() if not script.repeats]:
            verdict.add("note", f"two runs of {unsteady[0]} do not have the same bits either")
        return verdict

    def _add_agreement(self, verdict: Verdict, scan: Scan, first: int) -> None:
        lines = [f"{steps_text(self._base, self._base + first - 1)}: the same bits"] if first else []
        for stretch in scan.stretches:
            if scan.parting is None or stretch.first < scan.parting.number:
                last = stretch.last if scan.parting is None else min(stretch.last, scan.parting.number - 1)
                numbers = steps_text(self._base + stretch.first, self._base + last)
                lines.append(f"{numbers}: within {amount(stretch.limit)} of a typical gradient's size")
        verdict.add("agree", *lines)

    def _differ(self, search: Search, parting: Parting, first: int) -> Verdict:
        traced = search.traced
        verdict = explain(parting, traced, self._base + parting.number)
        self.has_seen_16_bits = traced is not None and traced.has_16_bits
        if parting.number:
            verdict.holds_to = self._base + parting.number - 1
        may_be_chance = verdict.kind in ("weights", "batch", "random") or (
            verdict.kind == "forward" and not _runs_other_code(traced)
        )
        if may_be_chance and not self._add_unseeded(verdict, parting.number + 1):
            self._add_other_draws(verdict, parting.number, traced)
        self._add_agreement(verdict, search.scan, first)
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
        if parted == 0 and self._base:
            verdict.add("because", "torch's random state is not what it was in the unbroken run; save and restore it")
            return
        traces = {side: traced.trace(side) for side in SIDES}
        if parted < number:
            for side, script in self._scripts.items():
                traces[side] = next(iter(script.trace(parted, parted).traces()), traces[side])
        add_extra_draws(verdict, traces, self._base + parted)


def _runs_other_code(traced: Traced | None) -> bool:
    """Tell whether the sides' first operators stand on other lines, which chance cannot be the reason for."""
    if traced is None or traced.cause is None or any(branch.inputs for branch in traced.cause.branches.values()):
        return False
    return len({branch.first.value.place for branch in traced.cause.branches.values()}) > 1
