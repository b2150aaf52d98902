"""Findings that name no operator: what is known all the same, and how to learn more."""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.guard.blame.trace import Trace
from sapwood.guard.finding import Finding
from sapwood.guard.replay.lockstep import Abandoned
from sapwood.guard.report import wording
from sapwood.guard.step.damage import Damage
from sapwood.guard.step.record import AppliedUpdate

SNAPSHOT = "run with snapshot=True (--snapshot), which undoes such a step and names the operator"
JOINING = "under DDP.join the ranks cannot communicate, so this rank can detect another's fault but not explain it"
NOT_MET = "the other ranks did not reach this point of the step, so this rank checked only its own batch"
GAVE_ZEROS = "other ranks may be waiting inside optimizer.step(), so it was run with this rank's gradients zeroed"
_EVERY_OP = "run with every_op=True (--every-op), which traces the live step"


def in_other_threads(finding: Finding) -> Finding:
    origin = "unknown: a part of the forward pass ran in other threads or before the step, where it cannot be seen"
    return replace(finding, reproduced=True, origin=origin, fix="run all of it once inside the step, in one thread")


def in_weights(
    finding: Finding, damage: Sequence[Damage], updates: Sequence[AppliedUpdate], *, by_update: bool
) -> Finding:
    """For weights that were overwritten, so that no replay can begin where the step did."""
    hit = [d.name if d.kind == "parameter" else d.name.rpartition(".")[0] for d in damage if d.in_weights]
    leaf = hit[0] if hit else None
    by = "the optimizer's update of" if by_update else "the step's own write to"
    because = wording.bad_setting(updates) if by_update else None
    doubt = ", unless other code wrote to it since the last step" * (by_update and not because)
    fix = f"go back to a checkpoint, and {SNAPSHOT}"
    return replace(finding, phase="optimizer", leaf=leaf, origin=f"{by} {leaf}{doubt}", because=because, fix=fix)


def with_no_backward_pass(finding: Finding) -> Finding:
    origin = "not watched: no backward pass was seen in this step, as when a CUDA graph's replay writes the gradients"
    return replace(finding, origin=origin, fix="run this step without the CUDA graph to get an explanation")


def only_compiled(finding: Finding) -> Finding:
    origin = "unknown: only the compiled run fails; the same step is finite when it runs eagerly"
    return replace(finding, origin=origin, fix="compile smaller parts, or try backend='aot_eager'")


def with_hidden_dropout(finding: Finding) -> Finding:
    origin = "unknown: not reproduced; cuDNN's dropout between recurrent layers draws other numbers in a replay"
    return replace(finding, origin=origin, fix="pass every_op=True to the Guard, to trace the live step")


def not_traced(finding: Finding, trace: Trace) -> Finding:
    if trace.damage and trace.link is None:
        origin = "not a torch operator: the value was made in Python, in NumPy or by an extension"
        return replace(finding, reproduced=True, origin=origin)
    if trace.is_out_of_memory:
        origin = f"unknown: there is too little memory to replay the step ({trace.failure})"
        return replace(finding, origin=origin, fix="use guard.replay on a machine with more memory")
    if isinstance(trace.outcome.error, Abandoned):
        return replace(finding, origin=f"unknown: the replay was stopped, because {trace.outcome.error}")
    how = f"raised {trace.failure}" if trace.failure else "did not fail the same way"
    is_late = finding.weights == "updated"
    fix = f"{SNAPSHOT}, since this replay ran on the updated weights" if is_late else _EVERY_OP
    return replace(finding, origin=f"unknown: not reproduced; the replay {how}", fix=fix)
