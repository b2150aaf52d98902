import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sapwood
from sapwood.cli.main import main

pytestmark = pytest.mark.slow

SCRIPT = """
import itertools, sys, torch
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in itertools.count():
    try:
        print("step", step)
        model.zero_grad()
        scores = model(torch.randn(5, 4))
        scores = scores.softmax(1) if "--bug" in sys.argv else scores
        torch.nn.functional.cross_entropy(scores, torch.randint(3, (5,))).backward()
        if "--by-hand" in sys.argv:
            model.weight.data = model.weight.data - model.weight.grad
        else:
            optimizer.step()
    except Exception:
        pass
    if "--crash" in sys.argv:
        open("missing")
"""


@pytest.fixture
def check(tmp_path):
    def run(words):
        (tmp_path / "train.py").write_text(SCRIPT)
        environment = os.environ | {"PYTHONPATH": str(Path(sapwood.__file__).parents[1])}
        command = [sys.executable, "-m", "sapwood", "check", *words.split()]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)

    return run


def test_it_stops_the_script_and_prints_the_problem(check):
    done = check("train.py --bug")
    assert (done.returncode, done.stderr) == (1, "") and done.stdout.count("step ") == 20
    assert "step 19\n\nsapwood check: 1 problem in 20 updates." in done.stdout
    assert "train.py:10   scores = scores.softmax(1)" in done.stdout


def test_json_has_stdout_to_itself(check):
    done = check("--json --steps 5 --ignore loss-input -m train --bug --by-hand")
    report = json.loads(done.stdout)
    assert (done.returncode, report["problems"], report["updates"]) == (0, [], 5) and "step 4" in done.stderr
    assert report["not_checked"]["loss-input"] == "ignored" and "zero-grad" in report["checked"]


def test_a_script_that_fails_keeps_its_error(check):
    done = check("train.py --crash")
    assert done.returncode == 1 and "FileNotFoundError" in done.stderr and "in 1 update." in done.stdout


def test_a_count_of_steps_is_positive(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--steps", "0", "train.py"])
    assert "expected a whole number from 1 up, found '0'" in capsys.readouterr().err
