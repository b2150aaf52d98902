import pytest
import torch

from sapwood.guard.blame.unwritten import Stamp


@pytest.mark.parametrize("serial", [0, 61, 62])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_stamp_is_a_nan_that_no_computation_makes(dtype, serial):
    values = torch.tensor([3.0, torch.nan, torch.inf, torch.nan]).to(dtype)
    stamp = Stamp.put_on(values, serial)
    assert values[0] == 3 and values[1:].isnan().all()
    values[3] = torch.zeros((), dtype=dtype) / 0
    assert stamp.found_in(values).tolist() == [False, True, True, False]


def test_garbage_that_was_copied_does_not_bear_the_next_stamp():
    first, second = torch.full((2,), torch.nan), torch.full((2,), torch.nan)
    Stamp.put_on(first, 0)
    stamp = Stamp.put_on(second, 1)
    second[0] = first[0]
    assert stamp.found_in(second).tolist() == [False, True]


def test_what_needs_no_stamp_or_cannot_bear_one_gets_none():
    nan = torch.full((1,), torch.nan)
    assert [Stamp.put_on(each, 0) for each in (torch.ones(2), nan.to(torch.float8_e5m2), nan.expand(3))] == [None] * 3
