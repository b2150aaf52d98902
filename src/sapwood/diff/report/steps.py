"""Says what has parted first, by the step's records: the first weights, a setting, the gradients or the update."""

import math
import statistics

from sapwood._text import counted, listed
from sapwood.diff.compare.bits import updates_before
from sapwood.diff.compare.causes import Cause, Traced
from sapwood.diff.compare.limits import SIDES, Gap, Side
from sapwood.diff.compare.settings import Mismatch
from sapwood.diff.compare.steps import Parting
from sapwood.diff.records import Place, Setting, Step
from sapwood.diff.report.values import explain_cause
from sapwood.diff.report.verdict import Verdict, quoted


def explain(parting: Parting, traced: Traced | None, step: int) -> Verdict:
    """Say what has parted first. `step` is the number that the user knows the step by."""
    verdict = Verdict("differ", "", step)
    if parting.over("before"):
        _in_first_weights(verdict, parting, traced)
    elif parting.setting is not None and not parting.over("gradient"):
        _in_a_setting(verdict, parting.setting)
    elif parting.over("gradient"):
        _in_gradients(verdict, parting, traced)
    elif parting.over("after"):
        _in_the_update(verdict, parting)
    else:
        _in_a_buffer(verdict, parting)
    if parting.setting is not None and verdict.kind != "setting":
        verdict.add("also", _setting_text(parting.setting))
    assert verdict.kind is not None
    verdict.part_in(verdict.kind)
    return verdict


def _sides(parting: Parting) -> dict[Side, Step]:
    return {"a": parting.a, "b": parting.b}


def _in_first_weights(verdict: Verdict, parting: Parting, traced: Traced | None) -> None:
    gap = parting.over("before")[0]
    names = _unmatched(parting, gap)
    verdict.kind, verdict.name = "weights", (names["b"] or names["a"])[0]
    lines = []
    writes: dict[Side, list[Place]] = {"a": [], "b": []}
    for side in SIDES:
        if not names[side]:
            lines.append(f"{side}  has no such weights")
            continue
        lines.append(
            f"{side}  {listed(names[side], 3)}, with values of about {_spread(_sides(parting)[side], names[side][0])}"
        )
        writes[side] = traced.trace(side).writes.get(names[side][0], []) if traced else []
        lines += [f"   {quoted(place)}" for place in writes[side][:1]]
    verdict.add("first", *lines)
    verdict.places = [*writes["a"][:1], *writes["b"][:1], *writes["a"][1:], *writes["b"][1:]]
    loaders = [side for side, step in _sides(parting).items() if step.has_loaded]
    if len(loaders) == 1:
        verdict.add("also", f"only {loaders[0]} has called load_state_dict before this step")
        if verdict.step == 0:
            verdict.add("try", "if that resumes the other run, give a --steps that reaches its checkpoint")


def _unmatched(parting: Parting, gap: Gap) -> dict[Side, list[str]]:
    """Name a gap's parameters, with the constant ones last. Those are there only since they could not be told apart."""
    names: dict[Side, list[str]] = {}
    for side, step in _sides(parting).items():
        digests = {parameter.name: parameter.before for parameter in step.parameters}
        names[side] = sorted(getattr(gap, side), key=lambda name: digests[name].squares in (0, digests[name].count))
    return names


def _spread(step: Step, name: str) -> str:
    digest = next(parameter.before for parameter in step.parameters if parameter.name == name)
    return f"{digest.norm / math.sqrt(digest.count or 1):.2g}"


def _in_a_setting(verdict: Verdict, mismatch: Mismatch) -> None:
    verdict.kind, verdict.name = "setting", mismatch.name
    verdict.add("same", "the weights and their gradients")
    lines = [f"{mismatch.name}, for {mismatch.parameter}"]
    for side, group in zip(SIDES, (mismatch.a, mismatch.b), strict=True):
        lines.append(f"{side}  {_setting(group.settings[mismatch.name])} in {group.optimizer}")
        verdict.places += filter(None, [group.place])
    verdict.add("first", *lines)


def _setting_text(mismatch: Mismatch) -> str:
    ours, theirs = (_setting(group.settings[mismatch.name]) for group in (mismatch.a, mismatch.b))
    return f"{mismatch.name} is {ours} in a and {theirs} in b, for {mismatch.parameter}"


def without_effect_text(parting: Parting) -> str:
    what = "the optimizers are given other gradients" if parting.setting is None else _setting_text(parting.setting)
    return f"{what}, but the weights still agree"


def _setting(value: Setting) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(_setting, value))})"
    return str(value) if isinstance(value, bool) else f"{value:.7g}"


def _in_the_update(verdict: Verdict, parting: Parting) -> None:
    gaps = parting.over("after")
    verdict.kind, verdict.name = "update", (gaps[0].b or gaps[0].a)[0]
    verdict.add("same", "the weights before the update, their gradients, and the settings that both optimizers have")
    lines = [f"the new values of {listed([name for gap in gaps for name in gap.b or gap.a], 3)}"]
    for side, step in _sides(parting).items():
        group = next((group for group in step.groups if group.place), None)
        if group is None or group.place is None:
            lines.append(f"{side}  updates them by hand")
        else:
            lines.append(f"{side}  {quoted(group.place)}   ({group.optimizer})")
            verdict.places.append(group.place)
    verdict.add("first", *lines)
    _add_size(verdict, max(gaps, key=lambda gap: gap.excess))
    counts = updates_before(parting.a), updates_before(parting.b)
    if counts[0] != counts[1]:
        verdict.add("also", f"a's optimizer state counts {counted(counts[0], 'earlier update')}, and b's {counts[1]}")


def _in_a_buffer(verdict: Verdict, parting: Parting) -> None:
    gaps = parting.over("buffer")
    verdict.kind, verdict.name = "forward", gaps[0].a[0]
    verdict.add("same", "the weights and their gradients")
    verdict.add("first", f"the buffer {listed([gap.a[0] for gap in gaps], 3)}")
    _add_size(verdict, gaps[0])
    verdict.add("also", "a buffer changes in each forward pass in train mode, also under no_grad or in an evaluation")


def _in_gradients(verdict: Verdict, parting: Parting, traced: Traced | None) -> None:
    cause = traced.cause if traced and traced.parts_again else None
    is_forward = cause is not None and not cause.leading.first.value.follows_backward
    if is_forward or not (_for_lack_of_training(verdict, parting) or _in_clipping(verdict, parting, cause)):
        if cause is None or traced is None:
            _somewhere(verdict, parting, traced)
        else:
            explain_cause(verdict, traced, cause)
    if verdict.size is None and verdict.kind in ("forward", "backward"):
        gap = max(parting.over("gradient"), key=lambda gap: gap.excess)
        _add_size(verdict, gap)
    if (ratio := _common_ratio(parting)) is not None:
        verdict.add("also", f"each gradient of b has {ratio:.3g} times the norm that it has in a")
    parts = len(parting.a.losses), len(parting.b.losses)
    if parts[0] != parts[1] and verdict.kind in ("forward", "backward"):
        verdict.add("also", "; ".join(_passes(side, step) for side, step in _sides(parting).items()))


def _passes(side: Side, step: Step) -> str:
    passes = counted(len(step.losses) // step.ranks, "backward pass", "backward passes")
    return f"{side} makes {passes}" + (f" on each of {step.ranks} ranks" if step.ranks > 1 else "")


def _for_lack_of_training(verdict: Verdict, parting: Parting) -> bool:
    """Explain a parameter that only one side trains. Return False if there is none."""
    for pair in parting.pairs:
        ours, theirs = [parting.a.parameters[at] for at in pair.a], [parting.b.parameters[at] for at in pair.b]
        for side, own, other in (("a", ours, theirs), ("b", theirs, ours)):
            idle = [each for each in own if each.role != "trained"]
            if len(idle) > sum(each.role != "trained" or not each.gradient.norm for each in other):
                role = idle[0].role
                verdict.kind = "update" if role == "not in the optimizer" else "backward"
                verdict.name = idle[0].name
                state = {"no gradient": "gets no gradient", "frozen": "has requires_grad=False"}.get(role, f"is {role}")
                verdict.add("first", f"{idle[0].name} {state} in {side}, and is trained in the other run")
                return True
    return False


def _in_clipping(verdict: Verdict, parting: Parting, cause: Cause | None) -> bool:
    """Explain a difference that begins where the gradients are clipped. Return False if it begins elsewhere."""
    ours, theirs = (
        (step.clipping.by, step.clipping.limit) if step.clipping else None for step in (parting.a, parting.b)
    )
    if ours == theirs or cause is None:
        return False
    if not all(branch.first.value.phase == "optimizer" for branch in cause.branches.values()):
        return False
    clipping = parting.b.clipping or parting.a.clipping
    assert clipping is not None
    verdict.kind, verdict.name = "setting", "clip_value" if clipping.by == "value" else "max_norm"
    lines = ["the clipping of the gradients"]
    for side, step in _sides(parting).items():
        if step.clipping is None:
            lines.append(f"{side}  calls none of torch's clipping functions")
        else:
            lines.append(f"{side}  {step.clipping.limit:g}, by {step.clipping.by}")
            verdict.places += filter(None, [step.clipping.place])
    verdict.add("same", "the forward pass and the backward pass")
    verdict.add("first", *lines)
    return True


def _somewhere(verdict: Verdict, parting: Parting, traced: Traced | None) -> None:
    """Say what is known of a difference that the trace has not shown."""
    gap = parting.over("gradient")[-1]  # the last in the model is the first in the backward pass
    ours, theirs = (sum(step.losses) / step.ranks for step in (parting.a, parting.b))
    losses_agree = math.isclose(ours, theirs, rel_tol=min(each.limit for each in parting.gaps))
    verdict.kind = "backward" if losses_agree else "forward"
    verdict.name = (gap.b or gap.a)[0]
    if losses_agree:
        verdict.add("same", "the weights and the loss")
        verdict.add("first", f"the gradient of {verdict.name}; no operator could be named")
    else:
        verdict.add("first", f"the loss, which is {ours:.7g} in a and {theirs:.7g} in b; no operator could be named")
    if traced is not None and traced.was_compiled and not traced.parts_again:
        verdict.add("also", "when this step is not compiled the runs agree, so look at what torch.compile does")


def _common_ratio(parting: Parting) -> float | None:
    """Give the factor between the two sides' gradients, if it is the same for all, as a wrong divisor makes it."""
    ratios = []
    for pair in parting.pairs:
        ours, theirs = parting.a.total_of(pair.a, "gradient").norm, parting.b.total_of(pair.b, "gradient").norm
        if ours and theirs:
            ratios.append(theirs / ours)
    if len(ratios) < 2:
        return None
    ratio = statistics.median(ratios)
    are_close = sum(math.isclose(each, ratio, rel_tol=1e-3) for each in ratios) >= 0.9 * len(ratios)
    return ratio if are_close and not math.isclose(ratio, 1, rel_tol=5e-3) else None


def _add_size(verdict: Verdict, gap: Gap) -> None:
    name = (gap.b or gap.a)[0]
    tensor = f"the gradient of {name}" if gap.what == "gradient" else name
    if math.isinf(gap.distance):
        verdict.add("size", f"only one side has NaN or Inf in {tensor}")
    else:
        verdict.add_size(gap.distance, gap.limit, tensor)
