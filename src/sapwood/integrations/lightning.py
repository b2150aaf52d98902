"""The guard for Lightning."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Unpack

from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from sapwood._files import PathLike
from sapwood.guard import Core, Finding, Guard
from sapwood.guard.options import GuardOptions
from sapwood.guard.step.client import Client
from sapwood.guard.step.inputs import Arguments

_TOTALS = ("value", "cumulated_batch_size")


class GuardCallback(Callback):
    """Guards each training batch. `options` are those of `Guard`.

    A finding's `step` is `trainer.global_step` when the batch began.
    """

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        self.guard = Guard([], **options)
        self._driver = self.guard.driver
        self._updates = False
        self._totals: dict[str, dict[str, Any]] = {}

    @property
    def findings(self) -> list[Finding]:
        return self.guard.findings

    def state_dict(self) -> dict[str, Any]:
        return self.guard.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.guard.load_state_dict(state_dict)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._driver.attach(trainer.strategy.model, trainer.optimizers, _scaler(trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._updates = False
        self._totals = {
            key: {name: vars(m)[name] for name in _TOTALS if name in vars(m)} for key, m in _logged(trainer).items()
        }
        step = functools.partial(_step, trainer, pl_module, batch_idx, lambda: self._updates)
        arguments: Arguments = (batch,), {}
        self._driver.begin(
            self._driver.rerun_of(step, arguments),
            trainer.global_step,
            client=Client(),
            micro_batches=trainer.accumulate_grad_batches,
            live=(step, arguments),
        )

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._updates = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not self._driver.end(outputs):  # one NaN would spoil the epoch's mean, on which training may be stopped
            for key, metric in _logged(trainer).items():
                if metric.meta.on_epoch and not metric.value.isfinite().all():
                    metric.reset()
                    vars(metric).update(self._totals.get(key, {}), has_reset=False)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._driver.abort(None)  # a module may end its epoch after a batch has begun

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._driver.abort(exception)


def replay(module: LightningModule, core: Core | PathLike, **settings: Any) -> Finding | None:
    """`Guard.replay` for a core of `GuardCallback`, with one batch of `module` as the step.

    It runs in a Trainer of its own, which trains nothing. `settings` are that one's, such as `precision`.
    """
    replaying, had = _Replaying(core), vars(module).get("_trainer")
    own = {"barebones": True, "devices": 1, "max_epochs": 1, "limit_val_batches": 0, "callbacks": [replaying]}
    device = module.device
    try:
        with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
            Trainer(**own | settings).fit(module, DataLoader(range(1000)))  # type: ignore[arg-type]
    finally:
        module.trainer = had
        module.to(device)
    return replaying.finding


class _Replaying(Callback):
    def __init__(self, core: Core | PathLike) -> None:
        self.core = core
        self.finding: Finding | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        guard = Guard(pl_module, trainer.optimizers, scaler=_scaler(trainer), core_dir=None)
        self.finding = guard.replay(self.core, functools.partial(_step, trainer, pl_module, 0, lambda: True))
        trainer.should_stop = True


def _step(trainer: Trainer, module: LightningModule, index: int, updates: Callable[[], bool], batch: Any) -> Any:
    """Run a batch as the strategy does, without the loop's counters and with nothing logged."""
    strategy = trainer.strategy
    takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
    arguments = (batch, index) if takes_index else (batch,)
    outputs: dict[str, Any] = {}

    def closure() -> Any:
        output = strategy.training_step(*arguments)
        if output is not None:
            outputs.update(output if isinstance(output, Mapping) else {"loss": output})
        if not module.automatic_optimization or outputs.get("loss") is None:
            return None
        loss = outputs["loss"] / trainer.accumulate_grad_batches
        strategy.backward(loss, trainer.optimizers[0])
        return loss

    vars(module)["log"] = lambda *args, **kwargs: None
    try:
        if module.automatic_optimization and updates():
            strategy.optimizer_step(trainer.optimizers[0], closure, module)
        else:
            closure()
    finally:
        del vars(module)["log"]
    return outputs


def _scaler(trainer: Trainer) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _logged(trainer: Trainer) -> dict[str, Any]:
    """The running totals of the numbers given to `self.log`. Lightning has no public way to them."""
    return {key: metric for key, metric in (getattr(trainer, "_results", None) or {}).items() if metric.is_tensor}
