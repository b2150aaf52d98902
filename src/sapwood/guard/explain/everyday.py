"""The base of the explainers for errors that are mistakes in the code: a shape, a dtype, a graph, a sample, memory.

Such an explainer only reads. The exception goes on, and the state stays as the live step left it.
"""

from sapwood.guard import recovery
from sapwood.guard.blame import raised
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.finding import Finding
from sapwood.guard.report.diagnosis import Diagnosis


class EverydayExplainer:
    def recognises(self, error: BaseException) -> bool:
        """Tell, from the exception alone, whether it may be of this kind. The evidence decides."""
        raise NotImplementedError

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        """Say what is wrong, or give None if there is nothing to add to the traceback."""
        raise NotImplementedError

    def may_write_core(self, inquiry: Inquiry) -> bool:
        return True

    def matches(self, failure: Failure) -> bool:
        error = failure.fault.error
        return error is not None and not raised.has_lost_the_device(error) and self.recognises(error)

    def explain(self, inquiry: Inquiry) -> Finding | None:
        error, diagnosis = inquiry.failure.fault.error, None
        assert error is not None
        with inquiry.stage("looking for the mistake"):
            diagnosis = self.diagnose(inquiry, error)
        if diagnosis is None:
            return None
        finding = diagnosis.added_to(inquiry.finding_of_error(), is_reproduced=inquiry.has_raised_again)
        if not self.may_write_core(inquiry):
            return finding
        with recovery.weights_rewound(inquiry.record):
            return inquiry.with_core(finding)


def is_torchs_with(error: BaseException, *words: str) -> bool:
    """Tell whether torch raised `error`, and its message has any of these words, which are in lower case."""
    message = str(error).lower()
    return isinstance(error, Exception) and any(word in message for word in words) and raised.came_out_of_torch(error)
