import pytest
import torch


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """The first `torch.compile` of a process turns that off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)
