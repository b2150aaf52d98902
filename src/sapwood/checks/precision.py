"""What 16 bits cannot hold: a small update to a weight, and a large position."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sapwood._observe.calls import Call, tensors_in
from sapwood._observe.sites import Site
from sapwood.checks import stack
from sapwood.checks.marks import Marks, inputs
from sapwood.checks.optimizers import learning_rate
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Check, NotMade, Run, Update

_HALVES = (torch.bfloat16, torch.float16)
_ADDS = ("add", "sub", "lerp", "addcdiv", "addcmul", "fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad")
_SAMPLE = 2048


@dataclass
class _Weight:
    """The first elements of a 16-bit tensor that is added to: which should have moved, and which did."""

    tensor: Tensor
    place: stack.Place
    start: Tensor
    meant: Tensor
    moved: Tensor
    in_optimizer: bool
    step: float = 0.0
    updates: set[int] = field(default_factory=set)


class UpdateRounded(Check):
    """Makes each in-place sum again in float32, on a sample of its elements."""

    kind = "update-rounded"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._weights: list[_Weight] = []
        self._marks = Marks[_Weight]()
        self._sums = Marks[set[int]]()
        self._rates: list[float] = []
        self._plain_optimizer = True

    def update(self, update: Update) -> None:
        if update.optimizer is not None:
            self._rates.append(learning_rate(update.optimizer) or 0.0)
            self._plain_optimizer = type(update.optimizer).__module__.startswith(("torch.", "transformers."))

    def before(self, call: Call) -> None:
        if (
            call.site.op.removeprefix("foreach_") not in _ADDS
            or not call.schema.written
            or call.site.phase == "backward"
        ):
            return
        targets = list(tensors_in(call.args[0]))
        if not any(target.dtype in _HALVES and self._is_weight(target, call) for target in targets):
            return
        shapes = {target.shape for target in targets} | {torch.Size()}
        if any(t.shape not in shapes or t.layout is not torch.strided for t in inputs(call)):
            return
        call.operator(*(args := _sampled(call.args)), **_sampled(call.kwargs))
        for target, exact in zip(targets, tensors_in(args[0]), strict=True):
            if target.dtype in _HALVES and target.ndim:
                now = _sampled(target)
                if (weight := self._marks.get(target)) is None:
                    weight = _Weight(target.detach(), stack.here(), now, now != now, now != now, self.run.stepping)
                    self._marks.set(target, weight)
                    self._weights.append(weight)
                if weight.tensor.is_set_to(target):
                    weight.meant |= exact != now
                    weight.moved |= now != weight.start
                    weight.step = max(weight.step, float((exact - now).abs().median()))
                    weight.updates.add(self.run.updates)

    def _is_weight(self, target: Tensor, call: Call) -> bool:
        if self.run.stepping and call.site.phase == "optimizer":
            # Another optimizer may keep what is rounded away for later, as Kahan's summation does, with a plain add.
            carries = not self._plain_optimizer and call.site.op.endswith("add") and "alpha" not in call.kwargs
            return not carries and (isinstance(target, nn.Parameter) or not self._plain_optimizer)
        updates = self._sums.get(target) or set()  # a weight or its average, unlike an activation, outlives the step
        self._sums.set(target, updates | {self.run.updates})
        return bool(updates - {self.run.updates})

    def problems(self) -> Iterator[Problem]:
        self.need_updates()
        if not self._weights:
            raise NotMade("no 16-bit weight was updated")
        last = self._rates[-2 * ENOUGH :]
        warming = bool(last) and max(last[len(last) // 2 :]) > max(
            self._rates[: -len(last) + len(last) // 2], default=0
        )
        if warming and all(weight.in_optimizer for weight in self._weights):
            raise NotMade("the learning rate was still rising")
        models = [*self.run.roots.values(), *filter(None, [self.run.model])]
        named = Marks[Tensor]()
        for known in (*(t for m in models for t in (*m.parameters(), *m.buffers())), *self.run.optimized.values()):
            named.set(known, known)
        for weight in self._weights:
            tensor, meant = named.get(weight.tensor), int(weight.meant.sum())
            stuck = int((weight.meant & ~weight.moved & (_sampled(weight.tensor) == weight.start)).sum())
            if len(weight.updates) < ENOUGH or not meant or stuck < 0.9 * meant:
                continue
            # Some biases, such as one before a norm, have only rounding noise for a gradient.
            if weight.in_optimizer and (warming or tensor is None or str(self.run.name(tensor)).endswith("bias")):
                continue
            dtype = str(weight.tensor.dtype).removeprefix("torch.")
            message = f"{stuck:,} of {meant:,} sampled elements never moved in {len(weight.updates)} updates: "
            message += f"{dtype} rounds away a step of {weight.step:.2g} on {float(weight.start.abs().median()):.2g}."
            yield self.problem(
                tensor, weight.place, message, "Keep these weights in float32, and use autocast for speed."
            )


def _sampled(value: Any) -> Any:
    """An operator's arguments, with a float32 copy of the first elements in place of each tensor."""
    if isinstance(value, dict):
        return {name: _sampled(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_sampled(item) for item in value]
    if isinstance(value, Tensor):
        return (value.detach().flatten()[:_SAMPLE] if value.ndim else value.detach()).to(torch.float32, copy=True)
    return value


Rounding = tuple[Site, nn.Module | None, str]


class PositionsRounded(Check):
    """Whole numbers are taken for positions if they count up evenly, or are drawn at random, or go on into a sine."""

    kind = "positions-rounded"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._looks = Counter[Site]()
        self._drawn = Marks[bool]()
        self._rounded = Marks[Rounding]()
        self._found: dict[Site, Rounding] = {}

    def after(self, call: Call, result: Any) -> None:
        op = call.site.op
        if call.site.phase != "forward" or call.schema.is_view or not isinstance(result, Tensor):
            return
        if op == "randint" or (op == "to_copy" and self._drawn.get(call.args[0])):
            self._drawn.set(result, result.numel() == max(result.shape, default=0))
        for rounding in self._rounded.on(inputs(call))[:1]:
            if op in ("sin", "cos", "polar"):
                self._found.setdefault(rounding[0], rounding)
            elif not any(tensor.requires_grad for tensor in inputs(call)):
                self._rounded.set(result, rounding)
        if (
            result.dtype in _HALVES
            and op in ("to_copy", "copy", "arange", "mul", "div")
            and self._looks[call.site] < 20
        ):
            if op == "arange":
                sources = [call.operator(*call.args, **call.kwargs | {"dtype": torch.float32})]
            else:
                cast = op in ("to_copy", "copy")
                sources = [t for t in inputs(call) if t.dtype not in _HALVES and (cast or not t.is_floating_point())]
            for source in sources:
                if source.numel() > 1 and not source.requires_grad and source.layout is torch.strided:
                    self._looks[call.site] += 1
                    self._look(call.site, source, result)

    def _look(self, site: Site, source: Tensor, result: Tensor) -> None:
        if source.is_meta or source.is_complex() or source.element_size() == 1:
            return
        values = source.flatten()[: 1 << 17].cpu().double()
        rounded = values.to(result.dtype).double()
        if not torch.equal(values, values.round()) or torch.equal(values, rounded) or values.abs().max() > 1 << 24:
            return
        whole, left = values.unique(), rounded.unique()
        example = int((values - rounded).abs().argmax())
        message = f"{values[example]:.0f} became {rounded[example]:.0f} in {str(result.dtype).removeprefix('torch.')}"
        message += (
            f", and {len(whole):,} distinct whole numbers became {len(left):,}." if len(left) < len(whole) else "."
        )
        rounding = site, self.module, message
        counts_up = len(left) < len(whole) and (values.diff().abs() == 1).double().mean() > 0.9
        if counts_up or (self._drawn.get(source) and self.run.running):
            self._found.setdefault(site, rounding)
        else:
            self._rounded.set(result, rounding)

    def problems(self) -> Iterator[Problem]:
        if not self._looks:
            raise NotMade("no data was cast to 16 bits")
        for site, module, message in self._found.values():
            fix = "Keep positions and timesteps in float32, outside autocast, and cast what is computed from them."
            yield self.problem(module, site, message, fix)
