"""What follows a failed step: undo it, find its origin and its guilty rows, agree on them, and write its core."""

import dataclasses
import traceback
from dataclasses import dataclass

from sapwood import _ranks
from sapwood._observe.sites import is_users
from sapwood.guard import damage, dump, report, samples
from sapwood.guard.finding import Finding, Weights, noted
from sapwood.guard.live import Live
from sapwood.guard.replay import Outcome, Stage

_SNAPSHOT = "pass snapshot=True to the Guard: it then undoes such a step and names the operator"
_EVERY_OP = "pass every_op=True to the Guard, to trace the live step; give any other state that it reads as state="


@dataclass
class Inquest:
    """The investigation of one failed call. Ranks that share the step go through it together."""

    live: Live
    folder: dump.Folder | None

    def hold(self) -> Finding:
        live, attempt = self.live, self.live.attempt
        self.damage = list(attempt.wounds)
        traced = live.tracer.outcome(attempt) if live.tracer and not attempt.overflowed else None
        self.hit = self._hit_by_update()
        rates = [(group, group["lr"]) for o in live.subject.optimizers for group in o.param_groups if "lr" in group]
        self._undo()
        with live.stage() as stage:
            outcome = traced or (Outcome() if self.hit else self._replay(stage))
            finding = self._finding(stage, outcome)
            finding = self._agreed(finding, outcome)
            mine = not attempt.shared or finding.rank == _ranks.rank()
            if finding.phase in ("input", "forward", "backward") and finding.weights != "damaged":
                if mine and outcome.hop is not None:
                    finding = samples.with_samples(finding, live, stage, outcome.hop.origin, self.damage)
                else:
                    samples.assist(live, stage, finding.rank)
            if self.folder is not None:
                stage.rewind()
                held = dump.gather(live.subject, mine=mine)
                if mine:
                    finding = self.folder.dump(stage, finding, outcome, held, f"step-{live.number}")
        for group, rate in rates:  # a scheduler goes on from where the step left it, even after a snapshot's undo
            group["lr"] = rate
        return _ranks.gather(finding)[finding.rank] if attempt.shared else finding

    def _hit_by_update(self) -> bool:
        """Whether an update damaged weights of which there is no copy, so that a replay could show nothing."""
        live, attempt = self.live, self.live.attempt
        if not attempt.damaged or live.snapshot is not None:
            return False
        stepped = {id(parameter) for parameters in attempt.updated.values() for parameter in parameters}
        hit = any(d.kind == "optimizer state" or id(tensor) in stepped for d, tensor in attempt.wounds.items())
        hit, before = attempt.agree(hit, live.began_damaged)
        return hit and not before

    def _undo(self) -> None:
        live, attempt = self.live, self.live.attempt
        if live.subject.optimizers or any(d.kind == "gradient" for d in self.damage) or attempt.shared:
            live.subject.drop_gradients()  # else this is an evaluation, and they are the training's
        attempt.wounds.clear()  # they hold the gradients, and a replay needs that memory
        live.entry.undo()
        self.damaged = attempt.damaged
        if live.snapshot is not None:
            live.snapshot.restore()
            still = damage.in_parameters(live.subject) | damage.in_optimizer_state(live.subject)
            (self.damaged,) = attempt.agree(bool(still))

    def _replay(self, stage: Stage) -> Outcome:
        try:
            return stage.replay(self.damage, record=self.folder is not None)
        except Exception as error:  # a defect of ours must not hide the fault
            return Outcome(error=f"{type(error).__name__}: {error}")

    def _finding(self, stage: Stage, outcome: Outcome) -> Finding:
        """What this rank knows."""
        live, attempt = self.live, self.live.attempt
        changed = bool(attempt.updated) or outcome.wrote_weights
        weights: Weights = "damaged" if self.damaged else "updated" if changed and not live.snapshot else "intact"
        rank = _ranks.rank()
        undone = changed and live.snapshot is not None
        if attempt.overflowed and outcome.damage:  # the scaler kept the live gradients from us
            self.damage = outcome.damage
        title = report.headline(
            live.number, self.damage, weights, attempt.stopped, undone, rank if attempt.shared else None
        )
        finding = Finding(live.number, rank, weights=weights, headline=title, then=report.reached(self.damage) or None)
        by_hand = self.damaged and outcome.wrote_weights and not live.snapshot and not live.began_damaged
        again, raised, compiled = attempt.agree(bool(outcome.damage), bool(outcome.error), outcome.compiled)
        only_compiled = not (again or raised) and compiled and self._fails_compiled(stage)

        if outcome.hop is not None and outcome.hop.origin.phase != "remote" and not by_hand:
            finding = report.with_origin(finding, outcome.hop, outcome.hidden, outcome.damage)
            return noted(finding, _SNAPSHOT) if self.hit else finding
        if self.hit or by_hand:
            hit = [d.name if d.kind == "parameter" else d.name.rpartition(".")[0] for d in self.damage if d.in_weights]
            leaf = hit[0] if hit else None
            by = "the optimizer's update of" if self.hit else "the step's own write to"
            origin = f"{by} {leaf}" + ", unless other code wrote to it since the last step" * self.hit
            fix = f"go back to a checkpoint, and {_SNAPSHOT}"
            return dataclasses.replace(finding, phase="optimizer", leaf=leaf, origin=origin, fix=fix)
        if again:
            origin = "not an operator of torch's: the value was made in Python, in NumPy or by an extension"
            return dataclasses.replace(finding, reproduced=True, origin=origin)
        if only_compiled:
            origin = "unknown: only the compiled run fails; the same step is finite when it runs eagerly"
            return dataclasses.replace(finding, origin=origin, fix="compile smaller parts, or try backend='aot_eager'")
        how = f"raised {outcome.error}" if outcome.error else "did not fail the same way"
        fix = f"{_SNAPSHOT}, since this replay ran on the updated weights" if weights == "updated" else _EVERY_OP
        return dataclasses.replace(finding, origin=f"unknown: not reproduced; the replay {how}", fix=fix)

    def _fails_compiled(self, stage: Stage) -> bool:
        return self.live.attempt.agree(bool(stage.replay(self.damage, compiled=True).damage))[0]

    def _agreed(self, finding: Finding, outcome: Outcome) -> Finding:
        """The finding of the rank on which the value was born first, or else of one that has damage of its own."""
        if not self.live.attempt.shared:
            return finding
        born = outcome.hop.origin.order if outcome.hop and finding.phase else None
        own = any(d.kind != "gradient" for d in self.damage)
        claims = _ranks.gather(((born is None, born or 0, not own, not self.damage, finding.rank), finding))
        return min(claims, key=lambda claim: claim[0])[1]


def dump_error(live: Live, folder: dump.Folder, error: Exception) -> Finding:
    """Write a core for any other exception, and change nothing. Other ranks are not asked: they may be fine."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code)]
    file, line = (frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else (None, None)
    finding = Finding(
        live.number,
        _ranks.rank(),
        file=file,
        line=line,
        weights="updated" if live.attempt.updated else "intact",
        headline=f"step {live.number} raised {type(error).__name__}: {str(error)[:400]}",
        origin="an exception, not a NaN or Inf",
        source=report.quote(file, line),
    )
    name = f"step-{live.number}" + (f"-rank-{finding.rank}" if _ranks.world_size() > 1 else "")
    with live.stage() as stage:
        stage.rewind()
        return folder.dump(stage, finding, Outcome(), dump.gather(live.subject, mine=None), name)
