"""`sapwood run` on a long job: its last line, its record, its launchers and its debugger."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import sapwood as sw

pytestmark = pytest.mark.slow

LOOP = """
import os, signal, sys, time, torch
{before}
model = torch.nn.Linear(2, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(6, 2), collate_fn={collate})):
    {inside}
    model(x).square().sqrt().sum().backward()
    optimizer.step()
{after}
"""
FAULT = "x = x * (step != 2)"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(sw.__file__).parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def run(*words, before="", inside="", after="", collate="None", python=(), typed=""):
    Path("train.py").write_text(LOOP.format(before=before, inside=inside, after=after, collate=collate))
    command = [sys.executable, *python, "-m", "sapwood", "run", *words, "train.py"]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("event", "status", "ending"),
    [
        ("{}[0]", 1, "raised KeyError"),
        ("sys.exit(4)", 4, "exited with status 4"),
        ("signal.raise_signal(signal.SIGTERM)", 0, "was stopped by SIGTERM"),
    ],
)
def test_the_last_line_says_how_the_script_ended(event, status, ending):
    done = run(before="signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))", inside=f"if step == 3: {event}")
    assert done.returncode == status and not os.path.exists("cores")
    assert done.stderr.splitlines()[-1] == f"sapwood: the script {ending} at step 3; watched 3 updates."


def test_a_loop_that_waits_for_data_is_told_so():
    done = run(collate="lambda rows: time.sleep(0.8) or rows[0]")
    assert "found no fault; the loop spent" in done.stderr and done.stderr.endswith("waiting for data.\n")


def test_a_killed_run_leaves_its_record_and_its_page(monkeypatch):
    monkeypatch.setenv("SAPWOOD_ON_FAULT", "skip")
    assert run(inside=FAULT, after="signal.raise_signal(signal.SIGKILL)").returncode == -signal.SIGKILL
    assert sorted(os.listdir("cores")) == ["record.jsonl", "step-2", "step-2.html"]


def test_a_flag_wins_over_the_file_and_a_page_is_found_from_another_folder():
    Path("pyproject.toml").write_text('[tool.sapwood]\non-fault = "raise"\ncore-dir = "faults"')
    done = run("--on-fault", "skip", inside=FAULT, after="os.mkdir('out'); os.chdir('out')")
    page = Path("faults/step-2.html").resolve()
    assert done.returncode == 0 and page.exists() and f"open {page} to see" in done.stderr


@pytest.mark.parametrize(("words", "python"), [(["--pdb"], []), ([], ["-m", "pdb", "-c", "continue"])])
def test_a_debugger_opens_at_the_fault(words, python):
    inside = FAULT if words else "if step == 2: open('missing')"
    done = run(*words, inside=inside, python=python, typed="p 'at', step\nquit\nquit\n")
    assert "('at', 2)" in done.stdout


def test_the_trainers_step_is_given_after_a_resume():
    pytest.importorskip("lightning")
    Path("train.py").write_text(RESUMING)
    done = subprocess.run([sys.executable, "-m", "sapwood", "run", "train.py"], capture_output=True, text=True)
    assert "this is global step 43" in done.stderr and "(at step 3, the trainer's step 43)" in done.stderr


RESUMING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x):
        return self.layer((x * (self.global_step != 43)).log()).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = 40
trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(80, 4) + 1, 8))
"""


def test_tensorboard_gets_a_finding():
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run("--report-to", "tensorboard", inside=FAULT)
    (folder,) = Path("runs").iterdir()
    (event,) = reading.EventAccumulator(str(folder)).Reload().Tensors("sapwood/finding/text_summary")
    assert event.step == 2 and b"backward of sqrt" in event.tensor_proto.string_val[0]


@pytest.mark.parametrize("has_run", [True, False])
def test_wandb_gets_a_finding_and_keeps_the_scripts_steps(has_run, monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    script = {"inside": FAULT}
    if has_run:
        script = {"before": "import wandb; wandb.init()", "after": "print(wandb.run.step); wandb.finish()"}
        script["inside"] = f"{FAULT}; wandb.log(dict(a=1))"
    done = run("--report-to", "wandb", "--on-fault", "skip", **script)
    (file,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"sapwood/finding" in file.read_bytes() and b"backward of sqrt" in file.read_bytes(), done.stderr
    assert (done.returncode, done.stdout, "has failed" in done.stderr) == (0, "6\n" * has_run, False)


def test_the_script_that_accelerate_launches_is_watched():
    pytest.importorskip("accelerate")
    done = run("-m", "accelerate.commands.launch", "--cpu", "--num_processes=1", inside=FAULT)
    assert done.returncode == 1 and "found 1 fault (at step 2)" in done.stderr and "no training" not in done.stderr


FOUR_RANKS = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(9):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    if dist.get_rank() == 2 and step == 4:
        dist.barrier()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_four_ranks_hang_under_torchrun():
    """The launcher runs under the command, so this also shows that its ranks are watched, and that it stays quiet."""
    Path("train.py").write_text(FOUR_RANKS)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    command = [sys.executable, "-m", "sapwood", "run", "--hang-after=20", *torchrun, f"--master-port={free_port()}"]
    log, record = Path("log"), Path("cores/record.jsonl")
    with log.open("w") as errors, subprocess.Popen([*command, "train.py"], stderr=errors) as launcher:
        try:
            deadline = time.monotonic() + 240
            while not (record.exists() and "barrier" in record.read_text()):
                assert launcher.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            time.sleep(3)
            assert launcher.poll() is None
        finally:
            launcher.terminate()  # which ends its ranks
    said = log.read_text()
    print(said)
    assert (
        said.count("at step 5. The run has not been stopped") == 1 and "run.py:" not in said.partition("Traceback")[0]
    )
    assert "rank 2: waiting in barrier at train.py:9" in said
    assert "ranks 0, 1, 3: " in said and "in backward() at train.py:6" in said
