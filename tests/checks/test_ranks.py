import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import sapwood as sw
from sapwood.checks import session
from tests.checks.programs import D, N, mlp, table, train
from tests.ranks import on_ranks, torchrun


def denoise(rank, case):
    torch.manual_seed(0)
    data, model = table(2 * 6 * N), DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1 if case in ("same noise", "shared noise", "masks") else 1 + rank)
    loader = DataLoader(data, N, sampler=DistributedSampler(data, seed=rank if case == "sampler seed" else 0))
    if case in ("same data", "split samples"):
        loader = DataLoader(data, 2 * N)
    if case == "dummy":
        loader = DataLoader([data[0]] * 6 * N, N)
    if case == "split samples":
        dist.new_group([0, 1])
    with sw.check() as report:
        for step, (x, y) in enumerate(loader):
            if case == "shared noise":
                noise = torch.randn(2 * N, D).chunk(2)[rank]
            elif case == "masks":
                noise = x * (torch.rand(N, 1) < 0.5)
            else:
                noise = torch.randn_like(x)
            optimizer.zero_grad()
            with model.no_sync() if case == "local" else contextlib.nullcontext():
                net = model.module if case in ("module", "averaged") else model
                out = net(x + noise)
                F.cross_entropy(out.softmax(1) if case == "one rank" and rank else out, y).backward()
                optimizer.step()
            if case == "averaged" and step == 2:
                for parameter in model.parameters():
                    dist.all_reduce(parameter.data.div_(2))
    return report


CASES = ["none", "module", "same noise", "same data", "sampler seed", "one rank"]
CASES += ["shared noise", "masks", "dummy", "local", "averaged", "split samples"]


def all_cases(rank):
    return {case: denoise(rank, case) for case in CASES}


@pytest.fixture(scope="module")
def reports():
    first, second = on_ranks(all_cases)
    assert first == second
    assert not any("the check failed" in str(report) for report in first.values())
    return first


@pytest.mark.parametrize(
    ("case", "kind", "says"),
    [
        ("module", "ranks-diverge", "not its .module"),
        ("same noise", "ranks-repeat", "same random numbers"),
        ("same data", "ranks-repeat", "same batches"),
        ("sampler seed", "ranks-repeat", "seeds 0 and 1"),
        ("one rank", "loss-input", "On rank 1: "),
    ],
)
def test_bugs(reports, case, kind, says):
    (problem,) = reports[case].problems
    assert problem.kind == kind and says in problem.message + problem.fix and problem.file == __file__


def test_healthy_ranks(reports):
    assert reports["none"].problems == [] and {"ranks-diverge", "ranks-repeat"} <= set(reports["none"].checked)


def test_noise_that_the_ranks_share_out(reports):
    assert reports["shared noise"].problems == []


def test_masks_from_one_seed(reports):
    assert reports["masks"].problems == []


def test_one_dummy_batch_on_all_ranks(reports):
    assert reports["dummy"].problems == []


def test_local_sgd(reports):
    assert reports["local"].problems == []


def test_weights_that_the_script_averages(reports):
    assert reports["averaged"].problems == []


def test_ranks_that_split_each_sample(reports):
    assert reports["split samples"].problems == []


def on_one_rank(rank, chosen):
    session._GRACE = 0.1
    model = DistributedDataParallel(mlp())
    with sw.check() if rank == chosen else contextlib.nullcontext() as report:
        train(model)
    return report


@pytest.mark.parametrize("chosen", [0, 1])
def test_a_block_on_one_rank_alone(chosen):
    report = on_ranks(on_one_rank, chosen, timeout=50)[chosen]
    assert report.problems == [] and report.not_checked["ranks-diverge"] == "no other rank sent its report"


SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(6):
    optimizer.zero_grad()
    model.module(torch.randn(5, 4)).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_prints_one_report_and_fails(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(Path(sw.__file__).parents[1]))
    command = [sys.executable, *torchrun(tmp_path, monkeypatch), "-m", "sapwood", "check", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1 and done.stdout.count("sapwood check:") == 1, done.stdout + done.stderr
    assert "ranks-diverge\n  at    train.py:10" in done.stdout
