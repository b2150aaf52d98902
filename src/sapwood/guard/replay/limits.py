"""The values that torch's operators refuse, such as an index out of range.

An accelerator refuses them with an assert after which the device is lost, so there they are looked for first.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sapwood._finite import exact
from sapwood._observe.calls import Call, Observer
from sapwood._text import counted

_BY_DIM = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}
_BY_DIM |= {"index_reduce"}
_CLASSES = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_TABLES = {"embedding", "embedding_bag", "embedding_bag_forward_only", "embedding_renorm"}


class Refused(NamedTuple):
    """`bad` marks the elements of `values` that are past the `limit`."""

    noun: str
    values: Tensor
    bad: Tensor
    limit: str
    fix: str | None = None


def refused(call: Call) -> Refused | None:
    """What this call is sure to refuse."""
    if call.schema.namespace != "aten":
        return None
    try:
        found = [r for r in _limits(call.schema.name.strip("_"), call.named()) if exact.anywhere(r.bad.contiguous())]
    except (IndexError, KeyError, TypeError):  # the call is wrong in its form, which torch will say
        return None
    return found[0] if found else None


class CheckBeforeLaunch(Observer):
    """Raises on the host what an accelerator would assert."""

    def before(self, call: Call) -> None:
        first = call.args[0] if call.args else None
        if isinstance(first, Tensor) and first.device.type not in ("cpu", "meta") and (found := refused(call)):
            kind = RuntimeError if found.values.is_floating_point() else IndexError
            value = found.values[found.bad].flatten()[0].item()
            raise kind(f"{call.site.op}: {found.noun} {value} is out of range; {found.limit}")


def _limits(op: str, named: dict[str, Any]) -> list[Refused]:
    if op in _CLASSES:
        target, scores = named["target"], named["self"]
        count = scores.shape[min(1, scores.dim() - 1)]
        bad = ((target < 0) | (target >= count)) & (target != named.get("ignore_index", -100))
        fix = f"map the labels to 0..{count - 1}, or give the model an output for each class"
        return [Refused("label", target, bad, f"there are {counted(count, 'class', 'classes')}", fix)]
    if op in _TABLES:
        ids, count = named["indices"], len(named.get("weight", named.get("self")))  # type: ignore[arg-type]
        fix = "give the embedding a row for each id, or mend the ids"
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
    return []


def _index(index: Tensor, tensor: Tensor, dim: int, *, wraps: bool) -> Refused:
    size = tensor.shape[dim]
    bad = (index < (-size if wraps else 0)) | (index >= size)
    return Refused("index", index, bad, f"dimension {dim} of the tensor has size {size:,}")
