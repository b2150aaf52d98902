"""Why an operator made NaN or Inf, and what to do about it."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._finite import exact
from sapwood._observe.sites import plain
from sapwood._tensors import computable, floating_values
from sapwood.guard.blame.lineage import Operand
from sapwood.guard.blame.taint import Origin, OriginCall, Unseen
from sapwood.guard.report import rewrites
from sapwood.guard.report.advice import NO_CURE, Change
from sapwood.guard.report.places import first_indices, name_of_leaf, number, positions, quote
from sapwood.guard.report.rewrites import clamping, epsilons
from sapwood.program.render.listing import file_and_line

_DOMAINS: dict[str, tuple[int | None, int | None]] = {  # at these edges, the value or the slope is infinite
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "log", "log2", "log10", "lgamma", "digamma"), (0, None)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1, 1)),
    "log1p": (-1, None),
    "logit": (0, 1),
    "acosh": (1, None),
}
_DIVISORS = {"div": "other", "addcdiv": "tensor2", "foreach_addcdiv": "tensor2", "foreach_div": "other"}
_MEANS = ("mean", "nanmean", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "median")
_IN_FLOAT32 = Change("compute this line in float32: x.float() for each input, with autocast off", rewrites.in_float32)
_LEAVE_OUT = Change(
    "leave out the terms whose divisor is 0: torch.where(d == 0, 0, x / d.masked_fill(d == 0, 1))",
    rewrites.without_zero_divisors,
)
_FIND_TARGETS = "find out why this batch has no target, such as a text cut off before its answer"
USE_BFLOAT16 = "use bfloat16"
_FINITE_MASK = "mask with torch.finfo(dtype).min in place of -inf"


class Explanation(NamedTuple):
    because: str
    fix: str | None = None
    """Advice that cannot be tried."""
    changes: Sequence[Change] = ()
    """Forms of a further piece of advice, which can."""
    op: str | None = None
    """The function that the user called, where its operator would mean nothing to them."""
    operand: Operand | None = None
    """The element whose value `because` names, and which can be followed further back."""
    divides: bool = False
    is_overflow: bool = False
    blames_data: bool = False

    def advice(self, change: str | None) -> str | None:
        """The whole advice, with the text of the `change` that is left after the trials."""
        if self.fix and change and change.startswith(NO_CURE):
            return self.fix
        return ". Or ".join(filter(None, (self.fix, change))) or None


@dataclass
class Facts:
    """An origin's call, with the place that masked its values out, if one did."""

    origin: Origin
    call: OriginCall
    hidden_at: str | None

    def __post_init__(self) -> None:
        self.site, self.clues, self.named = self.call.site, self.origin.clues, self.call.named()
        self.op, self.operator, self.dtype = self.site.op, plain(self.call.schema.name), self.call.output.dtype
        self.backward = self.site.cause_phase == "backward"
        if self.op == "xlogy" and not self.backward and exact.find_in(self.call.output).nan:  # as in kl_div
            self.op, self.named = "log", {"self": self.named["other"]}
        far = self._far_outside()
        self.is_far_outside = far is not None
        shown = self.call.born if far is None else far
        self.index = first_indices(shown)[0] if exact.anywhere(shown) else ()
        self.where = positions(shown)
        self.made = self.value(self.call.output)
        self.is_nan = self.made != self.made
        self.tensors = [t for t in self.call.tensors() if floating_values(t) is not None]

    def _far_outside(self) -> Tensor | None:
        """The bad elements whose input lies further outside the operator's domain than rounding could put it."""
        operand = self.named.get("self")
        if self.backward or self.op not in _DOMAINS or not isinstance(operand, Tensor) or operand.is_complex():
            return None
        (low, high), slack = _DOMAINS[self.op], max(1e-3, 8 * torch.finfo(self.dtype).eps)
        far = operand < (low or 0) - slack
        if high is not None:
            far |= operand > high + slack
        far = (far & self.call.born).contiguous()
        return far if exact.anywhere(far) else None

    def value(self, argument: Any) -> Any:
        """What an argument holds at the first bad element; None if it has no such element."""
        if isinstance(argument, list | tuple) and len(argument) > self.call.position:  # a foreach operator
            argument = argument[self.call.position]
        if not isinstance(argument, Tensor):
            return argument if isinstance(argument, int | float | complex) else None
        try:
            return argument.expand(self.call.output.shape)[self.index].item()
        except (RuntimeError, IndexError):
            return None

    def argument(self, name: str) -> Any:
        return self.value(self.named.get(name))

    def operand(self, name: str, value: Any, *, is_vast: bool = False) -> Operand | None:
        """Name the first bad element's operand, which held `value` in the forward call."""
        if not isinstance(value, int | float) or self.site.phase == "optimizer":
            return None
        return Operand(name, tuple(self.call.output.shape), self.index, value, is_vast)

    def clamped(self, because: str, at: Any) -> Explanation:
        """With the advice to clamp the operand, in the words of the user's line as far as that shows them."""
        low, high = _DOMAINS[self.op]
        bound = {0: "eps", None: ""}.get(low, f"{low} + eps")
        clamp = f"clamp_min({bound})" if high is None else f"clamp({bound}, {high} - eps)"
        name, source = r"([A-Za-z_][\w.]*)", "".join(quote(*self.site.place))
        calls = re.findall(rf"{name}\.{self.op}_?\(", source)
        operands = [c for c in calls if c not in ("torch", "F")] or re.findall(rf"\b{self.op}\({name}[,)]", source)
        if len(re.findall(rf"\b{self.op}_?\(", source)) != 1:  # which of them it is, the line does not show
            operands = []
        call = f"{operands[0] if operands else 'x'}.{clamp}.{self.op}({'...' if self.op == 'pow' else ''})"
        changes = [
            Change(f"{call} with eps = {eps:g}", clamping(self.op, (low or 0) + eps, high and high - eps), call=self.op)
            for eps in epsilons(self.dtype, high or low or 0)
        ]
        is_rounded = self.dtype.itemsize == 2 and bool(low or high)  # near an edge other than 0
        if is_rounded:
            changes.insert(1, _IN_FLOAT32)
        return Explanation(because, None, changes, operand=self.operand("self", at))

    def where_input_is_made(self) -> str:
        made = self.clues.input_made_at
        return next((f"at {line}" for line in (quote(*made.place) if made else ())), "where its input is made")


def explain(facts: Facts) -> Explanation:
    if facts.origin.unseen is not None:
        return _unseen(facts, facts.origin.unseen)
    rules = _behind_where, _lost_eps, _edge, _mask, _no_targets, _too_few, _division, _domain, _determinant, _overflow
    return next(filter(None, (rule(facts) for rule in rules)), None) or _inputs(facts)


def _unseen(f: Facts, unseen: Unseen) -> Explanation:
    """For a kernel, of which only what went in and came out is known."""
    made = f"{number(f.made)}{f.where}"
    fix = "compare it with the same computation in plain PyTorch, on this batch"
    if not unseen.is_function:
        reader = unseen.reader
        read = f", before {reader.op} read it ({file_and_line(*reader.place)})" if reader and reader.file else ""
        return Explanation(
            f"code that torch does not see, such as a Triton or C++ kernel, wrote {made} into this line's tensor{read}",
            f"find the code that receives this tensor, and {fix}",
        )
    given = "finite tensors"
    if (mask := f.origin.mask) is not None:
        given += f", except for {_name_of_mask(mask)}"
    return Explanation(
        f"it was given {given}, and wrote {made} in code that torch does not see, such as a Triton or C++ kernel", fix
    )


def _name_of_mask(mask: Origin) -> str:
    return f"the mask from {file_and_line(*mask.site.place) if mask.site else name_of_leaf(mask)}"


def _behind_where(f: Facts) -> Explanation | None:
    if f.hidden_at is None:
        return None
    cause = _outside_domain(f) or (_edge(f) or _division(f) or _overflow(f) or _inputs(f)).because
    division = _division(f) or Explanation(cause)
    harmless = {"acosh": 2.0}.get(f.op, 0.5 if _DOMAINS.get(f.op, (0, None))[1] else 1.0)
    masked = f"torch.where(ok, x, {harmless})"
    call = f"y / {masked}" if f.op in ("div", "reciprocal") else f"{f.op}({masked})"
    return Explanation(
        f"{cause}; {f.hidden_at} hides that in the forward pass, but the backward pass still goes through it",
        changes=[Change(f"mask the input, not only the result: {call}", rewrites.masking(f.op, harmless))],
        operand=division.operand,
        divides=division.divides,
    )


def _lost_eps(f: Facts) -> Explanation | None:
    divisor = f.argument(_DIVISORS.get(f.operator, "self"))
    if f.clues.lost_eps is None or f.dtype is not torch.float16 or (divisor and "fused" not in f.operator):
        return None
    cause = _division(f) or _domain(f) or _inputs(f)
    because = f"eps = {f.clues.lost_eps:g} rounds to 0 in float16, so {cause.because}"
    if f.site.phase != "optimizer":
        return Explanation(because, None, [_IN_FLOAT32, *cause.changes])
    fix = "keep the weights in float32 and use autocast"
    return Explanation(because, fix, [Change("set eps=1e-4", settings={"eps": 1e-4})])


def _edge(f: Facts) -> Explanation | None:
    if not f.backward:
        return None
    if f.op in ("linalg_eigh", "linalg_svd", "linalg_eig"):
        because = "the gradient of its vectors divides by the differences of the eigenvalues or singular values"
        return Explanation(
            f"{because}, and here {(_division(f) or _inputs(f)).because}",
            "if two of them are equal, add a little noise to the diagonal, or use the values alone",
        )
    if f.site.second:
        at_zero = "norm" in f.op and (_division(f) or any(f.value(t) == 0 for t in f.tensors))
        how = "is not defined where the norm is 0" if at_zero else "is not finite"
        changes = [Change("(x.square().sum(dim) + eps).sqrt() with eps = 1e-06", rewrites.with_eps_in_norm)]
        because = f"the second derivative of {f.op} {how}: {(_division(f) or _inputs(f)).because}"
        return Explanation(because, None, changes if at_zero else ())
    if f.op not in _DOMAINS or f.site.inner:
        return None
    edge = " or ".join(str(bound) for bound in _DOMAINS[f.op] if bound is not None)
    at = f.value(f.call.forward_input)
    if at is None and all(f.value(t) != 0 for t in f.tensors):
        return None
    if at is not None and number(at) not in edge.split(" or "):
        return None
    slope = f"its input was {edge if at is None else number(at)}{f.where}, where the slope of {f.op} is infinite"
    return f.clamped(slope, 0 if at is None else at)


def _mask(f: Facts) -> Explanation | None:
    if (written := f.origin.mask) is None:
        return None
    mask = _name_of_mask(written)
    finite = Change(_FINITE_MASK, written.site and rewrites.with_finite_mask, site=written.site)
    dim = f.named.get("dim") if "softmax" in f.op else -1 if f.operator == "sub" else None
    is_whole_row = isinstance(dim, int) and f.call.born.dim() > 0 and f.call.born.all(dim).any()
    if is_whole_row and not f.backward and ("softmax" in f.op or _is_one_a_row(f.named["other"])):
        return Explanation(
            f"a row was fully masked: every value along dim {dim} was -Inf{positions(f.call.born.all(dim))} ({mask})",
            "leave one position of each row unmasked",
            [dataclasses.replace(finite, text=f"if the row is only padding, {_FINITE_MASK}")],
        )
    if not f.is_nan:
        return Explanation(
            f"its input held a masked value ({mask})", "keep masked positions out of the targets and sums"
        )
    sign = {"mul": "*", "sub": "-", "add": "+", "div": "/"}.get(f.operator)
    computed = f"{number(f.argument('self'))} {sign} {number(f.argument('other'))}" if sign else "with an Inf"
    return Explanation(
        f"it computed {computed}{f.where} (the Inf is {mask})",
        changes=[Change("fill the masked positions with 0 before this", rewrites.with_zeros_for_masks), finite],
    )


def _no_targets(f: Facts) -> Explanation | None:
    if f.op.startswith("nll_loss") and f.is_nan and f.call.output.dim() == 0:
        target, ignored = f.named["target"], f.named.get("ignore_index", -100)
        if (target != ignored).any():
            because = "it divided by the sum of its labels' class weights, which is 0"
            return Explanation(because, "check the class weights")
        why = f"every label is {ignored} (ignore_index)" if target.numel() else "the batch was empty"
        fix = 'reduction="sum", divided by the number of targets clamped to at least 1'
        return Explanation(
            f"it took the mean over no targets: {why}",
            _FIND_TARGETS,
            [Change(f"if that is expected, use {fix}", rewrites.as_sum_over_count)],
        )
    if f.clues.ignored_label is not None and f.is_nan and (division := _division(f)):
        loss = f"a loss in which every label is {f.clues.ignored_label} (ignore_index)"
        return Explanation(f"{division.because}, just after {loss}", _FIND_TARGETS, division.changes)
    return None


def _too_few(f: Facts) -> Explanation | None:
    first = f.named.get("self")
    if f.backward or not isinstance(first, Tensor):
        return None
    if f.op in _MEANS and first.numel() == 0:
        because = f"it took the mean of an empty tensor, of shape {list(first.shape)}"
        change = Change("use x.sum() / max(x.numel(), 1)", rewrites.as_sum_over_count)
        return Explanation(because, "leave out the term when nothing is selected", [change])
    if f.op in ("var", "std", "var_mean", "std_mean") and first.numel() <= f.call.output.numel():
        because = f"it took the variance of fewer than two values (shape {list(first.shape)}), which is 0/0"
        fix = "if a last batch or minibatch has one sample, drop it (drop_last=True); if not, leave the term out"
        return Explanation(because, f"{fix} when there are so few values, as there are {f.where_input_is_made()}")
    return None


def _division(f: Facts) -> Explanation | None:
    if f.op.startswith("weight_norm") and not f.backward and f.is_nan and not f.argument("v"):
        because = f"it divided the weight by its norm, and the weight is all zeros{f.where}"
        return Explanation(because, "initialise this weight to non-zero values, or remove its weight norm")
    name = _DIVISORS.get(f.operator)
    if f.argument(name or "self") != 0 or not (name or f.operator == "reciprocal"):
        return None
    dividend = 1 if name is None else f.argument("tensor1" if name == "tensor2" else "self")
    because = f"it computed {number(dividend)}/0{f.where}"
    divisor = f.named.get(name or "self")
    if (f.backward and f.op != "div") or not isinstance(divisor, Tensor):
        return Explanation(because)
    operand = f.operand(name or "self", 0)
    if not divisor.is_complex() and bool((divisor < 0).any()):  # a clamp would change those
        return Explanation(because, None, [_LEAVE_OUT], operand=operand)
    text = "keep the divisor away from 0: x / divisor.clamp_min(eps) with eps = "
    changes = [Change(f"{text}{eps:g}", clamping("div", eps, None), call="div") for eps in epsilons(f.dtype, 0)]
    # A large eps would change the other terms too, so it comes last.
    changes.insert(max(1, len(changes) - 1), _LEAVE_OUT)
    return Explanation(because, None, changes, operand=operand, divides=True)


def _outside_domain(f: Facts) -> str | None:
    at = f.argument("self")
    if f.backward or f.op not in _DOMAINS or at is None or (f.op == "pow" and not f.is_nan and at != 0):
        return None
    shown = next((t for digits in (3, 9) if (t := number(at, digits)) not in map(str, _DOMAINS[f.op])), number(at))
    op = f"a power of {number(f.argument('exponent'))}" if f.op == "pow" else f.op
    return f"its input was {shown}{f.where}, where {op} is {'undefined' if f.is_nan else 'infinite'}"


def _domain(f: Facts) -> Explanation | None:
    if (because := _outside_domain(f)) is None:
        return None
    if not f.is_far_outside:
        return f.clamped(because, f.argument("self"))
    because += "; that is too far out of range to be a rounding error"
    made = f.clues.input_made_at
    if f.op == "log" and made is not None and made.op in ("log", "log_softmax", "log_sigmoid_forward"):
        return Explanation(because, f"it is a logarithm already, so look for the mistake {f.where_input_is_made()}")
    low, high = _DOMAINS[f.op]
    domain = f"at least {low}" if high is None else f"between {low} and {high}"
    fix = f"{f.op} needs an input that is {domain}. If other values are expected, map them into that range first"
    if made is not None:
        fix += f"; it is made {f.where_input_is_made()}"
    return Explanation(because, fix, operand=f.operand("self", f.argument("self")))


def _determinant(f: Facts) -> Explanation | None:
    if "slogdet" in f.operator and f.made == -math.inf:
        because = f"the matrix{f.where} is singular, so the log of its determinant is -Inf"
        return Explanation(because, "add a small multiple of the identity")
    if f.operator == "scalar_tensor" and f.is_nan and f.clues.mirrored is not None:  # logdet's own NaN
        because = f"the matrix{positions(f.clues.mirrored)} has a negative determinant, whose log is undefined"
        return Explanation(because, "if only its magnitude matters, use torch.linalg.slogdet(x).logabsdet", op="logdet")
    return None


def _overflow(f: Facts) -> Explanation | None:
    cause = _too_large(f)
    if cause is None:
        return None
    operand = None
    if not f.backward and (torch.Tag.pointwise in f.call.operator.tags or f.operator == "to_copy"):
        values = {name: f.value(value) for name, value in f.named.items() if isinstance(value, Tensor)}
        known = {name: value for name, value in values.items() if isinstance(value, int | float)}
        if known:
            name = max(known, key=lambda name: abs(known[name]))
            operand = f.operand(name, known[name], is_vast=True)
    return cause._replace(operand=operand, is_overflow=True)


def _too_large(f: Facts) -> Explanation | None:
    if f.is_nan or not f.tensors or f.operator == "lift_fresh" or "ctc" in f.op:
        return None
    if any(isinstance(value, float) and math.isinf(value) for value in f.named.values()):
        return None
    largest = max(_largest(tensor) for tensor in f.tensors)
    here = [f.value(tensor) for tensor in f.tensors] if torch.Tag.pointwise in f.call.operator.tags else []
    if 0 in here or "linalg" in f.operator or (largest <= 1 and "div" not in f.operator):  # a pole, then
        return None
    at = here[0] if len(here) == 1 else None
    inputs = f"its inputs reached {number(largest)}" if at is None else f"its input was {number(at)}"
    if f.backward and at is not None:  # which is no value that the user's line has seen
        inputs = f"the derivative took {f.operator}({number(at)})"
    name = str(f.dtype).removeprefix("torch.")
    limit = torch.finfo(f.dtype).max
    because = f"the result overflowed {name} (largest value {number(limit)}){f.where}; {inputs}"
    if f.dtype is torch.float16 and f.backward:
        return Explanation(because, "use bfloat16, or a lower loss scale")
    if f.dtype is torch.float16:
        return Explanation(because, USE_BFLOAT16, [_IN_FLOAT32])
    if f.operator == "exp":
        changes = [Change(f"x.clamp(max={m}).exp()", clamping("exp", None, m), site=f.site.inner) for m in (20, 10)]
        return Explanation(because, "stay in log space (logsumexp, softplus), or subtract the maximum first", changes)
    if any(largest == torch.finfo(tensor.dtype).max for tensor in f.tensors):
        fix = "if that is a mask or a missing-data marker, apply it once with masked_fill, and do not compute on it"
        return Explanation(f"{because}, the limit of that type", fix)
    if f.clues.is_data:
        return Explanation(because, "its input comes from the data alone, so rescale or clip the data")
    return Explanation(because, "rescale its input; if values grow from step to step, lower the learning rate")


def _inputs(f: Facts) -> Explanation:
    made = number(f.made)
    if f.operator == "lift_fresh":
        return Explanation(f"{made}{f.where} came from Python or NumPy code")
    if f.is_nan and not f.backward and any(isinstance(v, float) and math.isnan(v) for v in f.named.values()):
        return Explanation("the line gave it NaN as a Python number", "look at the code that computed this number")
    if torch.Tag.pointwise in getattr(f.call.operator, "tags", ()):
        values = [number(value) for value in map(f.value, f.named.values()) if value is not None]
        within = "in its derivative, " if f.backward and f.operator != f.op else ""
        return Explanation(f"{within}{f.operator}({', '.join(values)}) gave {made}{f.where}")
    largest = max(map(_largest, f.tensors), default=0)
    inputs = f", from inputs that reached {number(largest)}" if largest else ""
    if "ctc" in f.op:
        return Explanation(
            f"it gave {made}{f.where}: a target has no alignment with its input",
            "drop the samples whose target, with a blank between repeats, is longer than their input",
            [Change("pass zero_infinity=True", rewrites.with_zero_infinity)],
        )
    return Explanation(f"it gave {made}{f.where}{inputs}", is_overflow=largest * largest > torch.finfo(f.dtype).max)


def _is_one_a_row(value: Any) -> bool:
    """Whether this could be the maximum or the logsumexp of each row."""
    return isinstance(value, Tensor) and value.shape[-1:] in ((), (1,))


def _largest(tensor: Tensor) -> float:
    values = floating_values(tensor)
    return 0.0 if values is None else computable(values).abs().nan_to_num(0, 0, 0).max().item()
