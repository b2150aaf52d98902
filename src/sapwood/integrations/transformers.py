"""The guard for Hugging Face's Trainer."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import transformers
from packaging.version import Version
from transformers import Trainer, TrainerCallback

from sapwood import tree
from sapwood.guard import Guard
from sapwood.guard.driver import Driver
from sapwood.guard.step.inputs import Arguments

_OLDEST = "4.46"


def guard_trainer(trainer: Trainer, **options: Any) -> Guard:
    """Guard each batch of `trainer.train()`. `options` are those of `Guard`, and `findings` is on the result.

    A finding's `step` is `trainer.state.global_step`: the number of updates before it.
    """
    if Version(transformers.__version__).release < Version(_OLDEST).release:  # it lacks the callbacks that are used
        raise RuntimeError(
            f"guard_trainer needs transformers {_OLDEST} or newer, found {transformers.__version__}; "
            f"run pip install 'transformers>={_OLDEST}'"
        )
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer: expected a transformers.Trainer, found {type(trainer).__name__}")
    if any(isinstance(callback, _Guarding) for callback in trainer.callback_handler.callbacks):
        raise ValueError("this trainer is guarded already; call guard_trainer once, with all options")
    guard = Guard([], **options)
    guarding = _Guarding(trainer, guard.driver)
    trainer.add_callback(guarding)
    # Callbacks see neither the batch nor an exception, so these two methods are overridden, as a subclass would.
    trainer.training_step = guarding.training_step  # type: ignore[method-assign]
    trainer.train = guarding.train  # type: ignore[method-assign]
    return guard


class _Guarding(TrainerCallback):
    """One guarded call is one batch. For the last of an accumulation window, it lasts until after the update."""

    def __init__(self, trainer: Trainer, driver: Driver) -> None:
        self.trainer, self.driver = trainer, driver
        self._training_step, self._train = trainer.training_step, trainer.train
        self._loss: Any = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._train(*args, **kwargs)
        except BaseException as error:
            self.driver.abort(error)
            raise

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.driver.attach(self.trainer.model_wrapped, self.trainer.optimizer, self.trainer.accelerator.scaler)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        updates = self.trainer.accelerator.sync_gradients

        def backward(batch: Any) -> Any:
            return self._training_step(model, batch, *args, **kwargs)

        step = functools.partial(self._replayed, backward, updates)
        arguments: Arguments = (inputs,), {}
        source = self.driver.rerun_of(step, arguments, self._text)
        self.driver.begin(source, self.trainer.state.global_step, live=(step, arguments))
        self._loss = backward(inputs)
        self.driver.note_loss(self._loss)
        if not updates:
            self.driver.end(self._loss)
        return self._loss

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.driver.end(self._loss)

    def _replayed(self, backward: Any, updates: bool, batch: Any) -> Any:
        trainer: Any = self.trainer
        with _tallies_kept(trainer):
            loss = backward(batch)
        if updates and trainer.args.max_grad_norm:
            trainer.accelerator.clip_grad_norm_(trainer.model_wrapped.parameters(), trainer.args.max_grad_norm)
        if updates:
            trainer.optimizer.step()
        return loss

    def _text(self, arguments: Arguments, row: int) -> str | None:
        """The collator leaves only tokens of a sample, so its text is decoded from those."""
        (batch,), _ = arguments
        decode = getattr(self.trainer.processing_class, "decode", None)
        if decode is None or "input_ids" not in batch:
            return None
        return repr(decode(batch["input_ids"][row], skip_special_tokens=True))


@contextlib.contextmanager
def _tallies_kept(trainer: Trainer) -> Iterator[None]:
    """A subclass may count tokens and collect metrics in `compute_loss`, as TRL's do."""
    numbers = [
        (t, {k: v for k, v in t.items() if isinstance(v, int | float)}) for t in (vars(trainer), vars(trainer.state))
    ]
    tables = {name: copy.deepcopy(value) for name, value in vars(trainer).items() if _is_table_of_numbers(value)}
    try:
        yield
    finally:
        for table, values in numbers:
            table.update(values)
        vars(trainer).update(tables)


def _is_table_of_numbers(value: Any) -> bool:
    return isinstance(value, dict | list) and all(isinstance(leaf, int | float) for leaf in tree.leaves(value))
