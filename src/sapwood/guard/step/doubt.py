"""Bad gradients that a script may yet deal with by itself, as this one does:

    loss.backward()
    if not clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.zero_grad()
        continue

A watch reads gradients that the loop is about to clear or overwrite, and if they are bad, the step holds a doubt. Where
code that the watch does not know may go on to use them, the doubt copies the weights first, and reads them afterwards.
A doubt ends in one of two ways. The weights are spoilt, so they are put back and the step is stopped. Or the bad
gradients are gone, and the fault is one that the run has survived.
"""

from torch.optim import Optimizer

from sapwood._loop.index import ModelIndex
from sapwood._loop.training import Training
from sapwood._ranks import Group, on_any
from sapwood.guard.step import damage
from sapwood.guard.step.damage import DamagedTensors
from sapwood.guard.step.inputs import Source
from sapwood.guard.step.progress import Progress, Subject
from sapwood.guard.step.snapshots import WeightSnapshot
from sapwood.guard.step.verdict import Survival


class Doubt:
    """`found` are the bad gradients or losses.

    `is_in_grad` is False for the results of `autograd.grad`, since nothing shows when the script has dropped those.
    """

    def __init__(self, found: DamagedTensors, training: Training, *, is_in_grad: bool = True) -> None:
        self.found = found
        self._is_in_grad = is_in_grad
        self._members = [*training.models, *training.optimizers]
        """Kept alive, since a replay needs them also if the loop ends and drops them."""
        self.weights: WeightSnapshot | None = None
        """A copy from before the script could use the gradients."""
        self.source: Source | None = None
        """The step as it was then. A loop that updates by hand is at its next batch when the weights are read."""

    def copy_weights_of(self, optimizer: Optimizer) -> None:
        """Prepare for an update by an optimizer that may or may not pass the gradients on."""
        self.weights = WeightSnapshot((), [optimizer], on_host=True)

    def copy_trained_weights(self, index: ModelIndex, source: Source) -> None:
        """Prepare for an update by hand."""
        trained = [parameter for parameter in index.parameters if parameter.requires_grad]
        self.source = source.rerun()
        self.weights = WeightSnapshot(trained, (), on_host=True)

    def restore_if_spoilt(self, subject: Subject, group: Group | None) -> bool:
        """Put the copied weights back if those of any rank have a new NaN or Inf, and return whether they had."""
        if self.weights is None:
            return False
        spoilt = damage.in_parameters(subject.training, subject.on_purpose)
        is_spoilt = any(each.name not in subject.on_purpose.at_first for each in spoilt)
        if not on_any(group, is_spoilt)[0]:
            return False
        self.weights.restore()
        return True

    def survival(self, subject: Subject, progress: Progress) -> Survival | None:
        """Say how the run has survived: the bad gradients are gone, or the update has passed without them.

        None means that they are still waiting for an update.
        """
        training, index = subject.training, subject.plan.index
        unowned = set(map(id, index.unowned)) if training.optimizers else set()
        waiting = progress.new_gradients(p for p in index.parameters if id(p) not in unowned)
        if not self._is_in_grad or not damage.in_gradients(training, waiting):
            return Survival.HANDLED
        return Survival.UNUSED if progress.updates else None
