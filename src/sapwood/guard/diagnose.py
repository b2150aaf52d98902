"""From a failed step to its finding: undo it, find the origin and the samples, try the advice, and write the core.

Any stage may fail, for lack of memory above all. The finding then says so, and the other stages go on.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from sapwood import _ranks, _torch
from sapwood._ranks import on_any
from sapwood.guard.blame import raised
from sapwood.guard.blame.healing import element_that_reaches
from sapwood.guard.blame.raised import Refusal
from sapwood.guard.blame.taint import Origin, OriginCall
from sapwood.guard.blame.trace import Trace, find_origin, origin_call
from sapwood.guard.core.write import CoreDirectory, Evidence
from sapwood.guard.finding import Finding, Weights, noted
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.report import advice, errors, wording
from sapwood.guard.samples.search import SampleSearch
from sapwood.guard.step import damage
from sapwood.guard.step.call import StepRecord
from sapwood.guard.step.inputs import Arguments
from sapwood.guard.step.snapshots import WeightSnapshot
from sapwood.guard.step.verdict import Fault

_SNAPSHOT = "pass snapshot=True to the Guard: it then undoes such a step and names the operator"
_EVERY_OP = "pass every_op=True to the Guard, to trace the live step; give any other state that it reads as state="
LOST_DEVICE = (
    "Sapwood: after a device-side assert the device is lost, so nothing can be replayed. Run again with every_op=True "
    "(sapwood run --every-op), which checks indices and ranges before each launch, and names the bad value."
)


@dataclass(frozen=True)
class Case:
    """What the driver hands over. `unwound` says that the step was cut short, and `live` is its trace, if any."""

    record: StepRecord
    fault: Fault
    cores: CoreDirectory | None
    unwound: bool
    began_damaged: bool = False
    live: Trace | None = None
    amend: Callable[[Finding], Finding] | None = None
    """Adds what the run as a whole shows, before the core is written."""


def diagnose(case: Case) -> Finding:
    """The finding of a step that did damage. Ranks that share the step go through this together."""
    return _Diagnosis(case).of_damage()


def diagnose_error(case: Case, *, dump: bool) -> tuple[Finding, bool] | None:
    """The finding of a step that raised, and whether a NaN or Inf was the cause. Only then is the step undone.

    None if nothing was found, in which case `dump` has a core written all the same.
    """
    return _Diagnosis(case).of_error(dump)


@dataclass
class _Diagnosis:
    case: Case
    notes: list[str] = field(default_factory=list)
    trace: Trace = field(default_factory=Trace)
    refusal: Refusal | None = None
    replayer: Replayer | None = None
    has_rivals: bool = False

    def __post_init__(self) -> None:
        self.record, self.fault, self.training = self.case.record, self.case.fault, self.case.record.training
        self.group = self.record.group
        self.damage = list(self.fault.damage)
        self.still_damaged = self.fault.in_weights
        self.put_back: set[int] = set()

    def of_damage(self) -> Finding:
        by_update = self._is_hit_by_update()
        with self._schedule_kept():
            self._undo()
            with self._stage("the replay"):
                self.replayer = Replayer.of(self.record)
                if self.case.live is not None or not by_update:
                    like = self.damage or None
                    self.trace = self.case.live or find_origin(self.replayer, like, record=self.case.cores is not None)
            finding = self._bare_finding()
            with self._stage("the search for the origin"):
                finding = self._with_origin(finding, by_update)
            assist(self.group, self.replayer)
            finding, self.has_rivals = self._agreed(finding)
            return self._completed(finding)

    def of_error(self, dump: bool) -> tuple[Finding, bool] | None:
        error = self.fault.error
        assert error is not None
        found = None
        with self._stage("the replay"):
            if self.damage or raised.is_suspect(error):
                self.replayer = Replayer.of(self.record)
                with self._weights_rewound():
                    found = raised.find_cause(self.replayer, error, record=self.case.cores is not None)
        if found is not None and found[0].link is not None:
            self.trace = found[0]
            with self._schedule_kept():
                self._undo()
                finding = self._bare_finding()
                with self._stage("the search for the origin"):
                    finding = self._with_origin(finding, False)
                return self._completed(finding), True
        with self._weights_rewound():
            finding = self._bare_finding()
            if found is not None and found[1] is not None and raised.came_out_of_torch(error):
                self.trace, self.refusal = found
                explained = self._with_samples(errors.with_refusal(finding, found[1], error))
                if errors.is_understood(found[1]) or explained.rows:  # else it may be about a shape or a type
                    return self._with_core(explained, self._gathered(True)), False
            self.trace, self.refusal = Trace(), None
            if dump:
                return self._with_core(errors.unexplained(finding, error), self._gathered(True)), False
        return None

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.notes.append(f"{name} failed with {errors.summary(error)}")

    @contextlib.contextmanager
    def _schedule_kept(self) -> Iterator[None]:
        """A scheduler goes on from where the step left it, even after a snapshot's undo."""
        rates = [(group, group["lr"]) for o in self.training.optimizers for group in o.param_groups if "lr" in group]
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate

    @contextlib.contextmanager
    def _weights_rewound(self) -> Iterator[None]:
        """Go back to the snapshot for a while, where an update has run since."""
        snapshot = self.record.snapshot if self.record.updates else None
        now = snapshot and WeightSnapshot(self.training.index().parameters, self.training.optimizers)
        try:
            if snapshot is not None:
                snapshot.restore()
            yield
        finally:
            if now is not None:
                now.restore()

    def _is_hit_by_update(self) -> bool:
        """Whether an update damaged weights of which there is no copy, so that a replay could show nothing."""
        if not self.fault.in_weights or self.record.snapshot is not None:
            return False
        stepped = {id(parameter) for update in self.record.updates for parameter in update.parameters}
        hit = any(d.kind == "optimizer state" or id(tensor) in stepped for d, tensor in self.record.damaged.items())
        hit, before = on_any(self.group, hit, self.case.began_damaged)
        return hit and not before

    def _undo(self) -> None:
        record, training = self.record, self.training
        record.damaged.clear()  # they hold the gradients, and a replay needs that memory
        with self._stage("undoing the step"):
            if training.optimizers or self.group or any(d.kind == "gradient" for d in self.damage):
                training.index().drop_gradients()  # else this is an evaluation, and they are the training's
            if self.fault.error is not None:
                _torch.recover_fsdp(training.index().modules)
            wrote_nan = self.fault.in_weights or bool(self.fault.error and damage.in_parameters(training))
            record.start.undo(flags=self.case.unwound, parameters=wrote_nan)
            self.put_back = {id(parameter) for parameter, _ in record.start.parameters if wrote_nan}
            if record.snapshot is not None:
                record.snapshot.restore()
            if wrote_nan:
                self.still_damaged = bool(damage.in_parameters(training) | damage.in_optimizer_state(training))
        (self.still_damaged,) = on_any(self.group, self.still_damaged)

    def _bare_finding(self) -> Finding:
        """What is known with no origin."""
        record, fault = self.record, self.fault
        changed = bool(record.updates or self.trace.outcome.written - self.put_back)
        undone = record.snapshot is not None and (fault.error is None or self.trace.link is not None)
        weights: Weights = "damaged" if self.still_damaged else "updated" if changed and not undone else "intact"
        if fault.overflowed and self.trace.damage:  # the scaler kept the live gradients from us
            self.damage = self.trace.damage
        rank = _ranks.rank()
        what = wording.made(self.damage) if fault.error is None else f"raised {errors.summary(fault.error).rstrip('.')}"
        where = f", born on rank {rank}" if self.group else f" on rank {rank}" if _ranks.world_size() > 1 else ""
        title = wording.headline(record.number, what + where, weights, fault.stopped, changed and undone)
        then = wording.reached(self.damage) or None
        error = None if fault.error is None else type(fault.error).__name__
        return Finding(record.number, rank, weights=weights, headline=title, then=then, error=error)

    def _with_origin(self, finding: Finding, by_update: bool) -> Finding:
        """What this rank knows of the origin."""
        trace, record, replace = self.trace, self.record, dataclasses.replace
        link, outcome = trace.link, trace.outcome
        by_hand = self.still_damaged and bool(outcome.written) and not (record.snapshot or self.case.began_damaged)
        if link is not None and outcome.threaded and link.origin.phase in ("backward", "state"):
            origin = "unknown: a part of the forward pass ran in other threads, where operators cannot be seen"
            return replace(finding, reproduced=True, origin=origin, fix="run it once in one thread, on one device")
        if link is not None and link.origin.phase != "remote" and not by_hand:
            finding = wording.with_origin(finding, trace, self._call_of(link.origin), self._ending(), record.updates)[0]
            if trace.is_rough:
                finding = noted(finding, "memory was short, so this is the first bad value on the way to the damage")
            return noted(finding, _SNAPSHOT) if by_update else finding
        if by_update or by_hand:
            hit = [d.name if d.kind == "parameter" else d.name.rpartition(".")[0] for d in self.damage if d.in_weights]
            leaf = hit[0] if hit else None
            by = "the optimizer's update of" if by_update else "the step's own write to"
            because = wording.bad_setting(record.updates) if by_update else None
            doubt = ", unless other code wrote to it since the last step" * (by_update and not because)
            fix = f"go back to a checkpoint, and {_SNAPSHOT}"
            return replace(
                finding, phase="optimizer", leaf=leaf, origin=f"{by} {leaf}{doubt}", because=because, fix=fix
            )
        if trace.damage and link is None:
            origin = "not an operator of torch's: the value was made in Python, in NumPy or by an extension"
            return replace(finding, reproduced=True, origin=origin)
        if trace.is_rough and trace.failure:
            origin = f"unknown: there is too little memory to replay the step ({trace.failure})"
            return replace(finding, origin=origin, fix="replay the core where there is more, with guard.replay")
        if not trace.failure and outcome.compiled and self._fails_compiled():
            origin = "unknown: only the compiled run fails; the same step is finite when it runs eagerly"
            return replace(finding, origin=origin, fix="compile smaller parts, or try backend='aot_eager'")
        how = f"raised {trace.failure}" if trace.failure else "did not fail the same way"
        is_late = finding.weights == "updated"
        fix = f"{_SNAPSHOT}, since this replay ran on the updated weights" if is_late else _EVERY_OP
        return replace(finding, origin=f"unknown: not reproduced; the replay {how}", fix=fix)

    def _call_of(self, origin: Origin) -> OriginCall | None:
        with self._stage("keeping the origin's inputs"):
            return origin.call if self.replayer is None else origin_call(self.replayer, origin)
        return None

    def _ending(self) -> str:
        return wording.reached(self.trace.damage) if self.fault.error is None else type(self.fault.error).__name__

    def _fails_compiled(self) -> bool:
        if self.replayer is None or (self.group is not None and self.replayer.needs_others):
            return False
        with self.replayer.run(compiled=True) as outcome:
            return bool(outcome.like(self.damage))

    def _agreed(self, finding: Finding) -> tuple[Finding, bool]:
        """The finding of the rank on which the value was born first, and whether others have an origin too."""
        if self.group is None:
            return finding, False
        born = self.trace.link.origin.order if self.trace.link and finding.phase else None
        own = any(d.kind != "gradient" for d in self.damage)
        claims = self.group.gather(((born is None, born or 0, not finding.reproduced, not own, finding.rank), finding))
        return min(claims, key=lambda claim: claim[0])[1], sum(not claim[0][0] for claim in claims) > 1

    def _completed(self, finding: Finding) -> Finding:
        """With samples, tried advice and a core, on the rank at fault. The others replay along."""
        mine = finding.rank == _ranks.rank()
        held = self._gathered(mine)
        if mine and self.trace.link is not None and finding.phase is not None and finding.weights != "damaged":
            if self.training.index().device.type != "cpu":  # a replay on other data could cost the device
                finding = dataclasses.replace(finding, core_path=self._with_core(finding, held).core_path)
            if finding.phase in ("input", "forward", "backward"):
                finding = self._with_samples(finding)
            if self.replayer is not None and self.case.live is None:
                with self._stage("trying the advice"):
                    finding = self._with_tried_advice(finding, self.replayer)
        if mine:
            with self._stage("reading the history"):
                finding = self.case.amend(finding) if self.case.amend else finding
            finding = self._with_core(finding, held)
        assist(self.group, self.replayer)
        if self.group is None:
            return finding
        return next(theirs for theirs in self.group.gather(finding if mine else None) if theirs is not None)

    def _with_tried_advice(self, finding: Finding, replayer: Replayer) -> Finding:
        assert self.trace.link is not None
        origin = self.trace.link.origin
        call = self._call_of(origin)
        if call is not None and origin.meets_a_mask and origin.call is not None and self.fault.error is None:
            alone = element_that_reaches(replayer, origin, call.born, self.damage)
            call = call if alone is None else dataclasses.replace(call, born=alone)
        finding, changes = wording.with_origin(finding, self.trace, call, self._ending(), self.record.updates)
        if not changes or origin.site is None:
            return finding
        del call  # the trial needs its memory
        return dataclasses.replace(finding, fix=advice.tried(replayer, origin.site, changes, self.damage))

    def _with_samples(self, finding: Finding) -> Finding:
        with self._stage("the search for samples"):
            assert self.replayer is not None
            origin = self.trace.link.origin if self.trace.link else None
            pointed = origin.rows if origin else errors.rows_of(self.refusal) if self.refusal else None
            rerun, layouts = self.replayer.rerun, self.trace.outcome.layouts
            fails = None if self.case.live is not None else functools.partial(self._fails, self.replayer, origin)
            fixed = rerun.fixed_shapes or self.group is not None  # else this rank would have a batch like no other's
            rows, indices, lines = SampleSearch(rerun, fails, pointed, origin, layouts, fixed).run()
            return dataclasses.replace(finding, rows=rows, indices=indices, samples=lines)
        return finding

    def _fails(self, replayer: Replayer, origin: Origin | None, part: Arguments, exactly: bool) -> bool | None:
        error = self.fault.error
        if error is not None or not (exactly or self.has_rivals):
            with replayer.run(arguments=replayer.arguments(part)) as outcome:
                if error is not None and raised.is_alike(outcome.error, error):
                    return True
                return None if outcome.error else error is None and bool(outcome.like(self.damage or None))
        trace = find_origin(replayer, self.damage or None, part)
        if trace.failure or trace.link is None or origin is None:
            return None if trace.failure else bool(trace.damage)
        found = trace.link.origin  # in a list of samples, an input's path changes with its place
        return (found.phase, found.site) == (origin.phase, origin.site)

    def _gathered(self, mine: bool) -> dict[str, Any]:
        """The sharded tensors of a core, made whole by all ranks."""
        with self._stage("gathering the shards"):
            if self.case.cores is not None and self.group is not None:
                return self.case.cores.gather(self.training, mine=mine)
        return {}

    def _with_core(self, finding: Finding, whole: dict[str, Any]) -> Finding:
        cores, link = self.case.cores, self.trace.link
        call = self._call_of(link.origin) if cores and link and finding.phase else None
        finding = dataclasses.replace(finding, notes=tuple(dict.fromkeys((*finding.notes, *self.notes))))
        if cores is None:
            return finding
        alone = self.group is None and _ranks.world_size() > 1
        name = f"step-{finding.step}" + f"-rank-{finding.rank}" * alone
        refused = self.refusal.call if self.refusal else None
        return cores.write(name, finding, self.record, Evidence(self.trace, call, refused, whole))


def is_really_fault(record: StepRecord) -> bool:
    """For a step that may be healthy: whether a replay, at a low scale if need be, shows a bad loss or gradient."""
    replayer, found = None, False
    with contextlib.suppress(Exception):
        replayer = Replayer.of(record)
        replayer.hold = True
        if replayer.overflowed and len(record.training.optimizers) == 1:
            replayer.stop_at = 0
        with replayer.run() as outcome:
            found = any(d.kind in ("gradient", "loss") for d in outcome.damaged)
    assist(record.group, replayer)
    return on_any(record.group, found)[0]
