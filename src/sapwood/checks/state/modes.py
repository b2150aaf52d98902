"""A model that stays in eval mode after a validation, and trains on without its dropout or its BatchNorm."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from sapwood import _torch
from sapwood.checks.evidence import stack
from sapwood.checks.evidence.stack import Place
from sapwood.checks.problem import Problem
from sapwood.checks.run import ENOUGH, Check, NotMade, Run, WeightUpdate

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass
class _History:
    """The modes in which one model has been called."""

    modes: set[bool] = field(default_factory=set)
    """Of its calls with gradients since its last update: True for train mode."""
    layer: nn.Module | None = None
    """One that was seen to train in train mode, and that acts otherwise in eval mode."""
    validated_after: int | None = None
    updates_in_eval: int = 0
    place: Place = field(default_factory=Place)


class EvalModeInTraining(Check):
    """Follows whole models. One layer may be put in eval mode on purpose (test_statistics_that_are_frozen_later)."""

    kind = "eval-mode-in-training"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._histories = defaultdict[nn.Module, _History](_History)
        self._first_validation: int | None = None
        self._found: dict[nn.Module, tuple[Place, str]] = {}

    def returned(self, module: nn.Module, arguments: Any, result: Any) -> None:
        if self.run.running or id(module) not in self.run.called or _torch.running_node() is not None:
            return
        history = self._histories[module]
        is_training = any(part.training for part in _torch.unwrap(module).modules())
        if torch.is_grad_enabled():
            history.modes.add(is_training)
            history.place = stack.here()
            history.layer = history.layer or next(filter(_acts_in_training, module.modules()), None)
        elif not is_training:
            history.validated_after = self.run.updates
            self._first_validation = self._first_validation or self.run.updates

    def update(self, update: WeightUpdate) -> None:
        stepped = {id(parameter) for parameter in update.parameters if parameter.grad is not None}
        for model, history in self._histories.items():
            if stepped.isdisjoint(map(id, model.parameters())):  # test_a_critic_that_rests_in_eval_mode
                continue
            if True in history.modes:
                history.validated_after, history.updates_in_eval = None, 0
            elif history.modes and history.layer is not None and history.validated_after is not None:
                history.updates_in_eval += 1
            if history.updates_in_eval == ENOUGH:
                message = f"It trained in train mode, was evaluated after update {history.validated_after}, and then "
                message += f"kept training in eval mode, where its {type(history.layer).__name__} behaves differently."
                self._found.setdefault(model, (history.place, message))
            history.modes = set()

    def problems(self) -> Iterator[Problem]:
        histories = [history for history in self._histories.values() if history.layer is not None]
        if not histories:
            raise NotMade("no model trained with a dropout or BatchNorm layer")
        if not self._first_validation or self.run.updates < self._first_validation + ENOUGH:
            raise self.too_short("training did not continue after a validation")
        for model, (place, message) in self._found.items():
            yield self.problem(model, place, message, "Call train() after each validation.")


def _acts_in_training(layer: nn.Module) -> bool:
    if not layer.training:
        return False
    if isinstance(layer, _DROPOUTS):
        return layer.p > 0
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0
    return isinstance(layer, _NORMS) and layer.track_running_stats
