import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import sapwood as sw
from sapwood.cli.main import main
from tests.guard.steps import batch, fault, training

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def core():
    model, optimizer, step = training()
    return str(fault(sw.Guard(model, optimizer)(step), batch(3)).core_path)


def test_the_demo_finds_a_fault_and_checks_a_fix(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "backward of sqrt, in module head.distance" in out and "demo_model.py" in out and "id='pair-" in out
    assert "fails again" in out and "the fault is gone" in out
    (page,) = Path("cores").glob("*.html")
    assert sw.Core.load(page.with_suffix("")).finding.step > 50


def test_show_a_core(core, capsys):
    assert main(["show", core, "--backward"]) == 0
    out = capsys.readouterr().out
    assert out.startswith(str(sw.Core.load(core).finding))
    assert all(words in out for words in ("the step's inputs", "aten.div.Tensor", torch.__version__, "encoder.weight"))


def test_replay_a_core(core, capsys):
    assert main(["replay", core]) == 0
    assert "Reproduced: it made Inf again." in capsys.readouterr().out


def test_show_tells_files_by_their_content(capsys):
    model = torch.nn.Linear(2, 3)
    torch.save({"height": torch.ones(2)}, "a")
    np.savez("b.npz", width=np.ones(2))
    sw.trace(model, (torch.ones(2),)).save("c")
    sw.Checkpoints("d", {"network": model}).save(7)
    (checkpoint,) = Path("d").iterdir()
    for path, words in {"a": "height", "b.npz": "width", "c": "addmm", "d": "7", str(checkpoint): "network"}.items():
        assert main(["show", path]) == 0 and words in capsys.readouterr().out


@pytest.mark.parametrize("command", [["show"], ["replay"], ["draw", "-o", "out.svg"]])
@pytest.mark.parametrize("name", ["missing", "empty", "text", "folder", "cut", "new\nline\x1b", "nowhere://x"])
def test_a_mistake_gets_one_line(core, command, name, capsys):
    Path("empty").touch()
    Path("text").write_text("hello")
    Path("folder").mkdir()
    Path("cut").write_bytes(Path(core).read_bytes()[:-99])
    assert main([*command, name]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.startswith(f"sapwood {command[0]}: ") and err[:-1].isprintable() and name[:3] in err


@pytest.mark.parametrize("argv", [[], ["frobnicate"], ["show"], ["show", "a", "--loud"]])
def test_bad_usage_gets_one_line(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert capsys.readouterr().err.count("\n") == 1


def test_help_does_not_import_torch():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "sapwood", "--help"], capture_output=True, text=True
    )
    assert run.returncode == 0 and "replay" in run.stdout and "sapwood.cli.show" in run.stderr
    assert "torch" not in run.stderr and "numpy" not in run.stderr
