"""What feeds a loss: the wrong sort of numbers, or a column that meets a vector."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._loop.by_hand import graph_of, leaves_of
from sapwood._observe.calls import Call
from sapwood._observe.frames import variables_of
from sapwood._observe.sites import Site
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import Marks, inputs, storage
from sapwood.checks.problem import Problem
from sapwood.checks.run import BackwardPass, Check, NotMade, Run

_LOOKS = 3
"""How often one line's values are read."""

_KEEP_PROBABILITIES = (
    "to_copy",
    "clone",
    "index",
    "index_select",
    "masked_select",
    "stack",
    "cat",
    "mul",
    "div",
    "clamp",
)
_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


class LossInput(Check):
    """Finds probabilities given to a loss that takes logits, and other values given for log-probabilities."""

    kind = "loss-input"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._squashed = Marks[tuple[Site, nn.Module | None]]()
        self._logarithms = Marks[bool]()  # which a policy gradient multiplies by rewards of either sign
        self._looks = Counter[object]()
        self._found: dict[object, tuple[nn.Module | None, Site, str, str]] = {}

    def after(self, call: Call, result: Any) -> None:
        op = call.site.op
        if call.site.phase != "forward" or call.schema.is_view:
            return
        if op == "log_softmax" or (op in _KEEP_PROBABILITIES and self._logarithms.on(inputs(call))):
            self._logarithms.set(result, True)
        if op in ("softmax", "sigmoid"):
            self._squashed.set(result, (call.site, self.module))
        elif op in _KEEP_PROBABILITIES or call.schema.written:
            origins = [self._squashed.get(t) for t in inputs(call) if t.requires_grad] if self._squashed else []
            is_kept = op in _KEEP_PROBABILITIES and origins and all(origins)
            self._squashed.set(result, origins[0] if is_kept else None)
        elif op == "ctc_loss":
            self._look(call.site, call.args[0], op, "log-probabilities", -1)
        elif op in ("log_softmax", "binary_cross_entropy_with_logits"):
            loss = "cross_entropy" if stack.torch_caller("cross_entropy") else op
            self._look(call.site, call.args[0], loss, "logits", call.named().get("dim"))
        # See test_other_losses.
        elif op in ("nll_loss_forward", "nll_loss2d_forward") and call.named()["reduction"]:  # else it is a gather
            self._look(call.site, call.args[0], "nll_loss", "log-probabilities", min(1, call.args[0].ndim - 1))
        elif op in ("xlogy", "exp") and (frame := stack.torch_caller("kl_div")):
            self._look(call.site, variables_of(frame)["input"], "kl_div", "log-probabilities", -1)
        elif op == "logsumexp" and (frame := stack.torch_caller("Categorical.__init__")):
            self._look(call.site, variables_of(frame)["logits"], "Categorical(logits=...)", "logits", -1)

    def _look(self, site: Site, given: Tensor, loss: str, expected: str, dim: int | None) -> None:
        key = site.file, site.line, loss
        if not given.requires_grad or not given.numel() or self._looks[key] >= _LOOKS:
            return
        self._looks[key] += 1
        values = given.detach().float()
        low, high = float(values.min()), float(values.max())
        origin, module = self._squashed.get(given) or (None, None)
        has_classes = dim is not None and values.ndim > 0 and values.shape[dim] > 1
        sums_to_one = has_classes and (values.sum(dim) - 1).abs().max() < 0.01
        is_squashed = origin and high <= 2 and (loss != "log_softmax" or origin.op == "softmax")  # dropout scales up
        if low >= 0 and (sums_to_one or is_squashed):
            got = f"the output of {origin.op}" if origin else "probabilities that sum to 1"
            fix = "Pass the raw logits: the loss turns them into probabilities itself."
            fix = fix if expected == "logits" else "Use log_softmax in place of softmax."
        # See test_log_probabilities_weighted_by_rewards.
        elif expected == "log-probabilities" and high > 0.01 and not self._logarithms.get(given):
            got, fix = "positive numbers", "Apply log_softmax first."
        else:
            return
        message = f"{loss} at line {site.line} takes {expected}, but got {got}: from {low:.3g} to {high:.3g}."
        self._found.setdefault(key, (module, origin or site, message, fix))

    def problems(self) -> Iterator[Problem]:
        if not self._looks:
            raise NotMade("no loss took logits or log-probabilities")
        return (self.problem(*found) for found in self._found.values())


@dataclass(frozen=True)
class _Pairs:
    """A tensor that holds each sample paired with each other one, or sums of them."""

    site: Site
    module: nn.Module | None
    shapes: tuple[torch.Size, torch.Size]
    summed: bool = False
    is_squared: bool = False


class LossBroadcast(Check):
    """Follows an [N, N] result to a loss. Pairs that are wanted get masked, ranked or multiplied out on the way."""

    kind = "loss-broadcast"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pairs = Marks[_Pairs]()
        self._totals = Marks[_Pairs]()
        self._unsqueezed = Marks[torch.Size]()
        self._found: dict[object, _Pairs] = {}

    def after(self, call: Call, result: Any) -> None:
        if call.site.phase != "forward" or not isinstance(result, Tensor):
            return
        if call.schema.is_view:
            if call.site.op == "unsqueeze":
                self._unsqueezed.set(result, result.shape)
            elif call.site.op in ("diagonal", "select", "slice") and self._pairs:
                self._pairs.set(result, None)
            return
        tensors = inputs(call)
        for total in self._totals.on(tensors)[:1]:
            self._totals.set(result, total)
        earlier = self._pairs.on(tensors)
        pairs = self._followed(call, earlier[0], tensors) if earlier else self._made(call, tensors)
        if pairs and result.numel() == 1 and any(tensor.requires_grad for tensor in tensors):
            self._totals.set(result, pairs)
        elif pairs or earlier:
            self._pairs.set(result, pairs)

    def before_backward(self, backward: BackwardPass) -> None:
        for pairs in self._totals.on(backward.losses):
            self._found.setdefault((pairs.site.file, pairs.site.line), pairs)

    def _made(self, call: Call, tensors: list[Tensor]) -> _Pairs | None:
        site = call.site
        if site.op not in ("add", "sub", "mul", "div", *_DISTANCES) or len(tensors) != 2:
            return None
        frame = stack.torch_caller(*_DISTANCES) if site.op == "sub" or site.op in _DISTANCES else None
        given = variables_of(frame) if frame else dict(zip(("input", "target"), tensors, strict=True))
        vector, column = sorted((given["input"], given["target"]), key=Tensor.dim)
        if column.is_nested or [n for n in vector.shape if n != 1] != [n for n in column.shape if n != 1]:
            return None
        if torch.broadcast_shapes(vector.shape, column.shape).numel() == vector.numel():
            return None
        if frame is None and self._may_be_wanted(column, vector):
            return None
        return _Pairs(site, self.module, (column.shape, vector.shape))

    def _may_be_wanted(self, column: Tensor, vector: Tensor) -> bool:
        """Tell whether pairs that were written by hand look meant (test_pairs_that_are_wanted)."""
        if vector.ndim == column.ndim or storage(column) is storage(vector):
            return True
        if column.requires_grad and self._unsqueezed.get(column) == column.shape:
            return True
        buffers = (buffer for module in self.run.running for buffer in module.buffers())
        if isinstance(vector, nn.Parameter) or any(vector is buffer for buffer in buffers):
            return True
        if not (column.requires_grad and vector.requires_grad):
            return False
        return _is_learnt(column) == _is_learnt(vector)  # the input of a physics-informed net has a gradient too

    def _followed(self, call: Call, pairs: _Pairs, tensors: list[Tensor]) -> _Pairs | None:
        op = call.site.op
        # See test_pairs_that_are_wanted.
        if op == "exp" and pairs.is_squared:  # a Gaussian kernel, as in MMD
            return None
        if op in ("sum", "mean", "linalg_vector_norm"):
            return replace(pairs, summed=True)
        elementwise = torch.Tag.pointwise in getattr(call.operator, "tags", ()) or op in ("to_copy", *_DISTANCES)
        others = [tensor for tensor in tensors if self._pairs.get(tensor) is None and 0 not in tensor.stride()]
        is_unmasked = all(tensor.numel() <= pairs.shapes[0].numel() for tensor in others)
        pairs = replace(pairs, is_squared=True) if op == "pow" else pairs
        return pairs if elementwise and is_unmasked and not pairs.summed else None

    def problems(self) -> Iterator[Problem]:
        if not self.run.backwards:
            raise NotMade("there was no backward pass")
        for pairs in self._found.values():
            column, vector, both = map(list, (*pairs.shapes, torch.broadcast_shapes(*pairs.shapes)))
            message = (
                f"Shapes {column} and {vector} were broadcast by {pairs.site.op} to {both}, all of which went into "
            )
            message += "the loss: each sample is paired with every other sample's value."
            yield self.problem(
                pairs.module, pairs.site, message, "Give both the same shape, with squeeze or unsqueeze."
            )


def _is_learnt(tensor: Tensor) -> bool:
    """Tell whether a tensor is, or was computed from, a parameter."""
    return any(isinstance(leaf, nn.Parameter) for leaf in (tensor, *leaves_of(graph_of([tensor]))))
