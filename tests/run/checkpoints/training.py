"""A small run with all that makes resuming hard: dropout, batch norm, a scheduler, shuffling and three generators."""

import random
import warnings

import numpy as np
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import sapwood as sw


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 1))


def train(directory, stop, *, seed=0, wrap=lambda model: model, shuffle="global", wait=True):
    """Train up to step `stop`, from the latest checkpoint if there is one. Returns all that the run has made."""
    sw.set_seed(seed)
    model = wrap(network())
    data = torch.linspace(-1, 1, 72).view(24, 3)
    generator = torch.Generator().manual_seed(seed)
    options = {"shuffle": True, "generator": generator if shuffle == "generator" else None}
    if shuffle == "epoch":
        ranks = {} if torch.distributed.is_initialized() else {"num_replicas": 2, "rank": 0}
        options = {"sampler": torch.utils.data.DistributedSampler(data, **ranks)}
    with warnings.catch_warnings(action="ignore"):  # torchdata calls what torch has deprecated
        loader = StatefulDataLoader(data, batch_size=4 if shuffle == "epoch" else 8, **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=shuffle != "epoch")
    meters, progress = sw.AverageMeterGroup(), {"epoch": 0}
    objects = {"generator": generator, "model": model, "optimizer": optimizer, "scheduler": scheduler}
    objects |= {"scaler": scaler, "loader": loader, "meters": meters, "progress": progress}
    checkpoints = sw.Checkpoints(directory, objects)

    step = checkpoints.restore() or 0
    while step < stop:
        if shuffle == "epoch":
            loader.sampler.set_epoch(progress["epoch"])
        for batch in loader:
            optimizer.zero_grad()
            loss = (model(batch + random.gauss()) - np.random.normal()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), scheduler.step()
            meters.update({"loss": loss}, n=len(batch))
            step += 1
            checkpoints.save(step, metric=loss, wait=wait)
            if step == stop:
                break
        else:
            progress["epoch"] += 1
    checkpoints.wait()
    return [weights(model), meters.loss.state_dict(), scaler.get_scale(), scheduler.get_last_lr(), progress]


def weights(model):
    return [(t.full_tensor() if hasattr(t, "full_tensor") else t).tolist() for t in model.state_dict().values()]
