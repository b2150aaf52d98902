"""The guard for Hugging Face's Trainer."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack

import transformers
from packaging.version import Version
from transformers import Trainer, TrainerCallback

from sapwood import _files, tree
from sapwood._files import PathLike
from sapwood._loop.training import innermost
from sapwood.guard import Core, Finding, Guard
from sapwood.guard.driver import Driver
from sapwood.guard.options import GuardOptions
from sapwood.guard.replay.replayer import is_replaying
from sapwood.guard.step.client import Client
from sapwood.guard.step.inputs import Arguments

_OLDEST = "4.46"
_STATE_FILE = "sapwood.json"
_CLIENT = Client(names_loss=True)
"""`training_step` always returns the batch's share of the window's loss. Under 4.46, the backward pass may begin from
the undivided loss."""


def guard_trainer(trainer: Trainer, **options: Unpack[GuardOptions]) -> Guard:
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


def replay(trainer: Trainer, core: Core | PathLike) -> Finding | None:
    """`Guard.replay` for a core of `guard_trainer`, with one batch of `trainer` as the step."""
    had_optimizer = trainer.optimizer is not None
    vars(trainer).setdefault("current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    model, accelerator = trainer.model_wrapped, trainer.accelerator

    def backward(batch: Any) -> Any:
        with accelerator.autocast():  # the Trainer puts this around the model only when it begins to train
            return trainer.training_step(model, batch)

    try:
        guard = Guard(model, trainer.optimizer or trainer.create_optimizer(), scaler=accelerator.scaler, core_dir=None)
        return guard.replay(core, functools.partial(_replayed, trainer, backward, True))
    finally:
        trainer.optimizer = trainer.optimizer if had_optimizer else None


class _Guarding(TrainerCallback):
    """One guarded call is one batch. For the last of an accumulation window, it lasts until after the update."""

    def __init__(self, trainer: Trainer, driver: Driver) -> None:
        self.trainer, self.driver = trainer, driver
        self._training_step, self._train = trainer.training_step, trainer.train
        self._loss: Any = None
        self._resumed_from: Any = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = kwargs.get("resume_from_checkpoint", args[0] if args else None)
        try:
            return self._train(*args, **kwargs)
        except BaseException as error:
            self.driver.abort(error)
            raise

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.driver.attach(self.trainer.model_wrapped, self.trainer.optimizer, self.trainer.accelerator.scaler)
        is_named = isinstance(self._resumed_from, str | Path)
        file = Path(self._resumed_from, _STATE_FILE) if is_named else self._checkpoint() / _STATE_FILE
        if self._resumed_from and file.exists():
            self.driver.load_state_dict(json.loads(file.read_text()))

    def on_save(self, *_: Any, **__: Any) -> None:
        if self.trainer.args.should_save and self._checkpoint().is_dir():
            with _files.atomic_write(self._checkpoint() / _STATE_FILE) as file:
                file.write(json.dumps(self.driver.state_dict()).encode())

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if is_replaying():
            return self._training_step(model, inputs, *args, **kwargs)
        window = getattr(self.trainer, "current_gradient_accumulation_steps", None)
        micro_batches = window or self.trainer.args.gradient_accumulation_steps
        updates = self.trainer.accelerator.sync_gradients

        def backward(batch: Any) -> Any:
            return self._training_step(model, batch, *args, **kwargs)

        step = functools.partial(_replayed, self.trainer, backward, updates)
        arguments: Arguments = (inputs,), {}
        source = self.driver.rerun_of(step, arguments, self._text)
        number = self.trainer.state.global_step
        self.driver.begin(source, number, client=_CLIENT, micro_batches=micro_batches, live=(step, arguments))
        self._loss = backward(inputs)
        self.driver.name_loss(self._loss)
        if not updates:
            self.driver.end(self._loss)
        return self._loss

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.driver.end(self._loss)

    def _checkpoint(self) -> Path:
        return Path(str(self.trainer.args.output_dir), f"checkpoint-{self.trainer.state.global_step}")

    def _text(self, arguments: Arguments, row: int) -> str | None:
        """The collator leaves only tokens of a sample, so its text is decoded from those."""
        (batch,), _ = arguments
        decode = getattr(self.trainer.processing_class, "decode", None)
        if decode is None or "input_ids" not in batch:
            return None
        return repr(decode(batch["input_ids"][row], skip_special_tokens=True))


def _replayed(trainer: Any, backward: Any, updates: bool, batch: Any) -> Any:
    """Run a batch as the Trainer's loop does."""
    with _tallies_kept(trainer):
        loss = backward(batch)
    if updates:
        is_prepared = trainer.optimizer is not innermost(trainer.optimizer)
        if trainer.accelerator.scaler is not None and not is_prepared:
            trainer.accelerator.scaler.unscale_(trainer.optimizer)
        if trainer.args.max_grad_norm:
            trainer.accelerator.clip_grad_norm_(trainer.model_wrapped.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
    return loss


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
