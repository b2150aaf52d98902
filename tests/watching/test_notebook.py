import sys

import pytest
import torch

interactive = pytest.importorskip("IPython.core.interactiveshell")

SETUP = "import torch; model = torch.nn.Linear(2, 1, False); sgd = torch.optim.SGD(model.parameters(), 0.1)"
DEFINITION = "def loss(x):\n    return model(x).square().sqrt().sum()"
LOOP = "for x in torch.ones(2), torch.zeros(2):\n    loss(x).backward()\n    sgd.step()"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = pytest.importorskip("traitlets.config").Config({"HistoryManager": {"enabled": False}})
    shell = interactive.InteractiveShell.instance(config=config)
    yield shell
    shell.run_cell("%unload_ext sapwood")
    shell.cleanup()
    interactive.InteractiveShell.clear_instance()


def test_cells_are_watched_and_a_finding_names_its_cell(shell, capsys):
    call = torch.nn.Module.__call__
    *_, result = [shell.run_cell(cell, store_history=True) for cell in ("%load_ext sapwood", SETUP, DEFINITION, LOOP)]
    assert "the origin is in Cell In[3], line 2" in str(result.error_in_exec)
    assert "driver.py" not in capsys.readouterr().out
    assert shell.user_ns["model"].weight.isfinite().all() and torch.nn.Module.__call__ is call
    shell.run_cell("%unload_ext sapwood")
    assert shell.run_cell(LOOP).success and shell.user_ns["model"].weight.isnan().all()
