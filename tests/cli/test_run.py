"""`sapwood run` from end to end. Each process takes seconds to start, so each test asks it several things."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import sapwood as sw
from tests.ranks import torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, torch
from torch import nn
from torch.utils.data import DataLoader

def main(bad, workers=None):
    torch.manual_seed(0)
    data = torch.randn(32, 4)
    data[bad] = 0
    model = nn.Sequential(nn.Linear(4, 4096, False), nn.Linear(4096, 64, False), nn.Linear(64, 2, False))
    model[:2].requires_grad_(False)
    if "RANK" in os.environ:
        meeting = f"file://{os.path.abspath('meeting')}"
        torch.distributed.init_process_group("gloo", meeting, world_size=2, rank=int(os.environ["RANK"]))
        data[bad] = 1 - int(os.environ["RANK"])
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for x in DataLoader(data, 8, shuffle=True, num_workers=int(bool(workers)), multiprocessing_context=workers):
        optimizer.zero_grad()
        model(x).square().sum(1).sqrt().mean().backward()
        optimizer.step()
    print("done", all(bool(p.isfinite().all()) for p in model.parameters()))

if __name__ == "__main__":
    main([int(word) for word in sys.argv[1].split()], *sys.argv[2:])
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(sw.__file__).parents[1]))
    Path("train.py").write_text(SCRIPT, encoding="utf-8")


def run(*words, before=()):
    command = [sys.executable, *before, "-m", "sapwood", "run", *words]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    return done.returncode, done.stdout, done.stderr


def test_a_fault_ends_the_run_with_a_report_a_core_and_a_page():
    status, out, errors = run("train.py", "19", "spawn")
    (page,) = Path("cores").glob("*.html")
    core = sw.Core.load(page.with_suffix(""))
    step = core.finding.step
    assert (status, out, core.finding.op, core.finding.indices) == (1, "", "sqrt", [19])
    assert errors.count('File "') == errors.count('train.py", line') == 2
    assert f"sapwood.NonFiniteError: {core.finding}" in errors and f"open {page} to see" in errors
    assert errors.endswith(f"; found 1 fault (at step {step}).\n") and f"watched {step} update" in errors
    assert not core.kwargs["x"][core.finding.rows[0]].any()
    assert page.with_suffix("").stat().st_size < 4096 * 64 * 4  # the frozen weights are not in it


def test_a_skip_lets_the_script_end_well():
    status, out, errors = run("--on-fault", "skip", "--core-dir", "none", "-m", "train", "19", "fork")
    assert (status, out, errors.count("skipped: step")) == (0, "done True\n", 1) and not os.path.exists("cores")


def test_a_divergence_that_ends_in_pythons_own_overflow_is_told():
    lines = ["import math, torch", "w = torch.ones(1, requires_grad=True)", "sgd = torch.optim.SGD([w], lr=2)"]
    lines += ["for _ in range(6):", " sgd.zero_grad(); (loss := w.square().sum()).backward(); sgd.step()"]
    Path("steep.py").write_text("\n".join([*lines, "math.exp(loss.item())"]), encoding="utf-8")
    status, _, errors = run("steep.py")
    *_, error, account, last = errors.splitlines()
    assert (status, error) == (1, "OverflowError: math range error") and "found a loss that ends far above" in last
    assert "the loss has been growing since step 1, from 1 to 5.905e+04" in account and "rate stayed at 2" in account


def test_a_healthy_run_gets_one_line():
    assert run("train.py", "") == (0, "done True\n", "sapwood: watched 4 updates; found no fault.\n")


def test_it_says_when_it_saw_no_training():
    Path("train.py").write_text("raise SystemExit(3)")
    status, _, errors = run("train.py")
    assert status == 3 and errors.startswith("sapwood: saw no training") and errors.count("\n") == 1


def test_a_bad_option_is_refused_before_any_training():
    status, out, errors = run("--keep", "-2", "train.py", "")
    assert (status, out, errors.count("\n")) == (1, "", 1) and "keep" in errors


@pytest.mark.slow
def test_under_torchrun(tmp_path, monkeypatch):
    status, out, errors = run("--on-fault", "skip", "train.py", "19", before=torchrun(tmp_path, monkeypatch))
    (page,) = Path("cores").glob("*.html")
    finding = sw.Core.load(page.with_suffix("")).finding
    assert (status, out.count("True"), finding.rank, finding.indices) == (0, 2, 1, [19]), errors


RANKS = """
import os, subprocess, sys, torch, train

def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    train.main([19])

if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(work, nprocs=2)
    elif sys.argv[1] == "restart":
        with subprocess.Popen([sys.executable, os.path.abspath(sys.argv[0]), "second"]):
            work(0)
    else:
        work(1)
"""


@pytest.mark.parametrize("how", ["spawn", "restart"])
def test_ranks_that_the_script_starts_are_watched(how, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("ranks.py").write_text(RANKS, encoding="utf-8")
    status, out, errors = run("--on-fault", "skip", "ranks.py", how)
    (page,) = Path("cores").glob("*.html")
    assert (status, out.count("True"), sw.Core.load(page.with_suffix("")).finding.rank) == (0, 2, 1), errors
    assert errors.count("watched 4 updates; found 1 fault") == 2 and "no training" not in errors
