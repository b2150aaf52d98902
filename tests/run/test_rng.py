import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.run import rng

DRAWS = [random.random, lambda: random.gauss(0, 1), np.random.rand, np.random.randn, lambda: torch.rand(1).item()]


@given(st.lists(st.lists(st.sampled_from(DRAWS), max_size=3), max_size=6))
def test_every_capture_replays_what_followed_it(rounds):
    captured = [(rng.capture(), draws, [draw() for draw in draws]) for draws in rounds]
    for state, draws, values in reversed(captured):
        rng.restore(state)
        again = rng.capture()
        assert [draw() for draw in draws] == values
        rng.restore(again)
        assert [draw() for draw in draws] == values


def test_the_state_of_an_absent_device_is_passed_over():
    state = rng.capture() | {"cuda:99": torch.zeros(16, dtype=torch.uint8)}
    drawn = torch.rand(1)
    rng.restore(state)
    assert torch.rand(1) == drawn
