"""An exception that a NaN or Inf has caused: in a distribution, a solver, or the script's own assert."""

from sapwood.guard import recovery
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.finding import Finding


class RaisedOverNaNExplainer:
    """Explains the exception as that value's birth, and undoes the step as after any fault."""

    def matches(self, failure: Failure) -> bool:
        return failure.replayable_error is not None

    def explain(self, inquiry: Inquiry) -> Finding | None:
        cause = inquiry.cause_of_error()
        if cause.origin is None:
            return None
        inquiry.trace = cause
        if not inquiry.failure.may_undo:
            with recovery.weights_rewound(inquiry.record):
                return inquiry.completed(inquiry.with_origin(by_update=False))
        with recovery.schedule_kept(inquiry.training):
            inquiry.undo()
            return inquiry.completed(inquiry.with_origin(by_update=False))
