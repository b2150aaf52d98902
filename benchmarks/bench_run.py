"""Meter updates beside torchmetrics, and checkpoints beside `torch.save` with fsync."""

import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torchmetrics import MeanMetric

import sapwood as sw
from benchmarks.harness import Row, compare, median_interval, seconds

PAIRS = 9


def meter_row(what: str, value: float | torch.Tensor) -> Row:
    meter, peer = sw.AverageMeter("loss"), MeanMetric()
    work = f"Meter update, {what}"
    ours, theirs = lambda: meter.update(value, 32), lambda: peer.update(value, 32)
    return compare(work, ours, "torchmetrics `MeanMetric`", theirs, limit=0.1, repeat=1024)


def checkpoint_rows(folder: Path) -> Iterator[Row]:
    model = nn.ParameterList(torch.randn(1_250_000) for _ in range(100))
    checkpoints, steps = sw.Checkpoints(folder / "ours", {"model": model}, keep=1), itertools.count()

    def plain_save() -> None:
        with open(folder / "plain.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    peer = "`torch.save` and fsync"
    yield compare("Save 500 MB", lambda: checkpoints.save(next(steps)), peer, plain_save, limit=1.3, pairs=PAIRS)

    ratios = []
    for _ in range(PAIRS):
        blocked = seconds(lambda: checkpoints.save(next(steps), wait=False))
        checkpoints.wait()
        ratios.append(blocked / seconds(plain_save))
    work = "Save 500 MB with `wait=False`, time blocked"
    yield Row(work, peer, statistics.median(ratios), median_interval(ratios), 0.5, f"first call {ratios[0]:.2f}")


def rows() -> Iterator[Row]:
    torch.set_num_threads(1)
    yield meter_row("a float", 0.5)
    yield meter_row("a tensor", torch.tensor(0.5))
    yield meter_row("a tensor with a graph", torch.tensor(0.5, requires_grad=True) * 2)
    with tempfile.TemporaryDirectory() as folder:
        yield from checkpoint_rows(Path(folder))
