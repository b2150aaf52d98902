"""How little a healthy step has to copy and read. The first steps are read whole, and show what the rest need."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood._finite import exact
from sapwood._loop.index import ModelIndex
from sapwood.guard.step.snapshots import StartState

LARGE = 1e12
"""Below this, no gradient or weight overflows the state of one of torch's optimizers, unless that is in float16."""

_FIRST_UPDATES, _FIRST_CALLS = 2, 32
_THOROUGH_EVERY = 100
_KEPT_BYTES = 32 << 20
_UNDERSTOOD = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_WIDE = (torch.float32, torch.float64)


class Plan:
    """What is known of the steps on one `index`."""

    def __init__(self, index: ModelIndex) -> None:
        self.index = index
        self.kept = _smallest(index.parameters)
        """The parameters that the step may write by itself, as it does a moving codebook. They are like buffers."""
        self.writes_after_update = False
        self.runs_backward = False
        self.reads_result = True
        """Whether the last step's result was more than the numbers that had been read before its update."""
        self.probed: dict[Optimizer, Tensor | None] = {}
        """For each optimizer, the parameter that shows how its gradients are clipped. None if they are not."""
        self.loss_at: tuple[Optimizer, int, int] | None = None
        """At whose update the returned loss was among the step's single numbers, of how many, and where."""
        self._masks: set[int] = set()
        self._unfilled: set[int] = set()
        self._written: set[int] = set()
        self._calls = self._updates = 0
        self.is_learning = True
        self.is_thorough = True
        """Whether this call reads all weights and optimizer state, in case other code has written to them."""

    def buffers(self) -> list[Tensor]:
        """What is read at each step besides the gradients. Of a mask only the largest value is, which shows a NaN."""
        buffers = self.index.buffers() + self.kept
        if not (self._masks or self._unfilled):
            return buffers
        return [b.amax() if i in self._masks else b for i, b in enumerate(buffers) if i not in self._unfilled]

    def find_masks(self) -> None:
        """After a healthy call, so that whatever the buffers hold is there on purpose."""
        buffers = self.index.buffers()
        plain = [type(b) is Tensor and b.layout is torch.strided and b.dtype.itemsize > 1 for b in buffers]
        found = exact.find(buffers)
        self._masks = {i for i, b in enumerate(buffers) if found[i].could_be_mask and plain[i] and not b.is_complex()}
        self._unfilled = {i for i, kinds in enumerate(found) if kinds.nan}

    def learn(self, start: StartState, updated: bool) -> None:
        """Take note of a healthy call."""
        self._calls += 1
        self.is_thorough = self._calls % _THOROUGH_EVERY == 0
        if self.is_thorough:
            self._unfilled = set()
        if self.is_learning:
            self._updates += updated
            self.is_learning = self._updates < _FIRST_UPDATES and self._calls < _FIRST_CALLS
            idle = [(p, saved) for p, saved in start.parameters if p.grad is None]
            self._written |= {id(p) for p, saved in idle if id(p) not in self._written and not p.equal(saved)}
            self.kept = [p for p, _ in idle if self.is_learning or id(p) in self._written]


def cannot_fail(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    """Whether an update of `parameters` is sure to be finite, given moderate gradients."""
    if type(optimizer) not in _UNDERSTOOD:
        return False
    for parameter in parameters:
        if parameter.dtype not in _WIDE:
            return False
    for group in optimizer.param_groups:
        rate, eps = group["lr"], group.get("eps", 1.0)
        first, second = group.get("betas") or (group["momentum"], group["dampening"])
        for value in rate, first, second:
            if isinstance(value, Tensor) and not value.is_cpu:
                return False
        moderate = abs(rate) <= 1e3 and 0 <= rate * group["weight_decay"] <= 1 and 1e-20 <= eps < math.inf
        if not (moderate and 0 <= first < 1 and 0 <= second < 1):
            return False
    return True


def _smallest(parameters: list[Tensor]) -> list[Tensor]:
    plain = [p for p in parameters if type(p) in (nn.Parameter, Tensor) and p.layout is torch.strided and not p.is_meta]
    kept, room = [], _KEPT_BYTES
    for parameter in sorted(plain, key=lambda p: (p.requires_grad, p.nbytes)):
        if parameter.nbytes <= room:
            kept.append(parameter)
            room -= parameter.nbytes
    return kept
