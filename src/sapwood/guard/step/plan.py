"""How little a healthy step has to copy and read. The first steps are read whole, and show what the rest need."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from sapwood import _torch
from sapwood._finite import exact
from sapwood._loop.index import ModelIndex
from sapwood._loop.training import Training
from sapwood.guard.step.snapshots import CopyBudget, StartState

_FIRST_UPDATES = 2
"""The plan learns from this many updates. The first of them creates the optimizer's state, and so is not typical."""
_FIRST_STEPS = 32
"""It stops learning after this many steps, also if they only accumulate gradients or evaluate."""
_THOROUGH_EVERY = 100
_KEPT_BYTES = 32 << 20
"""How much of the parameters is copied while the plan learns. A codebook or a table of centroids fits into that."""


class Plan:
    """What is known of the steps on one set of layers and parameters. Only `index` holds any tensor."""

    def __init__(self, index: ModelIndex) -> None:
        self.index = index
        self.holds_tensors = True
        self._identities = index.identities
        self._kept_ids = set(map(id, _smallest(index.parameters)))
        self._written_ids: set[int] = set()
        self._masks: set[int] = set()
        self._unfilled: set[int] = set()
        self._steps = self._updates = 0
        self._gradient: weakref.ref[Any] | None = None
        self._has_gradient_hooks = False
        self.budget = CopyBudget()
        self.is_learning = True
        self.is_thorough = True
        """Whether this step reads all weights and optimizer state, in case other code has written to them."""
        self.writes_after_update = False
        """Whether the step goes on to change the weights after its optimizer has, as clamping them does."""
        self.reads_result = True
        """Whether the last step's result was more than the numbers that had been read before its update."""
        self.keeps_gradients = False
        """Whether the gradients stay in the same memory from update to update."""

    def fits(self, training: Training) -> bool:
        """Tell whether this is still the plan for `training`. After `release`, this lists its tensors again."""
        if self.holds_tensors:
            return self.index.is_current()
        self.index, self.holds_tensors = training.index(), True
        return self.index.identities == self._identities

    def release(self) -> None:
        """Let go of the tensors, and keep what has been learnt."""
        self.index, self.holds_tensors = ModelIndex((), ()), False

    def may_update_on_the_devices_thread(self) -> bool:
        """Tell whether a parameter on an accelerator has a hook of the user's, as for an optimizer inside backward."""
        if self.is_learning or self.is_thorough:
            index = self.index
            self._has_gradient_hooks = index.is_on_accelerator and any(
                map(_torch.count_gradient_hooks, index.parameters)
            )
        return self._has_gradient_hooks

    def kept(self) -> list[Tensor]:
        """List the parameters that the step may write by itself, as it does a moving codebook."""
        if not self._kept_ids:
            return []
        return [parameter for parameter in self.index.parameters if id(parameter) in self._kept_ids]

    def buffers(self) -> list[Tensor]:
        """List what is read at each step besides the gradients."""
        found = []
        for position, buffer in enumerate(self.index.buffers()):
            if position in self._unfilled:
                continue
            if position in self._masks:
                found.append(buffer.amax())  # which is finite for a mask, and shows a NaN
            elif self.is_thorough or not self.budget.is_constant(buffer):
                found.append(buffer)
        return found + self.kept()

    def find_masks(self) -> None:
        """Note the buffers that hold a NaN or Inf. After a healthy step, whatever they hold is there on purpose."""
        buffers = self.index.buffers()
        self._masks, self._unfilled = set(), set()
        for position, (buffer, kinds) in enumerate(zip(buffers, exact.find(buffers), strict=True)):
            if kinds.nan:
                self._unfilled.add(position)
            elif kinds.could_be_mask and _has_a_maximum(buffer):
                self._masks.add(position)

    def note_update(self, gradients: list[Tensor]) -> None:
        """Learn from an update that is about to run."""
        if gradients and type(gradients[-1]) is Tensor and gradients[-1].layout is torch.strided:
            storage = gradients[-1].untyped_storage()
            self.keeps_gradients |= self._gradient is not None and self._gradient() is storage
            self._gradient = weakref.ref(storage)

    def learn(self, start: StartState, written: list[Tensor], has_updated: bool) -> None:
        """Learn from a healthy step. `written` are the trained parameters that it had changed before their update."""
        self._steps += 1
        self.is_thorough = self._steps % _THOROUGH_EVERY == 0
        if self.is_thorough:
            self._unfilled = set()
        if not self.is_learning:
            return
        self._updates += has_updated
        self.is_learning = self._updates < _FIRST_UPDATES and self._steps < _FIRST_STEPS
        self._written_ids.update(map(id, written))
        idle = [(parameter, saved) for parameter, saved in start.parameters if parameter.grad is None]
        with _torch.unwatched():
            for parameter, saved in idle:
                if id(parameter) not in self._written_ids and not parameter.equal(saved):
                    self._written_ids.add(id(parameter))
        self._kept_ids = set(self._written_ids)
        if self.is_learning:
            self._kept_ids.update(id(parameter) for parameter, _ in idle)


def _has_a_maximum(buffer: Tensor) -> bool:
    is_dense = type(buffer) is Tensor and buffer.layout is torch.strided
    return is_dense and buffer.dtype.itemsize > 1 and not buffer.is_complex()


def _smallest(parameters: list[Tensor]) -> list[Tensor]:
    """Pick the parameters that fit into `_KEPT_BYTES`: frozen ones first, and of each kind the smallest."""
    plain = [p for p in parameters if type(p) in (nn.Parameter, Tensor) and p.layout is torch.strided and not p.is_meta]
    kept, room = [], _KEPT_BYTES
    for parameter in sorted(plain, key=lambda p: (p.requires_grad, p.nbytes)):
        if parameter.nbytes <= room:
            kept.append(parameter)
            room -= parameter.nbytes
    return kept
