import math

import pytest
import torch

from sapwood import _torch
from sapwood._finite import exact, reading
from tests.finite.forms import FORMS, pytestmark  # noqa: F401


@pytest.mark.parametrize("form", FORMS)
def test_reads_every_form(device, simulated, form):
    if simulated and form in ("coo", "csr", "jagged"):
        pytest.skip("the simulated device has only strided tensors")
    good, bad = (FORMS[form](torch.tensor([[1, value]]).to(device)) for value in (2.0, math.nan))
    assert not reading.may_hold_non_finite([good, torch.ones(1)]) and reading.may_hold_non_finite([good, bad])
    assert [found.nan for found in exact.find([good, bad])] == [False, True]


def test_many_types_are_read_with_one_wait(device, waits):
    tensors = [torch.full((3,), 2.0).to(device, dtype) for dtype in (torch.half, torch.bfloat16, torch.float64)] * 2
    read = reading.Reading()
    assert waits(lambda: read.add("all", _torch.clones(tensors))) == 0
    assert waits(read.fetch) == 1 and read.fetch().own["all"] == pytest.approx([12] * 6)
