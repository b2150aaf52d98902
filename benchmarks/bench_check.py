"""The cost of checking 20 steps, with the calls of the model that follow them."""

import contextlib
import io

import torch

import sapwood as sw
from benchmarks import workloads
from benchmarks.harness import compare


def measure(work, workload, limit, pairs):
    _, _, step, batch = workload()

    def plain():
        for _ in range(20):
            step(batch)

    def checked():
        with contextlib.redirect_stderr(io.StringIO()), sw.check() as report:
            plain()
        assert "batch-mixing" in report.checked and not report.problems, report

    return compare(f"{work}: 20 steps, checked", checked, "20 plain steps", plain, limit=limit, pairs=pairs)


def rows():
    torch.set_num_threads(1)
    yield measure("GPT-2", workloads.gpt2, 5, 4)
    yield measure("MLP", workloads.mlp, None, 20)
