"""The guard for Hugging Face's Trainer."""

import functools
from typing import Any

from transformers import Trainer, TrainerCallback

from sapwood.guard import Guard
from sapwood.guard.inputs import Arguments
from sapwood.integrations.loop import LoopGuard


def guard_trainer(trainer: Trainer, **options: Any) -> Guard:
    """Guard each batch of `trainer.train()`. `options` are those of `Guard`, and `findings` is on the result.

    A finding's `step` is `trainer.state.global_step`: the number of updates before it.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer: expected a transformers.Trainer, found {type(trainer).__name__}")
    if any(isinstance(callback, _Guarding) for callback in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is guarded already; call guard_trainer once, with all options")
    guarding = _Guarding(trainer, LoopGuard(**options))
    trainer.add_callback(guarding)
    # Callbacks see neither the batch nor an exception, so these two methods are overridden, as a subclass would.
    trainer.training_step = guarding.training_step  # type: ignore[method-assign]
    trainer.train = guarding.train  # type: ignore[method-assign]
    return guarding.guard


class _Guarding(TrainerCallback):
    """One guarded call is one batch. For the last of an accumulation window, it lasts until after the update."""

    def __init__(self, trainer: Trainer, guard: LoopGuard) -> None:
        self.trainer, self.guard = trainer, guard
        self._training_step, self._train = trainer.training_step, trainer.train
        self._loss: Any = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._train(*args, **kwargs)
        except BaseException as error:
            self.guard.abort(error)
            raise

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.guard.attach(self.trainer.model_wrapped, self.trainer.optimizer, self.trainer.accelerator.scaler)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self.trainer.accelerator.sync_gradients

        def backward(batch: Any) -> Any:
            return self._training_step(model, batch, *args, **kwargs)

        step = functools.partial(self._with_update, backward) if updates else backward
        self.guard.open(step, inputs, self.trainer.state.global_step, self._text)
        self._loss = backward(inputs)
        if not updates:
            self.guard.close(self._loss)
        return self._loss

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.guard.close(self._loss)

    def _with_update(self, backward: Any, batch: Any) -> Any:
        trainer: Any = self.trainer
        loss = backward(batch)
        if trainer.args.max_grad_norm:
            trainer.accelerator.clip_grad_norm_(trainer.model_wrapped.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        return loss

    def _text(self, arguments: Arguments, row: int) -> str | None:
        """The collator leaves only tokens of a sample, so its text is decoded from those."""
        (batch,), _ = arguments
        decode = getattr(self.trainer.processing_class, "decode", None)
        if decode is None or "input_ids" not in batch:
            return None
        return repr(decode(batch["input_ids"][row], skip_special_tokens=True))
