"""Takes back what a replay does to things that the guard was never told of."""

import contextlib
import gc
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sapwood import _torch
from sapwood._observe.calls import Call, Observer, tensors_in
from sapwood._tensors import dense_values
from sapwood.guard.step.snapshots import put_back


class CopyOnWrite(Observer):
    """Copies any tensor from before the run when the run is about to write to it, and sets older gradients aside.

    So a replay that ends before the update copies no weights. The memory of the `scratch` tensors is not looked after.
    `earlier` has gradients by their tensor's id, since a step may drop one before any operator shows that tensor. The
    gradients of the `own` parameters are left to the caller.
    """

    def __init__(
        self,
        scratch: Iterable[Tensor] = (),
        earlier: dict[int, Tensor | None] | None = None,
        own: Iterable[Tensor] = (),
    ) -> None:
        self._earlier = earlier or {}
        self._new: weakref.WeakSet[Any] = weakref.WeakSet(tensor.untyped_storage() for tensor in scratch)
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {id(p): (p, None) for p in own}
        self._versions = contextlib.ExitStack()

    def before(self, call: Call) -> None:
        for tensor in tensors_in(call.args):
            if tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._gradients:
                self._set_gradient_aside(tensor)
        for written in () if call.schema.is_view else call.written():
            values = dense_values(written)
            if values is not None and (storage := values.untyped_storage()) not in self._new:
                key = storage, values.storage_offset(), values.shape, values.stride(), values.dtype
                if key not in self._copies:
                    self._copies[key] = values.detach(), values.detach().clone()
                if not written.is_inference():
                    self._versions.enter_context(_torch.version_kept(written))

    def after(self, call: Call, result: Any) -> None:
        if not (call.schema.written or call.schema.is_view) or "batch_norm" in call.schema.name:
            self._new.update(v.untyped_storage() for t in tensors_in(result) if (v := dense_values(t)) is not None)

    def mark(self) -> int:
        return len(self._copies)

    def undo(self, mark: int = 0) -> set[Any]:
        """Put back what was first written since `mark`. Returns the storages whose values that has changed."""
        changed = set()
        while len(self._copies) > mark:
            (storage, *_), (values, saved) = self._copies.popitem()
            if dense_values(values) is not None and not values.equal(saved):
                changed.add(storage)
                put_back(values, saved)
        return changed

    def put_versions_back(self) -> None:
        """Hide the writes from autograd too. The script may yet go back through a graph that has saved the tensors."""
        self._versions.close()

    def put_gradients_back(self) -> None:
        for tensor, gradient in self._gradients.values():
            tensor.grad = gradient

    def _set_gradient_aside(self, leaf: Tensor) -> None:
        if (values := dense_values(leaf)) is not None and values.untyped_storage() not in self._new:
            self._gradients[id(leaf)] = leaf, self._earlier.get(id(leaf), leaf.grad)
            leaf.grad = None


class Others:
    """The optimizers, schedulers and accelerate's `Accelerator`s in this process, which a step may reach by any way."""

    def __init__(self) -> None:
        accelerator = getattr(sys.modules.get("accelerate"), "Accelerator", LRScheduler)
        found = [thing for thing in gc.get_objects() if issubclass(type(thing), (Optimizer, LRScheduler, accelerator))]
        self._groups = [g for o in found if isinstance(o, Optimizer) for g in vars(o).get("param_groups", ())]
        self._schedulers = [thing for thing in found if isinstance(thing, LRScheduler)]
        self._accelerators = [t for t in found if "step" in vars(t) and not isinstance(t, Optimizer | LRScheduler)]

    def gradients(self) -> dict[int, Tensor | None]:
        return {id(p): p.grad for group in self._groups for p in group["params"] if p.is_leaf}

    @contextlib.contextmanager
    def kept(self, optimizers: Collection[Optimizer]) -> Iterator[None]:
        """Undo the block's steps of the schedulers of `optimizers`, which may be more by the time that it ends."""
        schedulers = [(scheduler, dict(vars(scheduler))) for scheduler in self._schedulers]
        settings = {id(group): dict(group) for group in self._groups}
        windows = [(a, a.step, getattr(a.gradient_state, "sync_gradients", None)) for a in self._accelerators]
        try:
            yield
        finally:
            for scheduler, attributes in schedulers:
                optimizer = attributes.get("optimizer")
                if getattr(optimizer, "optimizer", optimizer) in optimizers:
                    vars(scheduler).update(attributes)
            for group in (group for optimizer in optimizers for group in optimizer.param_groups):
                group.update(settings.get(id(group), {}))
            for accelerator, step, syncs in windows:
                accelerator.step, accelerator.gradient_state.sync_gradients = step, syncs
