"""A digest against the tensor that it stands for."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sapwood.diff.compare.distance import UNRELATED, distance
from sapwood.diff.digest import total
from sapwood.diff.probe.digests import digest_of


def digest(tensor, **options):
    return digest_of(tensor, sketched=True, **options)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(st.integers(0, 999), st.sampled_from([1e-6, 1e-4, 1e-2]), st.sampled_from([1e-12, 1.0, 1e9]))
def test_the_distance_is_about_that_of_the_tensors(seed, error, scale):
    x = normal(5000, seed=seed) * scale
    y = x + error * scale * normal(5000, seed=seed + 1000)
    exact = float((x.double() - y.double()).norm() / x.double().norm())
    assert exact / 4 < distance(digest(x), digest(y)) < exact * 4


@given(st.integers(0, 999))
def test_unrelated_tensors_of_one_norm_are_far_apart(seed):
    x, y = normal(5000, seed=seed), normal(5000, seed=seed + 1000)
    assert distance(digest(x), digest(y * x.norm() / y.norm())) > UNRELATED / 2


@given(st.integers(0, 999), st.integers(1, 7))
def test_the_parts_add_up_in_any_layout(seed, parts):
    x = normal(40, 50, seed=seed)
    whole, joined = digest(x), total(digest(part) for part in x.T.chunk(parts))
    assert (joined.count, joined.bits) == (whole.count, whole.bits)
    assert distance(whole, joined) < 2e-7


@pytest.mark.parametrize("shaped", [lambda x: x, lambda x: x.erf() / 8])
def test_a_large_tensor_does_not_hide_a_small_error(shaped):
    x = shaped(normal(2_000_000))
    assert 1e-5 / 5 < distance(digest(x), digest(x * (1 + 1e-5 * normal(2_000_000, seed=1)))) < 1e-5 * 3


def test_a_large_tensor_of_one_sign_shows_another_formula():
    x = normal(2_000_000)
    exact, approximate = (torch.nn.functional.gelu(x, approximate=how) for how in ("none", "tanh"))
    assert distance(digest(exact), digest(approximate)) > float((exact - approximate).norm() / exact.norm()) / 2


@pytest.mark.parametrize("shaped", [lambda x: x, torch.relu, torch.ones_like, lambda x: 1 + x / 1000])
def test_an_error_that_all_elements_share_is_not_magnified(shaped):
    x = shaped(normal(2_000_000))
    assert distance(digest(x), digest(x * (1 + 2**-23))) < 2e-6


def test_a_large_tensor_is_summed_without_loss():
    x = normal(1_000_000).abs() + 1
    assert distance(digest(x), digest(x.flip(0))) < 2e-7


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_one_bit_up_and_one_down_do_not_cancel(dtype):
    x = torch.ones(4, dtype=dtype) * 1.5
    y = x.clone()
    y[0], y[1] = torch.nextafter(x[0], x[0] + 1), torch.nextafter(x[1], x[1] - 1)
    assert digest(x).bits != digest(y).bits


def test_opposite_rows_do_not_hide_a_difference():
    """The gradient of a head with two classes is such a tensor."""
    x = normal(500)
    assert distance(digest(torch.stack([x, -x])), digest(torch.stack([x, -x]) * 1.001)) > 2e-4


def test_equal_numbers_have_equal_bits_in_any_dtype():
    ids = torch.arange(100)
    assert len({digest(ids.to(dtype)).bits for dtype in (torch.int64, torch.int32, torch.float32, torch.bfloat16)}) == 1


def test_what_is_not_finite_and_what_is_masked_is_left_out():
    x = normal(100)
    found = digest(torch.cat([x, torch.tensor([math.nan, math.inf, -math.inf, -1e4, torch.finfo().min])]), masks=True)
    assert found.left_out == 5 and distance(found, digest(x)) < 2e-7
    assert digest(torch.tensor([-1e4])).left_out == 0


def test_sparse_complex_and_empty_tensors():
    sparse = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 5.0], (4,), check_invariants=True)
    assert digest(sparse).bits == digest(sparse.to_dense()).bits
    pairs = normal(6, 2)
    assert digest(torch.view_as_complex(pairs)) == digest(pairs)
    assert digest(torch.empty(0)).count == digest(torch.empty(3, device="meta")).count == 0
