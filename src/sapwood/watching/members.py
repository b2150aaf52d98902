"""The models and optimizers that a loop has been seen to use, as its driver is told of them."""

import weakref
from types import FrameType

from torch import Tensor, nn
from torch.optim import Optimizer

from sapwood import _ranks
from sapwood._loop.training import why_unsupported
from sapwood.guard.driver import Driver
from sapwood.watching import models, ranks
from sapwood.watching.tape.tape import Tape


class CannotWatch(Exception):
    """The run is of a kind that the watch must leave alone. The message says why."""


class Members:
    def __init__(self, driver: Driver, tape: Tape) -> None:
        self._driver, self._training, self._tape = driver, driver.training, tape
        self._training.names = []
        self.has_buffers: dict[int, bool] = {}
        """By id, each module of the known models."""
        self.called: set[int] = set()
        """Those that this step has called."""
        self.local: set[int] = set()
        """By id, the optimizers that this rank may step without the others."""
        self.group: _ranks.Group | None = None
        self.rank: int | None = None
        """The ranks that this process is known to train with, and its own."""
        self._strangers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._has_new_model = False

    def meet(self, module: nn.Module, frame: FrameType) -> None:
        if module in self._strangers:
            return
        if models.adopt_module(self._training, module, frame):
            self._has_new_model = True
            self.include()
        else:
            self._strangers.add(module)

    def meet_optimizer(self, optimizer: Optimizer, frame: FrameType) -> None:
        if "param_groups" in vars(optimizer):
            models.adopt_optimizer(self._training, optimizer, frame)
            self.include()

    def meet_loose_tensors(self) -> None:
        """For a loop with no model and no optimizer: what it trains is what its tape has read."""
        read = [leaf for e in self._tape.entries for leaf in (*e.args, *(slot.ref() for slot in e.inputs))]
        trained = {id(t): t for t in read if isinstance(t, Tensor) and t.requires_grad and t.is_leaf}
        if trained.keys() != set(map(id, self._training.loose)):
            self._training.loose[:] = trained.values()
            self.include()

    def forget_all(self) -> None:
        self._training.optimizers.clear()
        self._training.loose.clear()
        self._training.scaler = None
        models.keep_models(self._training, lambda model: False)
        self.include()

    def end_step(self) -> None:
        """A loop that copies its model at each step must not have all the copies kept."""
        if self._has_new_model:
            index, count = self._driver.index(), len(self._training.models)
            trained = {id(p) for p in index.parameters} - {id(p) for p in index.unowned}

            def is_in_use(model: nn.Module) -> bool:
                is_called = not self.called.isdisjoint(map(id, model.modules()))
                return is_called or not trained.isdisjoint(map(id, model.parameters()))

            models.keep_models(self._training, is_in_use)
            if len(self._training.models) != count:
                self.include()
        self._has_new_model = False
        self.called.clear()

    def include(self) -> None:
        """Take in a change to the training."""
        training = self._training
        if reason := next(filter(None, map(why_unsupported, training.models)), None):
            raise CannotWatch(reason)
        modules = [module for model in training.models for module in model.modules()]
        self.has_buffers = {id(module): next(module.buffers(), None) is not None for module in modules}
        self._driver.include()
        index = self._driver.index()
        self._tape.devices = index.devices or None
        if (group := training.group(index)) is None:
            return
        if training.process_group is None:
            self.local = {id(each) for each in training.optimizers if not ranks.is_shared(each, index)}
        if self.rank is None:
            self.group, self.rank = group, _ranks.rank()
            if not ranks.are_all("watched", group):
                raise CannotWatch("not every rank is watched; start each with sapwood run, or open sw.watch() in each")
