"""The stages that explainers are made of: undo the step, find the origin and the samples, try advice, write the core.

Any stage may fail, for lack of memory above all. The finding then says so, and the other stages go on.
"""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

from torch.nn.parallel import DistributedDataParallel

from sapwood import _random, _ranks, _signals, _torch
from sapwood._ranks import on_any
from sapwood.guard import recovery
from sapwood.guard.blame import raised
from sapwood.guard.blame.healing import element_that_reaches
from sapwood.guard.blame.taint import Origin, OriginCall
from sapwood.guard.blame.trace import Trace, find_origin, origin_call
from sapwood.guard.core.write import Evidence
from sapwood.guard.explain.evidence.lineage import Dataflow
from sapwood.guard.explain.evidence.tracing import lineage_of
from sapwood.guard.explain.evidence.usual import ShapeChange
from sapwood.guard.explain.failure import Failure
from sapwood.guard.finding import Finding, Weights, noted
from sapwood.guard.replay.replayer import Replayer, assist
from sapwood.guard.report import errors, further, unknown, wording
from sapwood.guard.report.causes import Explanation
from sapwood.guard.samples.search import Narrowed, Samples, SampleSearch, narrowed


class Explainer(Protocol):
    """Knows one kind of failure."""

    def matches(self, failure: Failure) -> bool:
        """Tell, with no replay, whether the failure may be of this kind."""

    def explain(self, inquiry: "Inquiry") -> Finding | None:
        """Give the finding, or None if the failure turns out to be of another kind."""


class Inquiry:
    """Holds what has been found out about one failure, so that no explainer repeats another's replays."""

    def __init__(self, failure: Failure) -> None:
        self.failure, self.record = failure, failure.record
        self.training, self.group = failure.record.training, failure.record.group
        self.notes: list[str] = []
        """The stages that have failed, and what else the finding is to mention."""
        self.trace = Trace()
        """What the finding and the core rest on."""
        self.samples = Samples()
        self.has_undone = False
        self._fault = failure.fault
        self._damage = list(failure.fault.damage)
        self._recovery = recovery.Recovery(still_damaged=failure.fault.in_weights)
        self._replayer: Replayer | None = None
        self._cause: Trace | None = None
        self._part: Narrowed | None = None
        self._explanation: Explanation | None = None
        self._has_rivals = False
        self._lineages: dict[bool, Dataflow] = {}

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Turn an exception in the block into a note."""
        try:
            yield
        except Exception as error:
            if _signals.came_from_a_handler(error):
                raise
            self.notes.append(f"{name} failed with {errors.summary(error)}")

    # Undoing and replaying

    def is_hit_by_update(self) -> bool:
        """Tell whether an update has damaged weights of which there is no copy. No replay can show anything then."""
        if not self._fault.in_weights or self.record.snapshot is not None:
            return False
        is_hit, began_damaged = on_any(self.group, recovery.is_hit_by_update(self.record), self.failure.began_damaged)
        return is_hit and not began_damaged

    def undo(self) -> None:
        with _signals.signals_held(), self.stage("undoing the step"):
            self._recovery = recovery.undo(self.record, self._fault, was_cut_short=self.failure.was_cut_short)
        self.has_undone = True
        (still_damaged,) = on_any(self.group, self._recovery.still_damaged)
        self._recovery = replace(self._recovery, still_damaged=still_damaged)

    def trace_damage(self, *, replays: bool) -> None:
        """Follow the damage back to its origin, in the live trace if there is one, and otherwise in a replay."""
        with self.stage("the replay"):
            self._replayer = Replayer.of(self.record)
            if self.failure.live is not None:
                self.trace = self.failure.live
            elif replays:
                self.trace = self._traced(self._replayer)

    def _traced(self, replayer: Replayer) -> Trace:
        record = self.failure.cores is not None
        trace = find_origin(replayer, self._damage or None, record=record)
        if not trace.is_out_of_memory:
            return trace
        part = narrowed(replayer, self._damage, trace.outcome.layouts, record=record)
        if part is None:
            return trace
        self._part, self._replayer = part, part.replayer
        rows = f"rows {part.rows[0]} to {part.rows[-1]} of {part.batch.size}"
        self.notes.append(f"memory was low, so only {rows} were replayed; tensor positions are relative to these rows")
        return part.trace

    def cause_of_error(self) -> Trace:
        """Replay a step that raised, once. The trace is empty if nothing points to a value as the cause."""
        error = self._fault.error
        assert error is not None
        if self._cause is None:
            self._cause = Trace()
            with self.stage("the replay"):
                if self._damage or raised.is_suspect(error):
                    self._replayer = Replayer.of(self.record)
                    self._replayer.ends_at_backward = self._has_ddp_waiting(error)
                    with recovery.weights_rewound(self.record):
                        self._cause = raised.find_cause(self._replayer, error, record=self.failure.cores is not None)
        return self._cause

    def lineage(self, *, tries_casts: bool = False) -> Dataflow:
        """Replay a step that raised, to see who made each tensor. The lineage is empty if it cannot be replayed."""
        error = self._fault.error
        assert error is not None
        if tries_casts not in self._lineages:
            self._lineages[tries_casts] = Dataflow()
            retake = self.failure.witness.retake(error)
            if retake is not None:
                replayer = Replayer.of(self.record._replace(source=retake.rerun))
                replayer.ends_at_backward = self._has_ddp_waiting(error)
                with recovery.weights_rewound(self.record):
                    self._lineages[tries_casts] = lineage_of(replayer, retake, error, tries_casts=tries_casts)
        return self._lineages[tries_casts]

    @property
    def has_raised_again(self) -> bool:
        return any(lineage.has_raised for lineage in self._lineages.values())

    def change_in_batch(self) -> ShapeChange | None:
        """Tell how the step's latest batch differs from those of the steps that worked."""
        batches = self.failure.witness.batches()
        return self.failure.usual.change_in(batches[0]) if batches else None

    def _has_ddp_waiting(self, error: BaseException) -> bool:
        """Tell whether DDP may have ended a forward pass, and would take a replay's backward pass for its own."""
        codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_replicated = bool(self.training.index().replicated)
        return is_replicated and not self._damage and DistributedDataParallel.forward.__code__ not in codes

    # The origin

    def bare_finding(self) -> Finding:
        """Give what is known with no origin."""
        record, fault = self.record, self._fault
        if fault.overflowed and self.trace.damage:  # the scaler kept the live gradients from us
            self._damage = self.trace.damage
        has_changed = bool(record.updates or self.trace.outcome.written - self._recovery.put_back)
        is_restored = self.has_undone and record.snapshot is not None
        weights: Weights = "intact"
        if self._recovery.still_damaged:
            weights = "damaged"
        elif has_changed and not is_restored:
            weights = "updated"

        what = wording.made(self._damage) if fault.error is None else f"raised {errors.summary(fault.error)}"
        what += self._which_rank()
        if fault.survival is None:
            headline = wording.headline(record.number, what, weights, fault.stopped, has_changed and is_restored)
        else:
            headline = f"step {record.number} {what}. {fault.survival.value}"
        finding = Finding(
            record.number,
            _ranks.rank(),
            weights=weights,
            headline=headline,
            then=wording.reached(self._damage) or None,
            error=None if fault.error is None else type(fault.error).__name__,
            survived=fault.survival is not None,
        )
        if fault.error is None and (note := self._why_alone()):
            finding = noted(finding, note)
        if fault.in_weights and weights != "damaged" and not is_restored:
            finding = noted(finding, "what the step itself had written to the damaged weights was undone")
        return finding

    def finding_of_error(self) -> Finding:
        """Give what is known with no origin of an error that is no NaN's. Its headline leaves out the weights."""
        assert self._fault.error is not None
        headline = f"step {self.record.number} raised {errors.summary(self._fault.error)}{self._which_rank()}."
        return replace(self.bare_finding(), headline=headline)

    def _which_rank(self) -> str:
        if self.group is None:
            return f" on rank {_ranks.rank()}" if _ranks.world_size() > 1 else ""
        is_born_here = self.trace.origin is not None and self.trace.origin.phase != "remote"
        return f", starting on rank {_ranks.rank()}" if is_born_here else ""

    def _why_alone(self) -> str | None:
        """Say why a rank of a parallel model explains a fault without the others."""
        index = self.training.index()
        if self.group is not None or _ranks.world_size() == 1:
            return None
        if any(map(_torch.is_joining, index.replicated)):
            return unknown.JOINING
        if index.sharded or (index.replicated and self._fault.survival is None):
            return unknown.NOT_MET
        if self._fault.stopped and self.record.updates:
            return unknown.GAVE_ZEROS
        return None

    def with_origin(self, *, by_update: bool) -> Finding:
        """Give what this rank knows of the origin."""
        finding, trace, record = self.bare_finding(), self.trace, self.record
        origin, outcome = trace.origin, trace.outcome
        has_no_good_weights = record.snapshot is None and not self.failure.began_damaged
        by_hand = bool(self._recovery.still_damaged and outcome.written and has_no_good_weights)
        with self.stage("the search for the origin"):
            if origin is not None and outcome.threaded and origin.phase in ("backward", "state"):
                return unknown.in_other_threads(finding)
            if origin is not None and origin.phase != "remote" and not by_hand:
                finding = self._explained(finding, self._call_of(origin))
                return noted(finding, unknown.SNAPSHOT) if by_update else finding
            if by_update or by_hand:
                return unknown.in_weights(finding, self._damage, record.updates, by_update=by_update)
            if not (trace.failure or trace.damage):
                if not record.has_backward and any(each.kind == "gradient" for each in self._damage):
                    return unknown.with_no_backward_pass(finding)
                if outcome.compiled and self._fails_compiled():
                    return unknown.only_compiled(finding)
                if any(map(_random.has_hidden_state, self.training.index().modules)):
                    return unknown.with_hidden_dropout(finding)
            return unknown.not_traced(finding, trace)
        return replace(finding, origin="unknown")

    def _call_of(self, origin: Origin) -> OriginCall | None:
        with self.stage("keeping the origin's inputs"):
            return origin.call if self._replayer is None else origin_call(self._replayer, origin)
        return None

    def _explained(self, finding: Finding, call: OriginCall | None) -> Finding:
        error = self._fault.error
        ending = wording.reached(self.trace.damage) if error is None else errors.name_of(error)
        finding, self._explanation = wording.with_origin(finding, self.trace, call, ending, self.record.updates)
        return finding

    def _fails_compiled(self) -> bool:
        if self._replayer is None or (self.group is not None and self._replayer.needs_others):
            return False
        with self._replayer.run(compiled=True) as outcome:
            return bool(outcome.like(self._damage))

    def agreed(self, finding: Finding) -> Finding:
        """Replay along with the other ranks, and then give the finding of the one on which the value was born first."""
        assist(self.group, self._replayer)
        if self.group is None:
            return finding
        born = self.trace.origin.order if self.trace.origin and finding.phase else None
        has_own_damage = any(each.kind != "gradient" for each in self._damage)
        order = (born is None, born or 0, not finding.reproduced, not has_own_damage, finding.rank)
        claims = self.group.gather((order, finding))
        self._has_rivals = sum(not has_no_origin for (has_no_origin, *_), _ in claims) > 1
        return min(claims, key=lambda claim: claim[0])[1]

    # Samples, advice and the core

    def completed(self, finding: Finding) -> Finding:
        """Add the samples, tried advice and a core, on the rank at fault. The others replay along, and then wait."""
        is_mine = finding.rank == _ranks.rank()
        whole = self._gathered(is_mine)
        origin = self.trace.origin
        if is_mine and origin is not None and finding.phase is not None and finding.weights != "damaged":
            finding = self.with_early_core(finding)
            if finding.phase in ("input", "forward", "backward"):
                finding = self.with_samples(finding)
            if self._replayer is not None and self._may_replay():
                with self.stage("trying the advice"):
                    finding = self._with_tried_advice(finding, origin, self._replayer)
        evidence = self._evidence(finding, whole) if is_mine else None
        assist(self.group, self._replayer)
        with _ranks.others_wait_without_timeout(self.group, works=is_mine):  # a large core can take many minutes
            if evidence is not None:
                with self.stage("reading the history"):
                    finding = self.failure.with_history(finding)
                finding = self._written(finding, evidence)
        if self.group is None:
            return finding
        return next(theirs for theirs in self.group.gather(finding if is_mine else None) if theirs is not None)

    def _may_replay(self) -> bool:
        """Tell whether samples and advice are worth replays of their own."""
        return self.failure.live is None and self._replayer is not None and not self._replayer.rerun.is_long

    def _with_tried_advice(self, finding: Finding, origin: Origin, replayer: Replayer) -> Finding:
        if origin.meets_a_mask and self._fault.error is None:
            finding = self._with_element_that_reaches(finding, origin, replayer)
        cause = self._explanation
        if cause is None or origin.site is None or replayer.ends_at_backward:
            return finding
        return further.advised(finding, cause, origin, replayer, self._damage, self.failure.history)

    def _with_element_that_reaches(self, finding: Finding, origin: Origin, replayer: Replayer) -> Finding:
        """Explain the one element that does the damage, where a mask hides the origin's others."""
        call = self._call_of(origin)
        if call is None:
            return finding
        position, born = call.position, call.born
        del call  # the replays need its memory
        alone = element_that_reaches(replayer, origin, position, born, self._damage)
        again = None if alone is None else self._call_of(origin)
        if alone is None or again is None:
            return finding
        return self._explained(finding, replace(again, born=alone))

    def with_samples(self, finding: Finding) -> Finding:
        with self.stage("the search for samples"):
            assert self._replayer is not None
            search = SampleSearch(
                self._replayer, self.trace, self._damage, self._fault.error, self._may_replay(), self._has_rivals
            )
            found = search.run(may_fetch=self._fault.survival is None)
            self.samples = self._part.in_whole_batch(found) if self._part else found
        return replace(finding, rows=self.samples.rows, indices=self.samples.indices, samples=self.samples.lines)

    def _gathered(self, is_mine: bool) -> dict[str, Any]:
        """Make the sharded tensors of a core whole, with all ranks."""
        with self.stage("gathering the shards"):
            if self.failure.cores is not None and self.group is not None:
                return self.failure.cores.gather(self.training, self.group, mine=is_mine)
        return {}

    def with_early_core(self, finding: Finding) -> Finding:
        """Write the core a first time, where a replay on other data could cost the device by an assert.

        Other ranks would have to wait for that inside a collective, so with them it is written only at the end.
        """
        if self.group is not None or not self.training.index().is_on_accelerator or not self._may_replay():
            return finding
        return replace(finding, core_path=self.with_core(finding).core_path)

    def with_core(self, finding: Finding) -> Finding:
        """Write the core of a rank that is on its own."""
        return self._written(finding, self._evidence(finding, {}))

    def _evidence(self, finding: Finding, whole: dict[str, Any]) -> Evidence:
        origin, call, refused = self.trace.origin, None, None
        if self.failure.cores is not None and origin is not None and finding.phase:
            call = self._call_of(origin)
        if self.trace.refusal is not None and self.trace.refusal.call is not None:
            refused = self.trace.refusal.call
        if refused is not None and not refused.schema.gives_tensors:  # linalg's check has only a code
            refused = None
        return Evidence(self.trace, call, refused, whole)

    def _written(self, finding: Finding, evidence: Evidence) -> Finding:
        finding = replace(finding, notes=tuple(dict.fromkeys((*finding.notes, *self.notes))))
        if self.failure.cores is None:
            return finding
        name = f"step-{finding.step}"
        if self.group is None and _ranks.world_size() > 1:
            name += f"-rank-{finding.rank}"
        return self.failure.cores.write(name, finding, self.record, evidence)
