"""From a failed step to its finding. Each kind of failure has an explainer, in a file of its own."""

from sapwood.guard.explain.damage import DamageExplainer
from sapwood.guard.explain.device import LostDeviceExplainer
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.inquiry import Explainer, Inquiry
from sapwood.guard.explain.raised import RaisedOverNaNExplainer
from sapwood.guard.explain.refused import RefusedValueExplainer
from sapwood.guard.explain.survived import SurvivedExplainer
from sapwood.guard.explain.unexplained import UnexplainedErrorExplainer
from sapwood.guard.finding import Finding

__all__ = ["Failure", "Inquiry", "explain"]

_EXPLAINERS: tuple[Explainer, ...] = (
    SurvivedExplainer(),
    DamageExplainer(),
    LostDeviceExplainer(),
    RaisedOverNaNExplainer(),
    RefusedValueExplainer(),
    UnexplainedErrorExplainer(),
)


def explain(inquiry: Inquiry) -> Finding | None:
    """Ask the explainers that match the failure in turn, until one has a finding."""
    for explainer in _EXPLAINERS:
        if explainer.matches(inquiry.failure) and (finding := explainer.explain(inquiry)) is not None:
            return finding
    return None
