"""A finite value that torch refuses, such as a label out of range or a singular matrix."""

from sapwood.guard import recovery
from sapwood.guard.blame import raised
from sapwood.guard.blame.trace import Trace
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.finding import Finding
from sapwood.guard.report import errors


class RefusedValueExplainer:
    """Names the call and the samples. The state stays as the live step left it."""

    def matches(self, failure: Failure) -> bool:
        error = failure.replayable_error
        return error is not None and raised.came_out_of_torch(error)

    def explain(self, inquiry: Inquiry) -> Finding | None:
        error, cause = inquiry.failure.fault.error, inquiry.cause_of_error()
        if error is None or cause.refusal is None:
            return None
        with recovery.weights_rewound(inquiry.record):
            finding = errors.with_refusal(inquiry.bare_finding(), cause.refusal, error)
            inquiry.trace = cause
            if cause.refusal.value is not None:
                finding = inquiry.with_early_core(finding)
            finding = inquiry.with_samples(finding)
            # With no value to name and no sample that stands out, the error may be about a shape or a type.
            if cause.refusal.value is None and not inquiry.samples.stand_out:
                inquiry.trace = Trace()
                return None
            return inquiry.with_core(finding)
