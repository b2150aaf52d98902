import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood import _random

DRAWS = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(1).item()]


@given(st.lists(st.lists(st.sampled_from(DRAWS), max_size=3), max_size=6))
def test_every_capture_replays_what_followed_it(rounds):
    captured = [(_random.capture(), draws, [draw() for draw in draws]) for draws in rounds]
    for state, draws, values in reversed(captured):
        _random.restore(state)
        again = _random.capture()
        assert [draw() for draw in draws] == values
        _random.restore(again)
        assert [draw() for draw in draws] == values


def test_the_state_of_an_absent_device_is_passed_over():
    state = _random.capture() | {"cuda:99": torch.zeros(16, dtype=torch.uint8)}
    drawn = torch.rand(1)
    _random.restore(state)
    assert torch.rand(1) == drawn


def test_kept_undoes_the_draws_of_a_block_that_raises():
    with pytest.raises(KeyError), _random.kept():
        drawn = [draw() for draw in DRAWS]
        raise KeyError
    assert [draw() for draw in DRAWS] == drawn


def test_only_the_devices_that_are_named_are_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"of {device}")
    state = _random.capture(map(torch.device, ["cpu", "meta", "cuda:1"]))
    assert state.keys() == {"python", "numpy", "cpu", "cuda:1"} and state["cuda:1"] == "of cuda:1"
