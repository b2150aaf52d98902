"""What feeds a loss: the wrong sort of numbers, or a column that meets a vector."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._observe.calls import Call
from sapwood._observe.sites import Site
from sapwood.checks import stack
from sapwood.checks.marks import COPIES, Marks, inputs, storage
from sapwood.checks.problem import Problem
from sapwood.checks.run import Check, NotMade, Run

_LOOKS = 3
"""How often one line's values are read."""

_DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


class LossInput(Check):
    kind = "loss-input"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._squashed = Marks[tuple[Site, nn.Module | None]]()
        self._looks = Counter[object]()
        self._found: dict[object, tuple[nn.Module | None, Site, str, str]] = {}

    def after(self, call: Call, result: Any) -> None:
        op = call.site.op
        if call.site.phase != "forward" or call.schema.is_view:
            return
        if op in ("softmax", "sigmoid"):
            self._squashed.set(result, (call.site, self.module))
        elif op in COPIES or call.schema.written:
            self._squashed.set(result, self._squashed.get(call.args[0]) if op in COPIES else None)
        elif op in ("log_softmax", "binary_cross_entropy_with_logits"):
            loss = "cross_entropy" if stack.torch_caller("cross_entropy") else op
            self._look(call.site, call.args[0], loss, "logits", call.named().get("dim"))
        elif op in ("nll_loss_forward", "nll_loss2d_forward") and call.named()["reduction"]:  # else it is a gather
            self._look(call.site, call.args[0], "nll_loss", "log-probabilities", 1)
        elif op in ("xlogy", "exp") and (frame := stack.torch_caller("kl_div")):
            self._look(call.site, frame.f_locals["input"], "kl_div", "log-probabilities", -1)
        elif op == "logsumexp" and (frame := stack.torch_caller("Categorical.__init__")):
            self._look(call.site, frame.f_locals["logits"], "Categorical(logits=...)", "logits", -1)

    def _look(self, site: Site, given: Tensor, loss: str, expected: str, dim: int | None) -> None:
        key = site.file, site.line, loss
        if not given.requires_grad or not given.numel() or self._looks[key] >= _LOOKS:
            return
        self._looks[key] += 1
        values = given.detach().float()
        low, high = float(values.min()), float(values.max())
        origin, module = self._squashed.get(given) or (None, None)
        sums_to_one = (
            dim is not None and values.ndim and values.shape[dim] > 1 and (values.sum(dim) - 1).abs().max() < 0.01
        )
        if low >= 0 and (sums_to_one or (origin and loss != "log_softmax")):
            got = f"the output of {origin.op}" if origin else "probabilities that sum to 1"
            fix = "Pass the raw scores" if expected == "logits" else "Use log_softmax"
            fix += f" in place of {got}."
        elif expected == "log-probabilities" and high > 0.01:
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
    size: int
    summed: bool = False


class LossBroadcast(Check):
    """Follows an [N, N] result to a loss. Pairs that are wanted get masked, ranked or multiplied out on the way."""

    kind = "loss-broadcast"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pairs = Marks[_Pairs]()
        self._unsqueezed = Marks[Site]()
        self._found: dict[object, _Pairs] = {}

    def after(self, call: Call, result: Any) -> None:
        site = call.site
        if site.phase != "forward" or not isinstance(result, Tensor):
            return
        if site.op == "unsqueeze" and result.ndim == 2:
            self._unsqueezed.set(result, site)
        if call.schema.is_view:
            if site.op in ("diagonal", "select", "slice") and self._pairs:
                self._pairs.set(result, None)
            return
        tensors = inputs(call)
        earlier = self._pairs.on(tensors)
        pairs = self._followed(call, earlier[0], tensors) if earlier else self._made(call, tensors)
        if pairs and result.numel() == 1 and any(tensor.requires_grad for tensor in tensors):
            self._found.setdefault(pairs.site[2:4], pairs)
        elif pairs or earlier:
            self._pairs.set(result, pairs)

    def _made(self, call: Call, tensors: list[Tensor]) -> _Pairs | None:
        site = call.site
        if site.op not in ("add", "sub", "mul", "div", *_DISTANCES) or len(tensors) != 2:
            return None
        frame = stack.torch_caller(*_DISTANCES) if site.op == "sub" or site.op in _DISTANCES else None
        pair = [frame.f_locals["input"], frame.f_locals["target"]] if frame else tensors
        vector, column = sorted(pair, key=Tensor.dim)
        if vector.ndim != 1 or len(vector) < 2 or column.shape != (len(vector), 1):
            return None
        if frame is None:
            asked = self._unsqueezed.get(column)
            if asked and (column.requires_grad or asked[2:4] == site[2:4]):  # `x[:, None]` asks for the pairs
                return None
            weights = isinstance(vector, nn.Parameter) or id(vector) in {
                id(b) for m in self.run.running for b in m.buffers()
            }
            if weights or storage(column) is storage(vector) or (column.requires_grad and vector.requires_grad):
                return None
        return _Pairs(site, self.module, len(vector))

    def _followed(self, call: Call, pairs: _Pairs, tensors: list[Tensor]) -> _Pairs | None:
        op = call.site.op
        if op in ("sum", "mean", "linalg_vector_norm"):
            return replace(pairs, summed=True)
        elementwise = torch.Tag.pointwise in getattr(call.operator, "tags", ()) or op in (*COPIES, *_DISTANCES)
        others = [tensor for tensor in tensors if self._pairs.get(tensor) is None and 0 not in tensor.stride()]
        return pairs if elementwise and not pairs.summed and all(t.numel() <= pairs.size for t in others) else None

    def problems(self) -> Iterator[Problem]:
        if not self.run.backwards:
            raise NotMade("there was no backward pass")
        for pairs in self._found.values():
            size = pairs.size
            message = (
                f"Shapes [{size}, 1] and [{size}] met in {pairs.site.op}, and the loss takes in all {size * size:,} "
            )
            message += "pairs: each sample is compared with every other sample's value."
            yield self.problem(pairs.module, pairs.site, message, "Give both one shape, with squeeze(1) on the column.")
