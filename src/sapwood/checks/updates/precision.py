"""What 16 bits cannot hold: a small update to a weight, and a large position."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sapwood import _tensors
from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.marks import Marks, inputs
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, BackwardPass, Check, NotMade, Run
from sapwood.checks.updates.optimizers import learning_rate

_HALVES = (torch.bfloat16, torch.float16)
_CASTS = ("to_copy", "copy", "arange", "mul", "div")
_ADDS = ("add", "sub", "lerp", "addcdiv", "addcmul", "fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad")
_STUCK_IN_AN_OPTIMIZER, _STUCK_ELSEWHERE = 0.9, 0.75
"""The share of a weight's elements that must never move. Elsewhere is an average, or an update by hand."""


@dataclass
class _Sum:
    """A 16-bit sum that is made at each update: its first elements and terms, and which of them have changed since."""

    tensor: Tensor
    place: stack.Place
    first: list[Tensor]
    moved: Tensor
    pushed: Tensor
    rates: list[float | None]


class UpdateRounded(Check):
    """Finds the weights, and the averages of weights, that stay put while what is added to them changes."""

    kind = "update-rounded"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._weights = Marks[bool]()
        self._shapes: set[torch.Size] = set()
        self._sums: dict[object, _Sum] = {}
        self._made = Counter[object]()  # since the last backward pass

    def after_backward(self, backward: BackwardPass) -> None:
        weights = [leaf for leaf in backward.leaves if isinstance(leaf, nn.Parameter)]
        self._weights.set(weights, True)
        self._shapes.update(weight.shape for weight in weights if weight.ndim)
        self._made.clear()

    def after(self, call: Call, result: Any) -> None:
        if call.site.op.removeprefix("foreach_") not in _ADDS or call.site.phase == "backward":
            return
        optimizer = self.run.stepping if call.site.phase == "optimizer" else None
        # See test_kahan_summation.
        if optimizer is not None and not type(optimizer).__module__.startswith(("torch.", "transformers.")):
            return  # it may keep what is rounded away for later, as Kahan's summation does
        sums = list(tensors_in(call.args[0] if call.schema.written else result))
        columns = [terms for argument in call.args if len(terms := list(tensors_in(argument))) == len(sums)]
        for total, *terms in zip(sums, *columns, strict=True):
            if total.dtype not in _HALVES or _tensors.dense_values(total) is None:
                continue
            terms = [term for term in terms if term.shape == total.shape and term.layout is torch.strided]
            is_average = optimizer is None and total.shape in self._shapes and len(terms) > 1
            is_in_graph = torch.is_grad_enabled() and any(term.requires_grad for term in terms)
            if (is_average and not is_in_graph) or self._weights.get(total):
                self._note(call.site, total, terms, learning_rate(optimizer) if optimizer else None)

    def _note(self, site: Site, total: Tensor, terms: list[Tensor], rate: float | None) -> None:
        self._made[site, total.shape] += 1
        key = site, total.shape, self._made[site, total.shape]
        now = [_tensors.unwrapped(tensor).detach().flatten()[:2048].clone() for tensor in (total, *terms)]
        never = torch.zeros_like(now[0], dtype=torch.bool)
        each = self._sums.setdefault(key, _Sum(total.detach(), stack.here(), now, never, never.clone(), []))
        each.rates.append(rate)
        each.moved |= now[0] != each.first[0]
        for term, first in zip(now[1:], each.first[1:], strict=False):
            each.pushed |= (term != first) & (now[0] != 0)

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        sums = [each for each in self._sums.values() if len(each.rates) >= ENOUGH and each.rates[-1] != 0]
        if not sums:
            raise NotMade("no 16-bit weight was updated")
        if not (sums := [each for each in sums if (each.rates[-1] or 0) <= max(rate or 0 for rate in each.rates[:-1])]):
            raise NotMade("the learning rate was still rising")
        named = Marks[Tensor]()
        for _, member in self.run.members():
            named.set(member, member if isinstance(member, Tensor) else None)
        for each in sums:
            weight, pushed, stuck = named.get(each.tensor), each.pushed.sum(), (each.pushed & ~each.moved).sum()
            # Some biases, such as one before a norm, have only rounding noise for a gradient.
            is_bias = weight is not None and str(self.run.name(weight)).endswith("bias")
            share = _STUCK_IN_AN_OPTIMIZER if each.rates[-1] else _STUCK_ELSEWHERE
            if pushed and stuck >= share * pushed and not is_bias:  # test_a_bias_that_stays_put
                size, dtype = each.first[0][each.pushed].abs().median(), str(each.tensor.dtype).removeprefix("torch.")
                message = f"{stuck:,} of {pushed:,} sampled elements never moved in {len(each.rates)} updates"
                message += f" at a rate of {each.rates[-1]:.2g}." if each.rates[-1] else "."
                message += f" Near {size:.2g}, {dtype} has steps of {size.nextafter(2 * size) - size:.2g}."
                fix = "Keep these weights in float32, and use autocast for speed."
                yield self.problem(weight, each.place, message, fix)


class _Rounding(NamedTuple):
    site: Site
    module: nn.Module | None
    message: str
    is_per_sample: bool


class PositionsRounded(Check):
    """Whole numbers are positions if they count up or go into a sine, and timesteps if a model takes one a sample."""

    kind = "positions-rounded"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._looks = Counter[Site]()
        self._rounded = Marks[_Rounding]()
        self._found: dict[Site, _Rounding] = {}

    def after(self, call: Call, result: Any) -> None:
        op = call.site.op
        if call.site.phase != "forward" or call.schema.is_view or not isinstance(result, Tensor):
            return
        for rounding in self._rounded.on(tensors := inputs(call))[:1]:
            is_feature = rounding.is_per_sample and self.run.running and op in ("addmm", "mm", "embedding", "index")
            is_length = op == "div" and self._rounded.on(list(tensors_in(call.args[1])))
            if op in ("sin", "cos", "polar") or is_feature:
                self._found.setdefault(rounding.site, rounding)
            # See test_a_mean_over_lengths_in_bfloat16.
            elif not is_length and not any(tensor.requires_grad for tensor in tensors):
                self._rounded.set(result, rounding)
        if result.dtype in _HALVES and op in _CASTS and self._looks[call.site] < 20:
            if op == "arange":
                tensors = [call.operator(*call.args, **call.kwargs | {"dtype": torch.float32})]
            for source in tensors:
                is_cast = source.dtype not in _HALVES and (op not in ("mul", "div") or not source.is_floating_point())
                if is_cast and source.numel() > 1 and not source.requires_grad and source.layout is torch.strided:
                    self._looks[call.site] += 1
                    self._look(call.site, source, result)

    def _look(self, site: Site, source: Tensor, result: Tensor) -> None:
        if source.is_meta or source.is_complex() or source.element_size() == 1:
            return
        values = source.flatten()[: 1 << 17].cpu().double()
        rounded = values.to(result.dtype).double()
        if not torch.equal(values, values.round()) or torch.equal(values, rounded) or values.abs().max() > 1 << 24:
            return
        whole, left, worst = len(values.unique()), len(rounded.unique()), int((values - rounded).abs().argmax())
        message = f"{values[worst]:.0f} became {rounded[worst]:.0f} in {str(result.dtype).removeprefix('torch.')}"
        message += f", and {whole:,} distinct whole numbers became {left:,}." if left < whole else "."
        is_per_sample = source.dtype is torch.int64 and source.numel() == len(source)
        rounding = _Rounding(site, self.module, message, is_per_sample)
        if left < whole and (values.diff() == 1).double().mean() > 0.9 and values.max() > 0:
            self._found.setdefault(site, rounding)
        else:
            self._rounded.set(result, rounding)

    def problems(self) -> Iterator[Problem]:
        if not self._looks:
            raise NotMade("no data was cast to 16 bits")
        for site, module, message, _ in self._found.values():
            fix = "Keep positions and timesteps in float32, outside autocast, and cast what is computed from them."
            yield self.problem(module, site, message, fix)
