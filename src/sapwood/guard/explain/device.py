"""A device-side assert, after which every call on that device fails."""

from sapwood.guard.blame import raised
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Inquiry

_NOTE = (
    "Sapwood: after a device-side assert the device is unusable, so nothing can be replayed. Run again with "
    "every_op=True (sapwood run --every-op), which checks indices and ranges before each launch, and names the bad "
    "value."
)


class LostDeviceExplainer:
    """Has no finding to give, and says on the exception how to get one."""

    def matches(self, failure: Failure) -> bool:
        return failure.fault.error is not None and raised.has_lost_the_device(failure.fault.error)

    def explain(self, inquiry: Inquiry) -> None:
        assert inquiry.failure.fault.error is not None
        inquiry.failure.fault.error.add_note(_NOTE)
