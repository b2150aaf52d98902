"""An exception that no other explainer could explain."""

from sapwood.guard import recovery
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.finding import Finding
from sapwood.guard.report import errors


class UnexplainedErrorExplainer:
    """Says if the search itself has failed, and under `dump_errors` writes a core all the same."""

    def matches(self, failure: Failure) -> bool:
        return failure.replayable_error is not None

    def explain(self, inquiry: Inquiry) -> Finding | None:
        failure, error = inquiry.failure, inquiry.failure.fault.error
        assert error is not None
        if inquiry.notes:
            error.add_note(f"Sapwood could not analyse this error: {inquiry.notes[0]}")
        if not (failure.dumps_errors and failure.cores is not None and isinstance(error, Exception)):
            return None
        with recovery.weights_rewound(inquiry.record):
            return inquiry.with_core(errors.unexplained(inquiry.bare_finding(), error))
