"""The guard for Lightning."""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from sapwood.guard import Finding
from sapwood.integrations.loop import LoopGuard

_TOTALS = ("value", "cumulated_batch_size")


class GuardCallback(Callback):
    """Guards each training batch. `options` are those of `Guard`.

    A finding's `step` is `trainer.global_step` when the batch began.
    """

    def __init__(self, **options: Any) -> None:
        self.guard = LoopGuard(**options)
        self._updates = False
        self._totals: dict[str, dict[str, Any]] = {}

    @property
    def findings(self) -> list[Finding]:
        return self.guard.findings

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.guard.attach(trainer.strategy.model, trainer.optimizers, getattr(trainer.precision_plugin, "scaler", None))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._updates = False
        self._totals = {
            key: {name: vars(m)[name] for name in _TOTALS if name in vars(m)} for key, m in _logged(trainer).items()
        }
        self.guard.open(functools.partial(self._step, trainer, pl_module, batch_idx), batch, trainer.global_step)

    def on_before_optimizer_step(self, *_: Any) -> None:
        self._updates = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if not self.guard.close(outputs):  # one NaN would spoil the epoch's mean, on which training may be stopped
            for key, metric in _logged(trainer).items():
                if metric.meta.on_epoch and not metric.value.isfinite().all():
                    metric.reset()
                    vars(metric).update(self._totals.get(key, {}), has_reset=False)

    def on_train_epoch_end(self, *_: Any) -> None:
        self.guard.abort(None)  # a module may end its epoch after a batch has begun

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.guard.abort(exception)

    def _step(self, trainer: Trainer, module: LightningModule, index: int, batch: Any) -> Any:
        """A batch as the strategy runs it, without the loop's counters and with nothing logged."""
        strategy = trainer.strategy
        takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
        outputs: dict[str, Any] = {}

        def closure() -> Any:
            output = strategy.training_step(batch, *[index] * takes_index)
            if output is not None:
                outputs.update(output if isinstance(output, Mapping) else {"loss": output})
            if not module.automatic_optimization or outputs.get("loss") is None:
                return None
            loss = outputs["loss"] / trainer.accumulate_grad_batches
            strategy.backward(loss, trainer.optimizers[0])
            return loss

        vars(module)["log"] = lambda *args, **kwargs: None
        try:
            if module.automatic_optimization and self._updates:
                strategy.optimizer_step(trainer.optimizers[0], closure, module)
            else:
                closure()
        finally:
            del vars(module)["log"]
        return outputs


def _logged(trainer: Trainer) -> dict[str, Any]:
    """The running totals of the numbers given to `self.log`. Lightning has no public way to them."""
    return {key: metric for key, metric in (getattr(trainer, "_results", None) or {}).items() if metric.is_tensor}
