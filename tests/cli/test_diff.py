"""`sapwood diff` as a user runs it, with new interpreters."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TRAIN = """
import os
import sys
import torch
from torch import nn

torch.manual_seed(0)
model, data = nn.Linear(4, 1), torch.randn(9, 8, 4)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model, data = nn.parallel.DistributedDataParallel(model), data.chunk(2, 1)[torch.distributed.get_rank()]
if "set" in sys.argv:
    data = data[[int(word) for word in set("012345678")]]
for x in data:
    print("a line of the script's")
    model(x).square().mean().backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
            p.grad = None
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def diff(*words):
    return subprocess.run([sys.executable, "-m", "sapwood", "diff", *words], capture_output=True, text=True)


def test_it_warns_first_shows_each_run_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = diff("--steps", "3", "train.py")
    lines = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (0, "")
    assert "will run several times, for up to 3 updates, and may write" in lines[0]
    assert lines[2].startswith("sapwood diff: run 1 (a, hashes): 3 updates in ")
    assert lines[-1] == "sapwood diff: the runs have the same bits in steps 0 to 2."
    assert not list(tmp_path.glob("sapwood*"))


def test_the_order_of_a_set():
    done = diff("--json", "train.py set")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["verdict"], verdict["kind"]) == (1, "differ", "batch")
    assert "the script depends on the hashes of strings" in verdict["report"] and verdict["report"] in done.stderr


def test_another_folder_and_a_python_without_sapwood(tmp_path):
    """Its packages are found through a plain path, which leaves out an editable install. It has a `sitecustomize`."""
    venv.create(tmp_path / "other")
    packages = next((tmp_path / "other").glob("lib/*/site-packages"))
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "sitecustomize.py").write_text("import builtins\nbuiltins.IS_CUSTOMISED = True")
    Path("old").mkdir()
    Path("old/port.py").write_text(f"assert IS_CUSTOMISED\n{TRAIN}")
    Path("old/statistics.py").write_text("raise SystemExit('the script never imports this')")
    done = diff("train.py", f"cd old && PYTHONPATH= {tmp_path}/other/bin/python port.py")
    assert done.returncode == 0 and "the same bits in steps 0 to 8" in done.stderr


def test_one_process_against_torchrun():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} train.py"
    done = diff("--steps", "4", "train.py", torchrun)
    assert done.returncode == 0 and "the same up to rounding in steps 0 to 3" in done.stderr


def test_trouble_has_a_status_of_its_own():
    Path("broken.py").write_text("print('\\x1b[31mred')\nraise KeyError('lr')")
    done = diff("--json", "broken.py")
    assert done.returncode == 2 and json.loads(done.stdout)["verdict"] is None
    assert "a (broken.py) failed with status 1 after 0 updates. Its last output:" in done.stderr
    assert done.stderr.endswith("  KeyError: 'lr'\n") and "\x1b" not in done.stderr
    done = diff("missing.py")
    assert (done.returncode, done.stderr.strip()) == (
        2,
        "sapwood diff: cannot run 'missing.py': there is no script or program missing.py",
    )


def test_running_a_script_imports_none_of_it():
    Path("look.py").write_text("import sys, torch\nassert not [name for name in sys.modules if 'sapwood.diff' in name]")
    assert subprocess.run([sys.executable, "-m", "sapwood", "run", "look.py"], env=os.environ).returncode == 0
