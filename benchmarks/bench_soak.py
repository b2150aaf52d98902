"""100,000 steps, guarded and watched, with a fault in every 1,000 and a checkpoint in every 500. Nothing may grow."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.optim import optimizer as optimizers

import sapwood as sw
from benchmarks import workloads
from benchmarks.harness import Row

STEPS, WARM = 100_000, 10_000


def usage(folder, model, optimizer):
    process = psutil.Process()
    hooked = [optimizer, optimizers, nn.modules.module, *model.modules()]
    tables = [table for thing in hooked for name, table in vars(thing).items() if name.endswith("_hooks")]
    tables += [table for p in model.parameters() for table in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    return {
        "memory": process.memory_info().rss,
        "open files": process.num_fds(),
        "hooks": sum(len(table) for table in tables if isinstance(table, dict)),
        "disk use": sum(os.path.getsize(path) for path in Path(folder).rglob("*") if path.is_file()),
    }


def soak(how):
    layers = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10))
    model, optimizer, step, batch = workloads.classifier(layers, lambda logits: logits, 16, 32)
    bad = batch | {"count": batch["count"].index_fill(0, torch.tensor(5), 0)}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        options, meters = {"on_fault": "skip", "core_dir": f"{folder}/cores"}, sw.AverageMeterGroup()
        if how == "watched":
            guard, guarded = stack.enter_context(sw.watch(**options)), step
        else:
            guarded = (guard := sw.Guard(model, optimizer, **options))(step)
        objects = {"model": model, "optimizer": optimizer, "guard": guard, "meters": meters}
        checkpoints, seen = sw.Checkpoints(f"{folder}/checkpoints", objects), {}
        for done in range(1, STEPS + 1):
            if (loss := guarded(bad if done % 1000 == 0 else batch)) is not None and loss.isfinite():
                meters.update({"loss": loss})
            if done % 500 == 0:
                checkpoints.save(done, wait=False)
            if done in (WARM, STEPS):
                checkpoints.wait()
                seen[done] = usage(folder, model, optimizer)
    assert [finding.rows for finding in guard.findings] == [[5]] * (STEPS // 1000)
    for name, early in seen[WARM].items():
        late = seen[STEPS][name]
        ratio = (late + 1) / (early + 1)  # there may be none of either
        work = f"Soak, {how}: {name} at step {STEPS:,}"
        yield Row(work, f"at step {WARM:,}", ratio, None, 1.01, f"{early:,} to {late:,}")


def rows():
    torch.set_num_threads(1)
    logging.getLogger("sapwood").setLevel(logging.ERROR)
    yield from soak("guarded")
    yield from soak("watched")
