"""An optimizer whose state no longer fits its weights, as after resuming from a checkpoint."""

import traceback

from torch import Tensor
from torch.optim import Optimizer

from sapwood._observe.frames import variables_of
from sapwood._observe.sites import FrameKind, Site, frame_kind, is_users
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis


class OptimizerStateExplainer(EverydayExplainer):
    """Compares each weight with its state. Nothing is replayed, since a replay leaves updates out."""

    def recognises(self, error: BaseException) -> bool:
        is_about_fit = any(word in str(error) for word in ("device", "size", "shape"))
        return isinstance(error, RuntimeError) and is_about_fit and _stepping(error) is not None

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        stepping = _stepping(error)
        assert stepping is not None
        optimizer, site = stepping
        names = {id(weight): name for name, weight in inquiry.training.named_parameters()}
        for weight, state in optimizer.state.items():
            if not isinstance(weight, Tensor) or not isinstance(state, dict):
                continue
            for key, value in state.items():
                if (misfit := _misfit(value, weight, error)) is not None:
                    name = names.get(id(weight), "a weight")
                    because, fix = misfit
                    return Diagnosis(f"the optimizer's {key} for {name}", site, because, fix=fix, leaf=name)
        return None


def _stepping(error: BaseException) -> tuple[Optimizer, Site | None] | None:
    """Find the optimizer whose update raised, and the line that stepped it. An error in its closure is not its own."""
    found: tuple[Optimizer, Site | None] | None = None
    site = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        kind = frame_kind(frame.f_code)
        if kind is FrameKind.STEP:
            found = variables_of(frame)["args"][0], site
        elif kind in (FrameKind.MODULE_CALL, FrameKind.ENGINE):
            found = None
        elif is_users(frame.f_code):
            site = Site("optimizer", "step", frame.f_code.co_filename, line)
    return found


def _misfit(value: object, weight: Tensor, error: BaseException) -> tuple[str, str] | None:
    """Give the reason and the advice, if a part of the state differs from its weight in what the error is about."""
    if not isinstance(value, Tensor) or not value.ndim:
        return None
    if "device" in str(error):
        if value.device == weight.device:
            return None
        because = f"it is on {value.device}, and the weight is on {weight.device}"
        return because, "move the model first, then load the optimizer's state, which follows the weights' device"
    # Adafactor and its kin keep statistics of rows and columns, which are meant to broadcast.
    is_factored = value.ndim < weight.ndim or 1 in value.shape
    if value.shape == weight.shape or is_factored:
        return None
    because = f"it is {list(value.shape)}, and the weight is {list(weight.shape)}"
    return because, "load only a state that was saved for these weights, in this order, or begin with a new optimizer"
