"""Whole scripts, written from public reports. Their answers are model-labelled: a marked line, and words to find."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sapwood as sw

FOLDER = Path(__file__).with_name("reported")
LIMITS_ITS_MEMORY = FOLDER / "memory_validation.py"


def check(script, note):
    text = script.read_text()
    expected = json.loads(re.search(r"^# expect: (.*)$", text, re.MULTILINE)[1])
    marked = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# <- cause")}
    named = [int(line) for line in re.findall(rf"{script.stem}\.py:(\d+)", note)]
    assert len(set(named)) <= 4
    assert not marked or named[0] in marked
    assert f"raised {expected['raises']}" in note
    for fact in expected["says"]:
        assert re.search(fact, re.sub(rf"{script.stem}\.py:\d+", "", note), re.IGNORECASE), fact


@pytest.mark.parametrize("script", sorted(set(FOLDER.glob("*.py")) - {LIMITS_ITS_MEMORY}), ids=lambda path: path.stem)
def test_the_note_leads_with_the_cause(script):
    with torch.enable_grad(), pytest.raises(Exception) as caught, sw.watch(core_dir=None):
        runpy.run_path(str(script), run_name="__main__")
    check(script, *caught.value.__notes__)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_command_explains_a_real_lack_of_memory():
    done = subprocess.run([sys.executable, "-m", "sapwood", "run", LIMITS_ITS_MEMORY], capture_output=True, text=True)
    assert done.returncode == 1
    check(LIMITS_ITS_MEMORY, done.stderr[done.stderr.index("Sapwood:") :])
