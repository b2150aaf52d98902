"""From a failed step to its finding. Each kind of failure has an explainer, in a file of its own."""

from sapwood.guard.explain.cut import CutGraphExplainer
from sapwood.guard.explain.damage import DamageExplainer
from sapwood.guard.explain.device import LostDeviceExplainer
from sapwood.guard.explain.dtypes import DtypesExplainer
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.failure import Failure
from sapwood.guard.explain.freed import FreedGraphExplainer
from sapwood.guard.explain.inplace import InPlaceExplainer
from sapwood.guard.explain.inquiry import Explainer, Inquiry
from sapwood.guard.explain.loader import LoaderExplainer
from sapwood.guard.explain.memory import MemoryExplainer
from sapwood.guard.explain.optimizer import OptimizerStateExplainer
from sapwood.guard.explain.placement import PlacementExplainer
from sapwood.guard.explain.raised import RaisedOverNaNExplainer
from sapwood.guard.explain.refused import RefusedValueExplainer
from sapwood.guard.explain.shapes import ShapesExplainer
from sapwood.guard.explain.survived import SurvivedExplainer
from sapwood.guard.explain.unexplained import UnexplainedErrorExplainer
from sapwood.guard.finding import Finding

__all__ = ["Failure", "Inquiry", "explain", "is_everyday"]

_EXPLAINERS: tuple[Explainer, ...] = (
    SurvivedExplainer(),
    DamageExplainer(),
    LostDeviceExplainer(),
    MemoryExplainer(),
    LoaderExplainer(),
    OptimizerStateExplainer(),
    InPlaceExplainer(),
    FreedGraphExplainer(),
    CutGraphExplainer(),
    PlacementExplainer(),
    RaisedOverNaNExplainer(),
    RefusedValueExplainer(),
    # The next two come after those, since a value may decide a shape, or be too large for its dtype.
    DtypesExplainer(),
    ShapesExplainer(),
    UnexplainedErrorExplainer(),
)


def is_everyday(error: BaseException) -> bool:
    """Tell, from the exception alone, whether it may be about a mistake in the code or a lack of memory."""
    return any(isinstance(each, EverydayExplainer) and each.recognises(error) for each in _EXPLAINERS)


def explain(inquiry: Inquiry) -> Finding | None:
    """Ask the explainers that match the failure in turn, until one has a finding."""
    for explainer in _EXPLAINERS:
        if explainer.matches(inquiry.failure) and (finding := explainer.explain(inquiry)) is not None:
            return finding
    return None
