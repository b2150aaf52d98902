import os
import random

import numpy as np
import pytest
import torch

from sapwood.run import set_seed


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


@pytest.mark.parametrize("seed", [0, np.int64(7), np.uint8(7), torch.tensor(7)])
def test_a_seed_means_what_it_means_to_each_library(seed):
    set_seed(seed)
    ours = draws()
    random.seed(int(seed)), np.random.seed(int(seed)), torch.manual_seed(int(seed))
    assert ours == draws()


def test_large_and_bad_seeds():
    set_seed(2**40 + 1)
    large = np.random.rand()
    set_seed(1)
    assert np.random.rand() != large
    with pytest.raises(TypeError, match=r"expected an integer seed, found 1\.5"):
        set_seed(1.5)
    with pytest.raises(ValueError, match=r"from 0 to 2\*\*64 - 1, found -1"):
        set_seed(-1)


def test_determinism_only_when_asked(monkeypatch):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled(), dict(os.environ)

    monkeypatch.setattr(os, "environ", {})
    with torch.backends.cudnn.flags(benchmark=True):
        try:
            set_seed(0)
            assert settings() == (True, False, False, {})
            set_seed(0, deterministic=True)
            set_seed(0)
            assert settings()[:3] == (False, True, True)
            assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
        finally:
            torch.use_deterministic_algorithms(False)
