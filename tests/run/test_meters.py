import copy
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood import AverageMeter, AverageMeterGroup

FORMS = [float, np.float64, lambda x: torch.tensor(x, dtype=torch.float64), lambda x: torch.tensor([x]).half()]
WEIGHTS = [int, float, np.int64, torch.tensor]


def meter_of(*values, name="loss", fmt=":f"):
    meter = AverageMeter(name, fmt)
    for value in values:
        meter.update(value)
    return meter


@given(
    st.lists(
        st.tuples(
            st.integers(-99, 99), st.integers(0, 9), st.sampled_from(FORMS), st.sampled_from(WEIGHTS), st.booleans()
        )
    )
)
def test_it_agrees_with_numpy(updates):
    meter = AverageMeter("loss")
    for value, n, form, weight, read in updates:
        meter.update(form(value / 4), weight(n))
        if read:
            str(meter)
    counted = [(value / 4, n) for value, n, *_ in updates if n]
    if not counted:
        assert (meter.sum, meter.count, str(meter)) == (0, 0, "loss nan (nan)")
        return
    values, weights = zip(*counted, strict=True)
    assert (meter.val, meter.avg, meter.count) == (values[-1], np.average(values, weights=weights), sum(weights))
    assert [type(x) for x in (meter.val, meter.avg, meter.sum, meter.count)] == [float, float, float, int]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.bool, torch.uint8])
def test_sums_are_float64(dtype):
    meter = meter_of(*torch.ones(1000).to(dtype))
    assert (meter.avg, meter.sum) == (1, 1000)
    assert meter_of(torch.tensor(2.0**30), torch.tensor(1.0), torch.tensor(-(2.0**30))).sum == 1


def test_nothing_is_read_before_the_meter_is():
    meter = AverageMeter("loss")
    value = torch.ones((), device="meta")  # which raises when it is read
    for _ in range(600):
        meter.update(value, 2)
    meter.update(value, n=value)
    with pytest.raises(RuntimeError, match="meta"):
        meter.summary()
    meter.reset()
    meter.update(3)
    assert meter.avg == 3


def test_it_keeps_neither_the_graph_nor_the_tensor():
    x = torch.ones(1, requires_grad=True)
    alive, total = weakref.ref(x), torch.zeros(())
    with torch.inference_mode():
        meter = meter_of(torch.tensor(4.0))
    meter.update(x * x)
    meter.update(total)
    total += 100
    del x
    assert alive() is None
    assert (meter.val, meter.sum) == (0, 5)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_a_nan_shows_unless_its_weight_is_zero(form, weight):
    meter = meter_of(2.0)
    meter.update(form(math.nan), weight(0))
    assert (meter.val, meter.avg) == (2, 2)
    meter.update(form(math.nan), weight(1))
    meter.update(1.0)
    assert meter.summary() == "loss: nan"


def test_text():
    assert str(meter_of(1, 2)) == "loss 2.000000 (1.500000)"
    assert meter_of(1, 2, fmt="6.2f").summary() == "loss:   1.50"
    assert str(meter_of(1, name="{a}\x1b", fmt=":.0f")) == r"{a}\x1b 1 (1)"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.update(torch.ones(2)), ValueError, r"meter 'loss': .* found the shape \[2\]; pass the mean"),
        (lambda m: m.update(np.ones(0)), ValueError, r"found the shape \[0\]"),
        (lambda m: m.update("1"), TypeError, "expected a real number as value, found str"),
        (lambda m: m.update(torch.tensor(1j)), TypeError, "found torch.complex64"),
        (lambda m: m.update(1, -1), ValueError, "expected a finite n of 0 or more, found -1"),
        (lambda m: m.update(1, math.nan), ValueError, "found nan"),
        (lambda m: m.load_state_dict({"avg": 1}), ValueError, "expected the keys 'val', .* found 'avg'"),
        (lambda m: AverageMeter("a", "%f"), ValueError, "expected a format for floats"),
        (lambda m: AverageMeterGroup().update(1.0), TypeError, "expected a dict of names and values"),
    ],
)
def test_mistakes_change_nothing(call, error, message):
    meter = meter_of(torch.tensor(2.0))
    with pytest.raises(error, match=message):
        call(meter)
    assert (meter.val, meter.sum, meter.count) == (2, 2, 1)


def test_a_group():
    group = AverageMeterGroup()
    group.update({"loss": torch.tensor(1.0), "update": 2}, n=3)
    group.update({"loss": 5})
    group.update({"never": 1}, n=0)
    group.sync(), group.sync()
    assert str(group) == "loss 5.000000 (2.000000)  update 2.000000 (2.000000)"
    assert group.loss is group["loss"]
    assert ("loss" in group, "never" in group, hasattr(group, "loss"), hasattr(group, "never")) == (1, 0, 1, 0)
    with pytest.raises(KeyError, match="no meter is named 'los'; this group has 'loss', 'update'"):
        group["los"]
    group.reset()
    assert group.summary() == "loss: nan  update: nan"


def through_state_dict(group):
    other = AverageMeterGroup()
    other.update({"stale": 1, "loss": torch.tensor(9.0)})
    other.load_state_dict(group.state_dict())
    return other


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), through_state_dict]
)
def test_copies_go_their_own_way(clone):
    group = AverageMeterGroup()
    group.update({"loss": torch.tensor(1.0)})
    other = clone(group)
    other.update({"loss": torch.tensor(3.0)})
    group.update({"loss": torch.tensor(5.0)})
    assert (list(other), other.loss.avg, group.loss.avg) == (["loss"], 2, 3)
