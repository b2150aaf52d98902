"""From a failed step to its finding: undo it, find the origin and the samples, try the advice, and write the core.

Any stage may fail, for lack of memory above all. The finding then says so, and the other stages go on.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from sapwood import _random, _ranks
from sapwood._ranks import on_any
from sapwood.guard import recovery
from sapwood.guard.blame import raised
from sapwood.guard.blame.healing import element_that_reaches
from sapwood.guard.blame.taint import Origin, OriginCall
from sapwood.guard.blame.trace import Trace, find_origin, origin_call
from sapwood.guard.core.write import CoreDirectory, Evidence
from sapwood.guard.finding import Finding, Weights, noted
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.replay.undo import signals_held
from sapwood.guard.report import advice, errors, unknown, wording
from sapwood.guard.report.causes import Explanation
from sapwood.guard.samples.search import Narrowed, Samples, SampleSearch, narrowed
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.verdict import Fault

LOST_DEVICE = (
    "Sapwood: after a device-side assert the device is lost, so nothing can be replayed. Run again with every_op=True "
    "(sapwood run --every-op), which checks indices and ranges before each launch, and names the bad value."
)


@dataclass
class Diagnosis:
    """`unwound` says that the step was cut short, and `live` is its trace, if it has one.

    `amend` adds what the run as a whole shows, before the core is written.
    """

    record: StepRecord
    fault: Fault
    cores: CoreDirectory | None
    unwound: bool
    began_damaged: bool
    live: Trace | None
    amend: Callable[[Finding], Finding]

    def __post_init__(self) -> None:
        self.training, self.group, self.damage = self.record.training, self.record.group, list(self.fault.damage)
        self.recovery = recovery.Recovery(self.fault.in_weights)
        self.notes: list[str] = []
        self.trace = Trace()
        self.replayer: Replayer | None = None
        self.part: Narrowed | None = None
        self.explanation: Explanation | None = None
        self.samples = Samples()
        self.has_rivals = False

    def of_damage(self) -> Finding:
        """The finding of a step that did damage. Ranks that share the step go through this together."""
        by_update = False  # with no copy of the weights, a replay of that could show nothing
        if self.fault.in_weights and self.record.snapshot is None:
            hit, before = on_any(self.group, recovery.is_hit_by_update(self.record), self.began_damaged)
            by_update = hit and not before
        with recovery.schedule_kept(self.training):
            self._undo()
            with self._stage("the replay"):
                self.replayer = Replayer.of(self.record)
                if self.live is not None or not by_update:
                    self.trace = self.live or self._traced(self.replayer)
            finding = self._with_origin(by_update)
            assist(self.group, self.replayer)
            finding, self.has_rivals = self._agreed(finding)
            return self._completed(finding)

    def of_error(self, *, dump: bool) -> tuple[Finding, bool] | None:
        """The finding of a step that raised, and whether a NaN or Inf was the cause. Only then is the step undone.

        None if nothing was found, in which case `dump` has a core written all the same.
        """
        error = self.fault.error
        assert error is not None
        with self._stage("the replay"):
            if self.damage or raised.is_suspect(error):
                self.replayer = Replayer.of(self.record)
                self.replayer.ends_at_backward = self._has_ddp_waiting(error)
                with recovery.weights_rewound(self.record):
                    self.trace = raised.find_cause(self.replayer, error, record=self.cores is not None)
        if self.trace.origin is not None:
            with recovery.schedule_kept(self.training):
                self._undo()
                return self._completed(self._with_origin(False)), True
        trace, self.trace = self.trace, Trace()
        with recovery.weights_rewound(self.record):
            finding = self._bare_finding()
            if (refusal := trace.refusal) is not None and raised.came_out_of_torch(error):
                self.trace, explained = trace, errors.with_refusal(finding, refusal, error)
                explained = self._with_samples(self._with_early_core(explained, {}) if refusal.value else explained)
                if refusal.value or self.samples.stand_out:  # else it may be about a shape or a type
                    return self._with_core(explained, self._gathered(True)), False
                self.trace = Trace()
            if self.notes:
                error.add_note(f"Sapwood could not look into this: {self.notes[0]}")
            if dump:
                return self._with_core(errors.unexplained(finding, error), self._gathered(True)), False
        return None

    def _has_ddp_waiting(self, error: BaseException) -> bool:
        """Whether DDP may have ended a forward pass, and would take a replay's backward pass for the one to average."""
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_replicated = bool(self.training.index().replicated)
        return is_replicated and not self.damage and DistributedDataParallel.forward.__code__ not in codes

    @contextlib.contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.notes.append(f"{name} failed with {errors.summary(error)}")

    def _undo(self) -> None:
        with signals_held(), self._stage("undoing the step"):
            self.recovery = recovery.undo(self.record, self.fault, unwound=self.unwound)
        self.recovery = replace(self.recovery, still_damaged=on_any(self.group, self.recovery.still_damaged)[0])

    def _traced(self, replayer: Replayer) -> Trace:
        record = self.cores is not None
        trace = find_origin(replayer, self.damage or None, record=record)
        if trace.is_out_of_memory and (part := narrowed(replayer, self.damage, trace.outcome.layouts, record=record)):
            self.part, self.replayer, trace = part, part.replayer, part.trace
            rows = f"rows {part.rows[0]} to {part.rows[-1]} of {part.batch.size}"
            self.notes.append(f"memory was short, so only {rows} were replayed; positions in tensors are within these")
        return trace

    def _bare_finding(self) -> Finding:
        """What is known with no origin."""
        record, fault, hit = self.record, self.fault, self.recovery.still_damaged
        changed = bool(record.updates or self.trace.outcome.written - self.recovery.put_back)
        undone = record.snapshot is not None and (fault.error is None or self.trace.link is not None)
        weights: Weights = "damaged" if hit else "updated" if changed and not undone else "intact"
        if fault.overflowed and self.trace.damage:  # the scaler kept the live gradients from us
            self.damage = self.trace.damage
        rank = _ranks.rank()
        what = wording.made(self.damage) if fault.error is None else f"raised {errors.summary(fault.error)}"
        where = f" on rank {rank}" if _ranks.world_size() > 1 else ""
        if self.group is not None:
            where = f", born on rank {rank}" if self.trace.origin and self.trace.origin.phase != "remote" else ""
        title = wording.headline(record.number, what + where, weights, fault.stopped, changed and undone)
        then = wording.reached(self.damage) or None
        error = None if fault.error is None else type(fault.error).__name__
        finding = Finding(record.number, rank, weights=weights, headline=title, then=then, error=error)
        if self.group is None and fault.error is None and self.training.index().replicated and _ranks.world_size() > 1:
            finding = noted(finding, unknown.JOINING)
        if fault.in_weights and weights != "damaged" and not undone:
            return noted(finding, "what the step itself had written to the damaged weights was undone")
        return finding

    def _with_origin(self, by_update: bool) -> Finding:
        """What this rank knows of the origin."""
        finding, trace, record = self._bare_finding(), self.trace, self.record
        origin, outcome = trace.origin, trace.outcome
        by_hand = self.recovery.still_damaged and outcome.written and not (record.snapshot or self.began_damaged)
        with self._stage("the search for the origin"):
            if origin is not None and outcome.threaded and origin.phase in ("backward", "state"):
                return unknown.in_other_threads(finding)
            if origin is not None and origin.phase != "remote" and not by_hand:
                finding = self._explained(finding, self._call_of(origin))
                return noted(finding, unknown.SNAPSHOT) if by_update else finding
            if by_update or by_hand:
                return unknown.in_weights(finding, self.damage, record.updates, by_update=by_update)
            if not (trace.failure or trace.damage):
                if outcome.compiled and self._fails_compiled():
                    return unknown.only_compiled(finding)
                if any(map(_random.has_hidden_state, self.training.index().modules)):
                    return unknown.with_hidden_dropout(finding)
            return unknown.not_traced(finding, trace)
        return replace(finding, origin="unknown")

    def _call_of(self, origin: Origin) -> OriginCall | None:
        with self._stage("keeping the origin's inputs"):
            return origin.call if self.replayer is None else origin_call(self.replayer, origin)
        return None

    def _explained(self, finding: Finding, call: OriginCall | None) -> Finding:
        ending = wording.reached(self.trace.damage) if self.fault.error is None else errors.name_of(self.fault.error)
        finding, self.explanation = wording.with_origin(finding, self.trace, call, ending, self.record.updates)
        return finding

    def _fails_compiled(self) -> bool:
        if self.replayer is None or (self.group is not None and self.replayer.needs_others):
            return False
        with self.replayer.run(compiled=True) as outcome:
            return bool(outcome.like(self.damage))

    def _agreed(self, finding: Finding) -> tuple[Finding, bool]:
        """The finding of the rank on which the value was born first, and whether others have an origin too."""
        if self.group is None:
            return finding, False
        born = self.trace.origin.order if self.trace.origin and finding.phase else None
        own = any(d.kind != "gradient" for d in self.damage)
        claims = self.group.gather(((born is None, born or 0, not finding.reproduced, not own, finding.rank), finding))
        return min(claims, key=lambda claim: claim[0])[1], sum(not claim[0][0] for claim in claims) > 1

    def _completed(self, finding: Finding) -> Finding:
        """With samples, tried advice and a core, on the rank at fault. The others replay along."""
        mine = finding.rank == _ranks.rank()
        held = self._gathered(mine)
        origin = self.trace.origin
        if mine and origin is not None and finding.phase is not None and finding.weights != "damaged":
            finding = self._with_early_core(finding, held)
            if finding.phase in ("input", "forward", "backward"):
                finding = self._with_samples(finding)
            if self.replayer is not None and self._may_replay():
                with self._stage("trying the advice"):
                    finding = self._with_tried_advice(finding, origin, self.replayer)
        if mine:
            with self._stage("reading the history"):
                finding = self.amend(finding)
            finding = self._with_core(finding, held)
        assist(self.group, self.replayer)
        if self.group is None:
            return finding
        return next(theirs for theirs in self.group.gather(finding if mine else None) if theirs is not None)

    def _may_replay(self) -> bool:
        """Whether samples and advice are worth replays of their own."""
        return self.live is None and self.replayer is not None and not self.replayer.rerun.is_long

    def _with_tried_advice(self, finding: Finding, origin: Origin, replayer: Replayer) -> Finding:
        if origin.meets_a_mask and self.fault.error is None and (call := self._call_of(origin)):
            position, born, call = call.position, call.born, None  # the replays need its memory
            alone = element_that_reaches(replayer, origin, position, born, self.damage)
            if alone is not None and (call := self._call_of(origin)):
                finding, call = self._explained(finding, replace(call, born=alone)), None
        cause = self.explanation
        if cause is None or not cause.changes or origin.site is None or replayer.ends_at_backward:
            return finding
        return replace(finding, fix=cause.advice(advice.tried(replayer, origin.site, cause.changes, self.damage)))

    def _with_samples(self, finding: Finding) -> Finding:
        with self._stage("the search for samples"):
            assert self.replayer is not None
            error, replays = self.fault.error, self._may_replay()
            found = SampleSearch(self.replayer, self.trace, self.damage, error, replays, self.has_rivals).run()
            self.samples = self.part.in_whole_batch(found) if self.part else found
        return replace(finding, rows=self.samples.rows, indices=self.samples.indices, samples=self.samples.lines)

    def _gathered(self, mine: bool) -> dict[str, Any]:
        """The sharded tensors of a core, made whole by all ranks."""
        with self._stage("gathering the shards"):
            if self.cores is not None and self.group is not None:
                return self.cores.gather(self.training, self.group, mine=mine)
        return {}

    def _with_early_core(self, finding: Finding, whole: dict[str, Any]) -> Finding:
        """On an accelerator a replay on other data could cost the device, and so the core is written twice."""
        if self.training.index().device.type == "cpu" or not self._may_replay():
            return finding
        return replace(finding, core_path=self._with_core(finding, whole).core_path)

    def _with_core(self, finding: Finding, whole: dict[str, Any]) -> Finding:
        cores, origin = self.cores, self.trace.origin
        call = self._call_of(origin) if cores and origin and finding.phase else None
        finding = replace(finding, notes=tuple(dict.fromkeys((*finding.notes, *self.notes))))
        if cores is None:
            return finding
        alone = self.group is None and _ranks.world_size() > 1
        name = f"step-{finding.step}" + f"-rank-{finding.rank}" * alone
        refused = self.trace.refusal.call if self.trace.refusal else None
        refused = refused if refused and refused.schema.gives_tensors else None  # linalg's check has only a code
        return cores.write(name, finding, self.record, Evidence(self.trace, call, refused, whole))
