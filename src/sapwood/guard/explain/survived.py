"""A NaN or Inf that the run goes on from. It is explained, and nothing is undone."""

from dataclasses import replace

from sapwood import _ranks
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.finding import Finding
from sapwood.guard.step.verdict import Survival


class SurvivedExplainer:
    def matches(self, failure: Failure) -> bool:
        return failure.fault.survival is not None

    def explain(self, inquiry: Inquiry) -> Finding | None:
        fault, index = inquiry.failure.fault, inquiry.training.index()
        is_alone = inquiry.group is None and _ranks.world_size() > 1
        by_update = inquiry.is_hit_by_update()
        # A sharded model's replay needs the other ranks, and one that ends half way would upset the live step.
        inquiry.trace_damage(replays=not by_update and not (is_alone and index.sharded))
        if is_alone and index.replicated and not inquiry.trace.damage:
            return None  # DDP has brought it from another rank, which explains it
        finding = inquiry.with_origin(by_update=by_update)
        finding = inquiry.completed(inquiry.agreed(finding))
        if fault.survival is Survival.WARNED and fault.is_fatal and any(d.kind == "gradient" for d in fault.damage):
            return replace(finding, weights="damaged")  # as they are about to be
        return finding
