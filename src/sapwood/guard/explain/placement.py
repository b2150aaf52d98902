"""A call whose operands are on different devices, as in "Expected all tensors to be on the same device"."""

from sapwood._observe.sites import Site
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.evidence import operands
from sapwood.guard.explain.evidence.lineage import Operation, TensorVersion, first_with
from sapwood.guard.explain.evidence.names import Name
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, as_subject


class PlacementExplainer(EverydayExplainer):
    """Follows the operand that was left behind to where it came from, and says why `.to()` has missed it."""

    def recognises(self, error: BaseException) -> bool:
        """Accept one from any frame, since the kernels of a backend may be Python."""
        return isinstance(error, RuntimeError) and any(word in str(error) for word in ("device", "weight type"))

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        call = inquiry.lineage().failed
        pair = None if call is None else _odd_and_usual(call)
        if call is None or pair is None:
            return None
        odd, usual = pair
        source = first_with(odd, lambda value: value.device)
        origin, site = operands.source_of(source)
        verb = "it is" if source.maker is None else "it makes a tensor"
        because = f"{verb} on {odd.device}, and is combined with one on {usual.device}"
        fix = f"move it with .to({str(usual.device)!r})"
        if source.name is not None and source.name.kind != "variable":
            reason, fix = _why_left_behind(source.name, inquiry, usual)
            because += f": {reason}"
        elif source.maker is not None and not source.maker.inputs:
            fix = "pass device= to that call, with the other tensor's device"
        given = ", ".join(f"{operands.label(value, call)} on {value.device}" for value in (usual, odd))
        seen: list[tuple[str, Site | None]] = [(f"{as_subject(call.site)} was given {given}", call.site)]
        seen[:0] = operands.first_use(source, site, call.site)
        return Diagnosis(origin, site, because, seen, fix, leaf=source.name and source.name.text)


def _odd_and_usual(call: Operation) -> tuple[TensorVersion, TensorVersion] | None:
    """Give an operand on the wrong device, and one on the right one: an accelerator, and the weights' if they have one.

    A single number on the CPU may meet a tensor on any device.
    """
    placed = [value for value in call.inputs if value.shape or value.device.type != "cpu"]
    if not placed:
        return None
    usual = max(placed, key=lambda value: (value.device.type != "cpu", value.is_weight))
    return next(((value, usual) for value in placed if value.device != usual.device), None)


def _why_left_behind(name: Name, inquiry: Inquiry, usual: TensorVersion) -> tuple[str, str]:
    """Give the reason and the advice for a tensor that a model holds."""
    if name.kind == "attribute":
        reason = "it is a plain attribute, not a buffer, so the model's .to() does not move it"
        return reason, "make it a buffer with register_buffer, or an nn.Parameter if it is to be trained"
    if name.kind == "unregistered":
        kind = "Dict" if isinstance(name.container, dict) else "List"
        holder = f"nn.Parameter{kind}" if name.text.endswith("]") else f"nn.Module{kind}"
        reason = f"it is in a plain {type(name.container).__name__}, which the model's .to() and .parameters() ignore"
        return reason, f"keep them in an {holder}"
    if usual.device in inquiry.training.index().devices:
        return "other weights have been moved, and this one has not", "create all layers before calling .to()"
    return "no weight of the model is on that device", f"move the model with .to({str(usual.device)!r})"
