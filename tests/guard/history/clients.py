"""One run of `runs.py`, as a watched loop, under a Trainer and under Lightning. Each gives its guard."""

import contextlib

import lightning
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import sapwood as sw
from sapwood.integrations.lightning import GuardCallback
from sapwood.integrations.transformers import guard_trainer
from tests.guard.history.runs import batch, network

RATE, CLIP = 0.02, 1.0


class Regression(lightning.LightningModule):
    def __init__(self, rates, optimizer):
        super().__init__()
        self.net, self.rates, self.optimizer_class = network(), rates, optimizer

    def forward(self, x, y):
        return {"loss": (self.net(x.to(self.net[0].weight.dtype))[:, 0].float() - y).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def optimizer_and_schedule(self):
        optimizer = self.optimizer_class(self.parameters(), lr=RATE)
        rates = self.rates
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates.get(step, RATE) / RATE)

    def configure_optimizers(self):
        optimizer, schedule = self.optimizer_and_schedule()
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def samples(batches, bad=None):
    """`bad` has the spoiled rows, by batch."""
    batches = [batch(number, *(bad or {}).get(number, ())) for number in range(batches)]
    return [{"x": x, "y": y} for each in batches for x, y in zip(each["x"], each["y"], strict=True)]


def watched(model, data, options, *, window, scaled, epochs, folder, resume):
    optimizer, schedule = model.optimizer_and_schedule()
    scaler, loader = torch.amp.GradScaler("cpu", 16.0, enabled=scaled), DataLoader(data, 16)
    with contextlib.nullcontext() if options is None else sw.watch(**options) as guard:
        checkpoints = sw.Checkpoints(
            folder, {"model": model, "optimizer": optimizer, "schedule": schedule, "guard": guard or {}}
        )
        for epoch in range(checkpoints.restore() if resume else 0, epochs):
            for number, each in enumerate(loader, 1):
                scaler.scale(model(**each)["loss"] / window).backward()
                if number % window == 0 or number == len(loader):
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), CLIP)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    schedule.step()
            if resume is not None:
                checkpoints.save(epoch + 1)
    return guard


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def under_trainer(model, data, options, *, window, scaled, epochs, folder, resume):
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=16, gradient_accumulation_steps=window, num_train_epochs=epochs,
        max_grad_norm=CLIP, save_strategy="no" if resume is None else "epoch", report_to=[], disable_tqdm=True,
        use_cpu=True,
    )  # fmt: skip
    trainer = InOrder(model, arguments, train_dataset=data, optimizers=model.optimizer_and_schedule())
    if scaled:  # on a CPU, the Trainer makes no scaler of its own
        accelerator, optimizer = trainer.accelerator, trainer.optimizer
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 16.0)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(optimizer)
    guard = None if options is None else guard_trainer(trainer, **options)
    trainer.train(resume_from_checkpoint=resume)
    return guard


def under_lightning(model, data, options, *, window, scaled, epochs, folder, resume):
    callbacks = [] if options is None else [GuardCallback(**options)]
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=callbacks, max_epochs=epochs, accumulate_grad_batches=window,
        gradient_clip_val=CLIP, logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 16.0))] * scaled,
    )  # fmt: skip
    trainer.fit(model, DataLoader(data, 16), ckpt_path=folder / "last.ckpt" if resume else None)
    if resume is not None:
        trainer.save_checkpoint(folder / "last.ckpt")
    return callbacks[0].guard if options is not None else None


def train(client, folder, data, options, *, rates=None, optimizer=torch.optim.SGD, half=False, **settings):
    """With no `options` the run is plain. Unless `resume` is None, it saves each epoch."""
    model = Regression(rates or {}, optimizer)
    settings = {"window": 1, "scaled": False, "epochs": 1, "resume": None} | settings
    options = None if options is None else {"core_dir": None} | options
    guard = client(model.half() if half else model, data, options, folder=folder, **settings)
    return [parameter.tolist() for parameter in model.parameters()], guard


CLIENTS = {"watch": watched, "trainer": under_trainer, "lightning": under_lightning}
