"""A step that has put a NaN or Inf into its gradients, its result, a buffer or the weights."""

from sapwood.guard import recovery
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.finding import Finding


class DamageExplainer:
    """Undoes the step, and follows the damage back. Ranks that share the step go through this together."""

    def matches(self, failure: Failure) -> bool:
        return failure.fault.error is None and failure.fault.survival is None

    def explain(self, inquiry: Inquiry) -> Finding:
        by_update = inquiry.is_hit_by_update()
        with recovery.schedule_kept(inquiry.training):
            inquiry.undo()
            inquiry.trace_damage(replays=not by_update)
            return inquiry.completed(inquiry.agreed(inquiry.with_origin(by_update=by_update)))
