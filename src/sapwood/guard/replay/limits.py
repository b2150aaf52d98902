"""The values that torch's operators refuse, such as an index out of range.

An accelerator refuses them with an assert after which the device is lost, so there they are looked for first.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from sapwood._finite import exact
from sapwood._observe.calls import Call, Observer
from sapwood._observe.sites import Site, plain
from sapwood._text import counted

_BY_DIM = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}
_BY_DIM |= {"index_reduce"}
_CLASSES = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_FILLS = {"masked_fill", "fill", "full", "full_like", "new_full"}
_SAFE_ON_A_DEVICE = {"pack_padded_sequence", "linalg_check_errors", *_FILLS}
"""Operators that torch checks on the host."""
_TABLES = {"embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm"}


class Refused(NamedTuple):
    """`bad` marks the elements of `values` that are past the `limit`."""

    noun: str
    values: Tensor
    bad: Tensor
    limit: str
    fix: str | None = None

    @property
    def is_non_finite(self) -> bool:
        return bool(exact.find([self.values[self.bad]])[0])


class Refusal(NamedTuple):
    """The call at which a replay raised, or the last before a check in Python did."""

    site: Site
    order: int
    call: Call | None = None
    """With copies of its inputs, if an operator raised."""
    value: Refused | None = None
    is_check: bool = False
    """Whether it was a distribution's check that raised."""


def refused(call: Call) -> Refused | None:
    """What this call is sure to refuse."""
    if call.schema.namespace != "aten":
        return None
    named = dict.fromkeys(call.schema.arguments) | call.named()
    try:
        found = [r for r in _limits(plain(call.schema.name), named) if exact.anywhere(r.bad.contiguous())]
    except (IndexError, KeyError, TypeError):  # the call is wrong in its form, which torch will say
        return None
    return found[0] if found else None


def refused_by_function(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refused | None:
    """What a function refuses that checks its arguments by itself."""
    if name == "one_hot" and args and not args[0].is_floating_point():
        count = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
        found = [_labels(args[0].clone(), count if count > 0 else int(args[0].max()) + 1, None)]
    elif name == "select" and len(args) > 1:
        keys = enumerate(args[1] if isinstance(args[1], tuple) else args[1:2])
        plain = itertools.takewhile(lambda key: isinstance(key[1], slice) or _is_integer(key[1]), keys)
        found = [
            _index(torch.as_tensor(key).clone(), args[0], dim, wraps=True)
            for dim, key in plain
            if _is_integer(key) and dim < args[0].dim()
        ]
    else:
        return None
    return next((each for each in found if each.bad.any()), None)


def refused_by_distribution(variables: Mapping[str, Any]) -> Refused | None:
    """From the variables of a distribution's check of its parameters, or of a sample."""
    value, valid, owner = variables.get("value"), variables.get("valid"), variables.get("self")
    if not (isinstance(owner, Distribution) and isinstance(valid, Tensor) and isinstance(value, Tensor)):
        return None
    noun = f"{type(owner).__name__}'s {variables.get('param', 'sample')}"
    rule, value = variables.get("constraint", variables.get("support")), value.detach().clone()
    while isinstance(rule, constraints.independent):
        rule = rule.base_constraint
    assert rule is not None
    if rule is constraints.simplex:
        if (value < 0).any():
            return Refused(noun, value, value < 0, "it must be 0 or more")
        return Refused(f"the sum of {noun}", value.sum(-1), ~rule.check(value), "it must be 1")
    return Refused(noun, value, ~rule.check(value), f"it must be {_in_words(rule)}")


class CheckBeforeLaunch(Observer):
    """Raises on the host what an accelerator would assert."""

    def before(self, call: Call) -> None:
        first = call.args[0] if call.args else None
        is_remote = isinstance(first, Tensor) and first.device.type not in ("cpu", "meta")
        if is_remote and plain(call.schema.name) not in _SAFE_ON_A_DEVICE and (found := refused(call)):
            kind = RuntimeError if found.values.is_floating_point() else IndexError
            value = found.values[found.bad].flatten()[0].item()
            raise kind(f"{call.site.op}: {found.noun} {value} is out of range; {found.limit}")


def _limits(op: str, named: dict[str, Any]) -> list[Refused]:
    if op in _CLASSES:
        scores = named["self"]
        return [_labels(named["target"], scores.shape[min(1, scores.dim() - 1)], named.get("ignore_index"))]
    if op in _TABLES:
        ids, count = named["indices"], len(named.get("weight", named.get("self")))  # type: ignore[arg-type]
        fix = "give the embedding a row for each id, or fix the ids"
        return [Refused("id", ids, (ids < 0) | (ids >= count), f"the embedding has {counted(count, 'row')}", fix)]
    if op in _BY_DIM and named["self"].dim():
        return [_index(named["index"], named["self"], named["dim"], wraps=False)]
    if op == "index_fill" and named["self"].dim():
        return [_index(named["index"], named["self"], named["dim"], wraps=True)]
    if op in ("take", "put"):
        return [_index(named["index"], named["self"].reshape(-1), 0, wraps=True)]
    if op in ("index", "index_put", "index_put_impl"):
        limits, dim = [], 0
        for index in named["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            limits += [] if index is None or is_mask else [_index(index, named["self"], dim, wraps=True)]
            dim += index.dim() if is_mask else 1
        return limits
    if op == "binary_cross_entropy":
        fixes = {"self": "binary_cross_entropy_with_logits on the raw scores", "target": "scale the targets to 0..1"}
        return [
            Refused(noun, named[k], ~((named[k] >= 0) & (named[k] <= 1)), "it must be between 0 and 1", fixes[k])
            for k, noun in (("self", "input"), ("target", "target"))
        ]
    if op == "multinomial":
        weights, sums = named["self"], named["self"].sum(-1)
        return [
            Refused("weight", weights, ~(weights >= 0) | weights.isinf(), "it must be finite, and 0 or more"),
            Refused("sum of weights", sums, sums <= 0, "it must be above 0"),
        ]
    if op == "bernoulli" and isinstance(chance := named.get("p", named["self"]), Tensor):
        return [Refused("probability", chance, ~((chance >= 0) & (chance <= 1)), "it must be between 0 and 1")]
    if op in ("normal", "poisson") and isinstance(size := named.get("std" if op == "normal" else "self"), Tensor):
        return [Refused("standard deviation" if op == "normal" else "rate", size, ~(size >= 0), "it must be 0 or more")]
    if op == "pack_padded_sequence":
        lengths = named["lengths"]
        return [Refused("length", lengths, lengths <= 0, "it must be 1 or more", "drop empty samples")]
    if op in _FILLS and isinstance(value := named.get("value", named.get("fill_value")), int | float):
        dtype, value = named.get("dtype") or named["self"].dtype, torch.tensor(value, dtype=torch.float64, device="cpu")
        most = torch.finfo(dtype).max  # which an integer type refuses with a TypeError
        limit = f"{str(dtype).removeprefix('torch.')} holds magnitudes only up to {most:.5g}"
        fix = f"use torch.finfo(dtype).{'min' if value < 0 else 'max'}"
        return [Refused("value", value, value.isfinite() & (value.abs() > most), limit, fix)]
    if op == "linalg_check_errors" and re.search("cholesky|inv|solve|lu", named["api_name"]):
        info, fix = named["info"], "add a small multiple of the identity"
        if "cholesky" in named["api_name"]:
            return [Refused("matrix", info, info != 0, "not positive-definite", fix)]
        return [Refused("matrix", info, info != 0, "singular", f"{fix}, or use lstsq")]
    return []


def _labels(labels: Tensor, count: int, ignored: int | None) -> Refused:
    bad = (labels < 0) | (labels >= count)
    bad &= True if ignored is None else labels != ignored
    fix = f"map the labels to 0..{count - 1}, or give the model an output for each class"
    if ignored is not None and len(values := labels[bad].unique()) == 1 and (values[0] < 0 or values[0] == 255):
        fix = f"if it means 'no label', pass ignore_index={int(values[0])}; if not, {fix}"
    return Refused("label", labels, bad, "there is 1 class" if count == 1 else f"there are {count:,} classes", fix)


def _is_integer(key: Any) -> bool:
    return type(key) is int or (isinstance(key, Tensor) and not key.dim() and key.dtype in (torch.int32, torch.int64))


def _bound(bound: Tensor | float | None) -> str | None:
    if bound is None:
        return None
    values = torch.as_tensor(bound).detach().unique()
    return f"{values.item():g}" if len(values) == 1 else "its bound"


def _in_words(rule: constraints.Constraint) -> str:
    """
    >>> [*map(_in_words, (constraints.positive, constraints.unit_interval, constraints.nonnegative_integer))]
    ['above 0', 'between 0 and 1', 'a whole number, 0 or more']
    """
    low, high = (_bound(getattr(rule, name, None)) for name in ("lower_bound", "upper_bound"))
    whole = "a whole number, " * rule.is_discrete
    if low and high:
        return whole + ("within its bounds" if "its bound" in (low, high) else f"between {low} and {high}")
    if low:
        return f"above {low}" if type(rule) is constraints.greater_than else f"{whole}{low} or more"
    if high:
        return f"{whole}{high} or less" if whole else f"below {high}"
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type(rule).__name__.strip("_")).lower()
    return {"boolean": "0 or 1", "real": "a number"}.get(name, name)


def _index(index: Tensor, tensor: Tensor, dim: int, *, wraps: bool) -> Refused:
    size = tensor.shape[dim]
    bad = (index < (-size if wraps else 0)) | (index >= size)
    return Refused("index", index, bad, f"dimension {dim} of the tensor has size {size:,}")
