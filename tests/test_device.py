import pytest
import torch

from benchmarks import gpu


@pytest.mark.timeout(gpu.MOST_SECONDS_FOR_TESTS + 10)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="the simulated device is written for torch 2.13")
@pytest.mark.slow
def test_the_tests_of_tests_device_pass_on_the_simulated_device(monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    passed, outcome = gpu.run_tests("simulated")
    assert passed and "passed" in outcome, outcome


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_make_gpu_says_why_it_cannot_run(monkeypatch):
    assert gpu.why_not().startswith("there is no GPU to run on: torch 2.")
    monkeypatch.setattr(gpu, "NEEDED", ["torch", "not_installed"])
    assert "lacks not_installed; run pip install" in gpu.why_not()
