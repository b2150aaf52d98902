import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the simulated device is written for torch 2.13")
def test_the_tests_of_tests_device_pass_on_the_simulated_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/device", "--device", "simulated"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
