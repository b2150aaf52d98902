"""What an explainer is given of a step that has failed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sapwood import _torch
from sapwood.guard.blame import raised
from sapwood.guard.blame.trace import Trace
from sapwood.guard.core.write import CoreDirectory
from sapwood.guard.explain.evidence.usual import Usual
from sapwood.guard.explain.evidence.witness import Witness
from sapwood.guard.finding import Finding
from sapwood.guard.history.steps import Step
from sapwood.guard.step.record import StepRecord
from sapwood.guard.step.verdict import Fault


@dataclass(frozen=True)
class Failure:
    record: StepRecord
    fault: Fault
    cores: CoreDirectory | None
    with_history: Callable[[Finding], Finding]
    """Adds what the run as a whole shows, before the core is written."""
    was_cut_short: bool = False
    """Whether the step was left in the middle, by its own exception or by the guard's."""
    began_damaged: bool = False
    """Whether the weights held a NaN or Inf before the first step."""
    live: Trace | None = None
    """The trace of the live step, under `every_op`."""
    may_undo: bool = True
    dumps_errors: bool = False
    history: Sequence[Step] = ()
    witness: Witness = field(default_factory=Witness)
    usual: Usual = field(default_factory=Usual)

    @property
    def replayable_error(self) -> BaseException | None:
        """Give the step's exception, if it raised one and left a device and memory to replay with."""
        error = self.fault.error
        if error is None or raised.has_lost_the_device(error) or _torch.is_out_of_memory(error):
            return None
        return error
