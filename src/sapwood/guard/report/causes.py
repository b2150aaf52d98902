"""Why an operator made NaN or Inf, and what to do about it."""

import linecache
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._finite import exact
from sapwood._observe.calls import tensors_in
from sapwood._observe.sites import Site, plain
from sapwood._tensors import computable, floating_values
from sapwood.guard.blame.taint import OriginCall
from sapwood.guard.report.advice import Change, clamping, epsilons, in_float32
from sapwood.program.render.listing import file_and_line

_SHOWN = 3

_DOMAINS: dict[str, tuple[int | None, int | None]] = {  # at these edges, the value or the slope is infinite
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "log", "log2", "log10"), (0, None)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (-1, 1)),
    "log1p": (-1, None),
    "logit": (0, 1),
    "acosh": (1, None),
}
_DIVISORS = {"div": "other", "addcdiv": "tensor2", "foreach_addcdiv": "tensor2", "foreach_div": "other"}
_MEANS = ("mean", "nanmean", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "median")


class Explanation(NamedTuple):
    because: str
    fix: str | None = None
    changes: Sequence[Change] = ()
    """Forms of the fix that can be tried."""


@dataclass
class Facts:
    """An origin's call, with the text of its source line, and the place that masked its values out, if one did."""

    site: Site
    call: OriginCall
    source: str
    hidden_at: str | None
    mask_at: str | None

    def __post_init__(self) -> None:
        self.op = self.site.op
        self.operator = plain(self.call.operator.__name__.partition(".")[0])
        self.backward = self.site.phase == "backward" and not self.site.recomputed
        self.index = first_indices(self.call.born)[0] if exact.anywhere(self.call.born) else ()
        self.where = positions(self.call.born)
        self.made = self.value(self.call.output)
        self.tensors = [t for t in tensors_in(list(self.call.named.values())) if floating_values(t) is not None]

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
        return self.value(self.call.named.get(name))

    def clamped(self, because: str) -> Explanation:
        """With the advice to clamp the operand, in the words of the user's line as far as that shows them."""
        low, high = _DOMAINS[self.op]
        bound = {0: "eps", None: ""}.get(low, f"{low} + eps")
        clamp = f"clamp_min({bound})" if high is None else f"clamp({bound}, {high} - eps)"
        name = r"([A-Za-z_][\w.]*)"
        calls = re.findall(rf"{name}\.{self.op}_?\(", self.source)
        operands = [c for c in calls if c not in ("torch", "F")] or re.findall(rf"\b{self.op}\({name}[,)]", self.source)
        call = f"{operands[0] if operands else 'x'}.{clamp}.{self.op}({'...' if self.op == 'pow' else ''})"
        changes = [
            Change(f"{call} with eps = {eps:g}", clamping(self.op, 0, (low or 0) + eps, high and high - eps))
            for eps in epsilons(self.call.output.dtype, high or low or 0)
        ]
        return Explanation(because, changes[0].text, changes)

    def widened(self, because: str, fix: str) -> Explanation:
        """With the advice to compute the line in float32."""
        return Explanation(because, fix, [Change(fix, in_float32)])


def explain(facts: Facts) -> Explanation:
    return next(explanation for rule in _RULES if (explanation := rule(facts)) is not None)


def first_indices(mask: Tensor) -> list[tuple[int, ...]]:
    """The indices of the first few true elements. A list of them all could be larger than the model."""
    flat = mask.reshape(-1).to(torch.uint8, copy=True)
    found: list[tuple[int, ...]] = []
    while len(found) < _SHOWN and flat[at := int(flat.argmax())]:
        flat[at] = 0
        found.append(tuple(int(i) for i in torch.unravel_index(torch.tensor(at), mask.shape)) if mask.dim() else ())
    return found


def positions(mask: Tensor) -> str:
    """Where `mask` is true, to follow a value in a sentence.

    >>> positions(torch.tensor([[False, True], [False, False]])), positions(torch.tensor(True))
    (' at [0, 1]', '')
    >>> positions(torch.arange(9) > 2)
    ' at [3], [4], [5] and 3 more'
    """
    if mask.dim() == 0 or not (count := int(mask.count_nonzero())):
        return ""
    more = f" and {count - _SHOWN:,} more" if count > _SHOWN else ""
    return " at " + ", ".join(str(list(index)) for index in first_indices(mask)) + more


def number(value: Any, digits: int = 5) -> str:
    if isinstance(value, complex):
        return f"{value:.{digits}g}"
    return "NaN" if value != value else {math.inf: "Inf", -math.inf: "-Inf"}.get(value) or f"{value + 0:.{digits}g}"


def _behind_where(f: Facts) -> Explanation | None:
    if f.hidden_at is None:
        return None
    cause = _edge(f) or _domain(f) or _division(f) or _overflow(f) or _inputs(f)
    return Explanation(
        f"{cause.because}; {f.hidden_at} hides that in the forward pass, but the backward pass still goes through it",
        f"mask the input, not only the result: {f.op}(torch.where(ok, x, 1.0))",
    )


def _lost_eps(f: Facts) -> Explanation | None:
    divisor = f.argument(_DIVISORS.get(f.operator, "self"))
    if f.call.lost_eps is None or f.call.output.dtype is not torch.float16 or (divisor and "fused" not in f.operator):
        return None
    cause = _division(f) or _domain(f) or _inputs(f)
    because = f"eps = {f.call.lost_eps:g} rounds to 0 in float16, so {cause.because}"
    if f.site.phase != "optimizer":
        return f.widened(because, "compute this line in float32")
    fix = "keep the weights in float32 and use autocast, or set eps=1e-4"
    return Explanation(because, fix, [Change(fix, settings={"eps": 1e-4})])


def _edge(f: Facts) -> Explanation | None:
    if not f.backward:
        return None
    if f.op in ("linalg_eigh", "linalg_svd", "linalg_eig"):
        return Explanation(
            "two eigenvalues or singular values are equal, and the gradient of the vectors divides by their difference",
            "add a little noise to the diagonal, or use the values alone",
        )
    if f.site.second:
        at_zero = "norm" in f.op and (_division(f) or any(f.value(t) == 0 for t in f.tensors))
        because = f"the second derivative of {f.op} is not defined{' where the norm is 0' * bool(at_zero)}"
        fix = "(x.square().sum(dim) + eps).sqrt(), or use the square of the norm" if at_zero else None
        return Explanation(f"{because}: {(_division(f) or _inputs(f)).because}", fix)
    if f.op not in _DOMAINS or f.site.inner:
        return None
    edge = " or ".join(str(bound) for bound in _DOMAINS[f.op] if bound is not None)
    at = f.value(f.call.forward_input)
    if at is None and all(f.value(t) != 0 for t in f.tensors):
        return None
    if at is not None and number(at) not in edge.split(" or "):
        return None
    slope = f"its input was {edge if at is None else number(at)}{f.where}, where the slope of {f.op} is infinite"
    return f.clamped(slope)


def _mask(f: Facts) -> Explanation | None:
    if f.mask_at is None:
        return None
    mask = f"the mask from {f.mask_at}"
    if "softmax" in f.op and not f.backward and isinstance(dim := f.call.named.get("dim"), int):
        return Explanation(
            f"a row was fully masked: every value along dim {dim} was -Inf{positions(f.call.born.all(dim))} ({mask})",
            "leave one position of each row unmasked, or mask with torch.finfo(dtype).min in place of -inf",
        )
    if f.made == f.made:
        return Explanation(f"it took in a masked value ({mask})", "keep masked positions out of the targets and sums")
    sign = {"mul": "*", "sub": "-", "add": "+", "div": "/"}.get(f.operator)
    computed = f"{number(f.argument('self'))} {sign} {number(f.argument('other'))}" if sign else "with an Inf"
    return Explanation(
        f"it computed {computed}{f.where} (the Inf is {mask})",
        "fill the masked positions with 0 before this, or mask with torch.finfo(dtype).min in place of -inf",
    )


def _empty_mean(f: Facts) -> Explanation | None:
    if f.op.startswith("nll_loss") and f.made != f.made and f.call.output.dim() == 0:
        target, ignored = f.call.named["target"], f.call.named.get("ignore_index", -100)
        why = (
            "every label's class has weight 0"
            if (target != ignored).any()
            else f"every label is {ignored} (ignore_index)"
        )
        return Explanation(
            f"it took the mean over no targets: {why if target.numel() else 'the batch was empty'}",
            'reduction="sum", divided by the number of targets clamped to at least 1',
        )
    first = f.call.named.get("self")
    if f.backward or not isinstance(first, Tensor):
        return None
    if f.op in _MEANS and first.numel() == 0:
        because = f"it took the mean of an empty tensor, of shape {list(first.shape)}"
        return Explanation(because, "x.sum() / max(x.numel(), 1), or leave out the term when nothing is selected")
    if f.op in ("var", "std", "var_mean", "std_mean") and first.numel() <= f.call.output.numel():
        because = f"it took the spread of fewer than two values (shape {list(first.shape)}), which is 0/0"
        return Explanation(because, "correction=0, or drop_last=True if the last batch is the cause")
    return None


def _division(f: Facts) -> Explanation | None:
    name = _DIVISORS.get(f.operator)
    if f.argument(name or "self") != 0 or not (name or f.operator == "reciprocal"):
        return None
    dividend = 1 if name is None else f.argument("tensor1" if name == "tensor2" else "self")
    because = f"it computed {number(dividend)}/0{f.where}"
    divisor = f.call.named.get(name or "self")
    if (f.backward and f.op != "div") or not isinstance(divisor, Tensor):
        return Explanation(because)
    if not divisor.is_complex() and bool((divisor < 0).any()):  # a clamp would change those
        return Explanation(because, "leave out the terms whose divisor is 0")
    changes = [
        Change(f"keep the divisor from 0: x / divisor.clamp_min(eps) with eps = {eps:g}", clamping("div", 1, eps, None))
        for eps in epsilons(f.call.output.dtype, 0)
    ]
    return Explanation(because, changes[0].text, changes)


def _domain(f: Facts) -> Explanation | None:
    at = f.argument("self")
    if f.backward or f.op not in _DOMAINS or at is None or (f.op == "pow" and f.made == f.made and at != 0):
        return None
    low, high = _DOMAINS[f.op]
    shown = next((text for digits in (3, 9) if (text := number(at, digits)) not in (str(low), str(high))), number(at))
    because = f"its input was {shown}{f.where}, where {f.op} is {'undefined' if f.made != f.made else 'infinite'}"
    beyond = 0 if isinstance(at, complex) else max((low or 0) - at, 0 if high is None else at - high)
    if beyond <= max(1e-3, 8 * torch.finfo(f.call.output.dtype).eps):
        return f.clamped(because)
    made = f.call.input_made_at
    maker = "where its input is made"
    if made is not None and made.file and made.line:
        maker = f"at {file_and_line(made.file, made.line)}   {linecache.getline(made.file, made.line).strip()}"
    return Explanation(f"{because}; that is too far outside for a rounding error", f"look for the mistake {maker}")


def _overflow(f: Facts) -> Explanation | None:
    if f.made != f.made or not f.tensors or f.operator == "lift_fresh" or "ctc" in f.op:
        return None
    if any(isinstance(value, float) and math.isinf(value) for value in f.call.named.values()):
        return None
    dtype = f.call.output.dtype
    largest = max(_largest(tensor) for tensor in f.tensors)
    here = [f.value(tensor) for tensor in f.tensors] if torch.Tag.pointwise in f.call.operator.tags else []
    if 0 in here or "linalg" in f.operator or (largest <= 1 and "div" not in f.operator):  # a pole, then
        return None
    at = here[0] if len(here) == 1 else None
    inputs = f"its inputs reached {number(largest)}" if at is None else f"its input was {number(at)}"
    name = str(dtype).removeprefix("torch.")
    limit = torch.finfo(dtype).max
    because = f"the result overflowed {name} (largest value {number(limit)}){f.where}; {inputs}"
    if dtype is torch.float16 and f.backward:
        return Explanation(because, "bfloat16, or a lower loss scale")
    if dtype is torch.float16:
        return f.widened(because, "bfloat16, or run this line in float32 under torch.autocast(device, enabled=False)")
    if f.operator == "exp" and not f.backward:
        texts = {m: f"stay in log space (logsumexp, softplus), or x.clamp(max={m}).exp()" for m in (20, 10)}
        return Explanation(because, texts[20], [Change(t, clamping("exp", 0, None, m)) for m, t in texts.items()])
    return Explanation(because, "rescale its input; if values grow from step to step, lower the learning rate")


def _inputs(f: Facts) -> Explanation:
    made = number(f.made)
    if f.operator == "lift_fresh":
        return Explanation(f"{made}{f.where} came from Python or NumPy code")
    if torch.Tag.pointwise in getattr(f.call.operator, "tags", ()):
        values = [number(value) for value in map(f.value, f.call.named.values()) if value is not None]
        return Explanation(f"{f.operator}({', '.join(values)}) gave {made}{f.where}")
    inputs = f", from inputs that reached {number(max(map(_largest, f.tensors)))}" if f.tensors else ""
    if "ctc" in f.op:
        return Explanation(f"it gave {made}{f.where}: a target has no alignment with its input", "zero_infinity=True")
    return Explanation(f"it gave {made}{f.where}{inputs}")


def _largest(tensor: Tensor) -> float:
    values = floating_values(tensor)
    return 0.0 if values is None else computable(values).abs().nan_to_num(0, 0, 0).max().item()


_RULES: list[Callable[[Facts], Explanation | None]] = [
    _behind_where,
    _lost_eps,
    _edge,
    _mask,
    _empty_mean,
    _division,
    _domain,
    _overflow,
    _inputs,
]
