"""A call that refuses the shapes of its operands, as in "mat1 and mat2 shapes cannot be multiplied"."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

from sapwood._observe.sites import Site
from sapwood.guard.blame import raised
from sapwood.guard.explain.everyday import EverydayExplainer
from sapwood.guard.explain.evidence import operands, padding
from sapwood.guard.explain.evidence.lineage import Operation, TensorVersion, first_with, values_behind
from sapwood.guard.explain.evidence.usual import ShapeChange
from sapwood.guard.explain.inquiry import Inquiry
from sapwood.guard.report.diagnosis import Diagnosis, call_at

_ABOUT_SHAPES = re.compile(r"shape|size|\bdim|channel|\d elements|scalar output|\b\d-?D\b", re.IGNORECASE)
_ABOUT_VALUES = ("out of bounds", "out of range in", "constraint", "support of", "probability", "between 0 and 1")
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_RESHAPES = ("view", "reshape", "flatten")
_TAKE_SIZES = {"view", "reshape", "expand", "repeat", "unflatten", "zeros", "ones", "full", "empty", "rand", "randn"}
_TAKE_SIZES |= {"new_zeros", "new_ones", "new_full", "new_empty", "randint", "arange", "eye", "normal"}


class _Mistake(NamedTuple):
    """A reading of the shapes that points to one line."""

    origin: str
    site: Site | None
    because: str
    fix: str | None = None


class ShapesExplainer(EverydayExplainer):
    """Gives each operand's shape with the line that made it so, and how the batch differs from those that worked."""

    def recognises(self, error: BaseException) -> bool:
        is_about_a_value = any(word in str(error).lower() for word in _ABOUT_VALUES)
        return bool(_ABOUT_SHAPES.search(str(error))) and not is_about_a_value and raised.came_out_of_torch(error)

    def diagnose(self, inquiry: Inquiry, error: BaseException) -> Diagnosis | None:
        call = inquiry.lineage().failed
        if call is None or not call.inputs:
            return None
        change = inquiry.change_in_batch()
        mistake = None
        if change is not None:
            mistake = _batch_of_one(call, change) or _fixed_size(call, change)
        mistake = mistake or _wrong_layer_input(call) or _rounded_size(call) or _refusal(call)
        seen: list[tuple[str, Site | None]] = []
        if change is not None and str(change) not in mistake.because:
            seen.append((str(change), None))
        if mistake.site is not call.site:
            seen.append((f"the call that raised is {call_at(call.site)}", call.site))
        for value in _worth_describing(call):
            seen += _described(value, call)
        diagnosis = Diagnosis(mistake.origin, mistake.site, mistake.because, seen, mistake.fix)
        size = padding.size_of(next(iter(inquiry.failure.witness.batches()), []), inquiry.failure.usual)
        if size is None or not (size.is_outgrown and size.samples):
            return diagnosis
        return replace(diagnosis, seen=[(size.text, None), *seen], samples=size.samples, indices=size.indices)


def _shaped(value: TensorVersion) -> TensorVersion:
    """Go back to the first value that had this one's shape."""
    return first_with(value, lambda each: each.shape, along_graph=True)


def _worth_describing(call: Operation) -> list[TensorVersion]:
    """Choose the first operand of each shape, and beside a lone one the first of the model's own tensors."""
    own = [value for value in call.inputs if value.is_weight or (value.name and value.name.kind == "buffer")]
    data = [value for value in dict.fromkeys(call.inputs) if value not in own]
    if len(data) > operands.MOST_OPERANDS:
        data = list({value.shape: value for value in reversed(data)}.values())[::-1]
    return data[: operands.MOST_OPERANDS] + (own[:1] if len(data) < 2 else [])


def _described(value: TensorVersion, call: Operation) -> list[tuple[str, Site | None]]:
    """Say where an operand got its shape. Behind a reshaping, also where that one's input got its own."""
    text = f"{operands.label(value, call)} is {list(value.shape)}"
    if value.is_weight or (value.name is not None and value.name.kind != "variable"):
        return [(text, None)]
    shaped = _shaped(value)
    words, site = operands.comes_from(shaped)
    facts = [(f"{text}, {words}", site)]
    if shaped.maker is not None and shaped.maker.name in _RESHAPES:
        before = _shaped(shaped.maker.inputs[0])
        words, site = operands.comes_from(before)
        facts.append((f"before that it was {list(before.shape)}, {words}", site))
    return facts


def _batch_of_one(call: Operation, change: ShapeChange) -> _Mistake | None:
    """Find what cannot take a batch of one sample: a `squeeze()` with no dimension, or batch normalisation."""
    if change.sizes is None or change.sizes[0] != 1:
        return None
    for value in values_behind(call.inputs):
        maker = value.maker
        if maker is not None and maker.name == "squeeze" and not maker.numbers and maker.inputs[0].shape[:1] == (1,):
            because = f"{change}, and with no dim given it turns {list(maker.inputs[0].shape)} into {list(value.shape)}"
            return _Mistake(call_at(maker.site), maker.site, because, "tell squeeze which dimension to remove")
    shape = call.inputs[0].shape
    if call.name == "batch_norm" and shape[0] * math.prod(shape[2:]) == 1:
        because = f"{change}, and in training mode it takes statistics over the batch"
        return _Mistake(call_at(call.site), call.site, because, "if it is a loader's last batch, set drop_last=True")
    return None


def _rounded_size(call: Operation) -> _Mistake | None:
    """Find the downsampling that has rounded a size, on the way to just one of two maps that nearly fit."""
    maps = [value for value in call.inputs if len(value.shape) > 2 and not value.is_weight]
    if len(maps) != 2 or len(maps[0].shape) != len(maps[1].shape):
        return None
    first, second = (list(values_behind([value])) for value in maps)
    common = set(first) & set(second)
    for dim in range(2, len(maps[0].shape)):
        gap = abs(maps[0].shape[dim] - maps[1].shape[dim])
        if not 0 < gap < min(value.shape[dim] for value in maps) / 2:  # more is a whole level, and no rounding
            continue
        for value in (*first, *second):
            maker = value.maker
            if maker is None or value in common or not ("pool" in maker.name or maker.name in _CONVOLUTIONS):
                continue
            if len(value.shape) != len(maps[0].shape) or "adaptive" in maker.name:
                continue
            before, after = maker.inputs[0].shape[dim], value.shape[dim]
            factor = round(before / max(after, 1))
            if factor > 1 and before % factor:
                sizes = " and ".join(str(each.shape[dim]) for each in maps)
                because = (
                    f"it rounds a size of {before} to {after} in dimension {dim}, so the sizes {sizes} clash later"
                )
                fix = "pad the input to a size that each level divides evenly, or resize one map to the other"
                return _Mistake(call_at(maker.site), maker.site, because, fix)
    return None


def _fixed_size(call: Operation, change: ShapeChange) -> _Mistake | None:
    """Find what has kept the size that earlier batches had: a number in a call, or a tensor from before the step."""
    if change.sizes is None:
        return None
    new, old = change.sizes
    behind = list(values_behind(call.inputs))
    for each in [call, *(value.maker for value in behind if value.maker is not None)]:
        has_old_size = any(old in value.shape for value in each.inputs)
        if each.name in _TAKE_SIZES and old in each.numbers and new not in each.numbers and not has_old_size:
            if each is not call and not _reaches(each, call, old):
                continue
            because = f"{change}, and this {each.name} still asks for {old}"
            return _Mistake(call_at(each.site), each.site, because, f"take that size from the batch, in place of {old}")
    for value in call.inputs:
        source = _shaped(value)
        is_left_over = source.maker is None and not source.is_weight and not source.start.is_loaded
        if is_left_over and old in source.shape and new not in source.shape:
            what, site = operands.source_of(source)
            return _Mistake(what, site, f"{change}, and this tensor is still {list(source.shape)}")
    return None


def _reaches(maker: Operation, call: Operation, size: int) -> bool:
    """Tell whether a dimension of this `size` goes all the way from `maker` to the call that raised."""
    way = values_behind(call.inputs, lambda value: size in value.shape)
    return any(value.maker is maker and size in value.shape for value in way)


def _wrong_layer_input(call: Operation) -> _Mistake | None:
    """Compare what a linear layer or a convolution is built for with what it was given."""
    if len(call.inputs) < 2 or not call.inputs[1].is_weight or len(call.inputs[1].shape) < 2:
        return None
    given, weight = call.inputs[:2]
    layer = f"module {call.site.path}" if call.site.path else "the layer"
    if call.name == "linear" and given.shape and given.shape[-1] != weight.shape[1]:
        return _wrong_features(call, given, layer, weight.shape[1])
    if call.name in _CONVOLUTIONS and call.numbers[-1:] == [1]:  # its last number is `groups`
        return _wrong_channels(call, given, layer, weight)
    return None


def _wrong_features(call: Operation, given: TensorVersion, layer: str, wanted: int) -> _Mistake:
    because = f"{layer} takes {wanted} features, and was given {given.shape[-1]}"
    shaped = _shaped(given)
    maker = shaped.maker
    if maker is not None and maker.name in _RESHAPES:
        before = maker.inputs[0].shape
        if before[:1] == given.shape[:1] and len(before) > len(given.shape) == 2:
            because += f": each sample is {' x '.join(map(str, before[1:]))} before it is flattened"
            fix = f"build {layer} with in_features={given.shape[-1]}, or give the model inputs of the size it expects"
            return _Mistake(call_at(maker.site), maker.site, because, fix)
    advice = None
    if len(given.shape) > 2 and math.prod(given.shape[1:]) == wanted:
        advice = f"flatten(1) the input, whose samples have {wanted} values each"
    elif wanted in given.shape[1:-1]:
        dim = given.shape.index(wanted, 1)
        advice = f"if dimension {dim} holds the features, move it to the end with movedim({dim}, -1)"
    elif wanted == 1 and len(given.shape) == 1:
        advice = "give each sample a row of its own, with unsqueeze(1)"
    elif (source := first_with(given, lambda each: each.shape[-1:]).maker) is not None and _is_a_layer(source):
        because += f"; that size comes from {call_at(source.site)}"
        advice = f"build {layer} with in_features={given.shape[-1]}, or have the layer before it give {wanted}"
    return _Mistake(call_at(call.site), call.site, because, advice)


def _is_a_layer(call: Operation) -> bool:
    return any(value.is_weight for value in call.inputs)


def _wrong_channels(call: Operation, given: TensorVersion, layer: str, weight: TensorVersion) -> _Mistake | None:
    wanted, shape = weight.shape[1], given.shape
    what, site = operands.source_of(_shaped(given))
    takes = f"{layer} takes {wanted} {'channel' if wanted == 1 else 'channels'}"
    if len(shape) == len(weight.shape) - 1 and wanted == 1 and shape[0] != 1:
        because = f"{takes}, and its input {list(shape)} has no channel dimension, so the batch was read as channels"
        return _Mistake(what, site, because, "add the dimension with unsqueeze(1)")
    if len(shape) != len(weight.shape) or shape[1] == wanted:
        return None
    if shape[-1] != wanted:
        return _Mistake(call_at(call.site), call.site, f"{takes}, and was given {shape[1]}")
    order = ", ".join(map(str, (0, len(shape) - 1, *range(1, len(shape) - 1))))
    because = f"{takes} in dimension 1, and its input {list(shape)} has {wanted} in the last dimension"
    return _Mistake(what, site, because, f"if the channels are last, move them with permute({order})")


def _refusal(call: Operation) -> _Mistake:
    """Say only what the call was given, and advise where the shapes leave no doubt."""
    shapes = [value.shape for value in _worth_describing(call)]
    because = "it cannot take " + " and ".join(str(list(shape)) for shape in shapes)
    fix = None
    if call.is_backward and len(shapes) == 1 and math.prod(shapes[0]) > 1:
        fix = "reduce the loss to one number, with mean() or sum()"
    elif call.name in ("cross_entropy", "nll_loss") and len(shapes) > 1:
        scores, target = shapes[:2]
        if len(scores) > 2 and scores[:-1] == target:
            fix = "the classes belong in dimension 1, so give it the scores with movedim(-1, 1)"
        elif target == (*scores[:1], 1, *scores[2:]):
            fix = "the target needs no dimension for the classes, so give it the target with squeeze(1)"
    elif len(shapes) == 2 and shapes[0] != shapes[1] and _squeezed(shapes[0]) == _squeezed(shapes[1]):
        fix = "they differ only by dimensions of size 1, which squeeze and unsqueeze remove and add"
    return _Mistake(call_at(call.site), call.site, because, fix)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
