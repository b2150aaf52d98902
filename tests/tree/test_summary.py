import math
import statistics
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch.profiler import profile

import sapwood as sw
from sapwood.tree import reductions

NAN, INF = math.nan, math.inf


def described(tensor):
    found = sw.stats(tensor)
    return found.min, found.max, found.mean, found.median, found.std


def exactly(numbers):
    """The statistics module computes with fractions."""
    if not numbers:
        return (NAN,) * 5
    std = statistics.stdev(numbers) if len(numbers) > 1 else NAN
    return min(numbers), max(numbers), statistics.mean(numbers), statistics.median_low(numbers), std


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=0, nan_ok=True)


@given(arrays(st.sampled_from(["f2", "f4", "i1", "u1", "i8", "u8", "?"]), array_shapes(min_dims=0, min_side=0)))
def test_agrees_with_numpy_and_exact_arithmetic(array):
    low, high, mean, median, std = exactly([+number for number in array[np.isfinite(array)].tolist()])
    for source in (array, torch.tensor(array)):
        found = sw.stats(source)
        assert (found.min, found.max, found.median) == pytest.approx((low, high, median), rel=0, abs=0, nan_ok=True)
        assert found.mean == pytest.approx(mean, abs=1e-12 * max(abs(low), abs(high)) if low == low else 0, nan_ok=True)
        assert found.std == close(std)
        counts = [test(array).sum() for test in (np.isnan, np.isposinf, np.isneginf)]
        assert [found.nan, found.posinf, found.neginf] == counts
        assert (found.shape, found.dtype, found.numel) == (array.shape, source.dtype, array.size)


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([1e9, 1e9 + 1, 1e9 + 2], torch.float64),
        ([3e38, 3e38], torch.float32),
        ([-3e38, 3e38, 3e38], torch.float32),
        ([1.7e308, 1.6e308, -1e308], torch.float64),
        ([1e-300, 2e-300, 4e-300], torch.float64),
        ([0.1] * 7, torch.float64),
        ([2**60, 2**60 + 1, 2**60 + 2], torch.int64),
        ([-128, -1, -5], torch.int8),
        ([1, 2, 3, 4], torch.bfloat16),
        ([1, 2, 448], torch.float8_e4m3fn),
        ([1, 2, 57344], torch.float8_e5m2),
    ],
)
def test_hard_numbers(numbers, dtype):
    tensor = torch.tensor(numbers, dtype=dtype)
    assert described(tensor) == close(exactly(tensor.tolist()))


def large():
    normal = torch.randn(600_000, generator=torch.Generator().manual_seed(0))
    return {
        "normal": normal,
        "sorted": normal.sort().values,
        "half zeros": normal.relu(),
        "two values": (torch.arange(600_001) % 2).bool(),
        "mostly ones": (normal > -0.01).long(),
        "masked": normal.masked_fill(normal > 0.5, -INF),
        "a NaN block": normal.index_fill(0, torch.arange(300_000), NAN),
        "strided": normal.view(2, 1000, 300).permute(2, 0, 1)[::2],
        "long rows": normal.view(2, -1)[:, 1:].bfloat16(),
        "far from zero": normal.double() + 1e6,
    }


@pytest.mark.parametrize("name", large())
def test_many_chunks(name):
    tensor = large()[name]
    finite = tensor[tensor.isfinite()].double()
    expected = [reduce(finite).item() for reduce in (torch.min, torch.max, torch.mean, torch.median, torch.std)]
    assert described(tensor) == close(tuple(expected))
    assert sw.stats(tensor).median == expected[3]


def test_the_median_is_exact_when_the_sample_misleads():
    for outlier in (-9.0, 9.0):
        array = np.arange(200_001.0) / 1e5
        passes = iter([np.full_like(array, outlier)])
        finite = reductions.Finite(lambda array=array, passes=passes: [next(passes, array)], array.size, 0, 0.0, 2.0)
        assert reductions.lower_median(finite) == 1


def test_complex():
    tensor = torch.tensor([3 + 4j, 1j, -2, complex(NAN, INF), complex(1, INF), complex(-INF, 0)])
    found = sw.stats(tensor.conj())
    assert (found.min, found.max, found.median, found.nan, found.posinf, found.neginf) == (1, 5, 2, 1, 0, 2)
    assert (found.mean, found.std) == pytest.approx((tensor[:3].mean().item().conjugate(), tensor[:3].std().item()))
    assert sw.stats(torch.tensor([3e38 + 3e38j])).max == pytest.approx(3e38 * 2**0.5)


@pytest.mark.parametrize("numbers", [[0, 0, 0, 5], [-3, -2, -1, 0], [0, 1, 2, 3], [0, NAN, INF, 2], [0, 0, 0, 0]])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_is_as_dense(numbers, layout):
    dense = torch.tensor(numbers).view(2, 2)
    with warnings.catch_warnings(action="ignore"):  # CSR is in beta
        sparse = dense.to_sparse(layout=layout)
    assert described(sparse) == close(described(dense))


def test_sparse_is_summed_and_never_made_dense():
    huge = torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (10**6, 10**6), check_invariants=True)
    assert described(huge) == close((0, 3, 3e-12, 0, 3e-6))


def test_tensors_without_values():
    for tensor in (torch.empty(2, 3, device="meta"), torch.empty(2, 0), torch.nn.LazyLinear(1).weight):
        assert described(tensor) == close((NAN,) * 5)
    found = sw.stats(torch.empty(2, 3, device="meta"), median=False)
    assert (found.shape, found.device.type, found.numel, found.nan, found.median) == ((2, 3), "meta", 6, 0, None)


def test_other_holders_of_one_two_three():
    plain = torch.tensor([1.0, 2.0, 3.0])
    for holder in (
        torch.nn.Parameter(plain),
        plain.to_mkldnn(),
        torch.nested.nested_tensor([plain[:1], plain[1:]], layout=torch.jagged),
        plain.numpy().astype(">f8")[::-1],
        plain.numpy().astype(">i2"),
        np.ma.masked_equal([1, 2, 9, 3], 9),
    ):
        assert described(holder) == (1, 3, 2, 2, 1)


def test_inside_function_transforms():
    seen = []
    torch.vmap(lambda x: seen.append(sw.stats(x).max) or x)(torch.eye(2))
    torch.func.grad(lambda x: seen.append(sw.stats(x).max) or x.sum())(torch.ones(2))
    assert seen == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_memory_in_proportion_without_the_median(dtype):
    tensor = torch.ones(4000, 4000, dtype=dtype).T[:, 1:]
    tensor[::7, 0] = NAN
    with profile(profile_memory=True, acc_events=True) as profiled:
        tracemalloc.start()
        sw.stats(tensor, median=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 4e6
    assert max(event.cpu_memory_usage for event in profiled.events()) < 1e6


@pytest.mark.parametrize(("value", "found"), [([1.0], "list"), (np.array(["a"]), "an array of <U1")])
def test_what_is_no_tensor(value, found):
    with pytest.raises(TypeError, match=f"NumPy array of numbers, found {found}"):
        sw.stats(value)


@given(arrays("i2", st.integers(2, 30), unique=True))
def test_histogram_agrees_with_numpy(array):
    finite = reductions.Finite(lambda: [array], array.size, 0, int(array.min()), int(array.max()))
    assert reductions.histogram(finite, 8) == np.histogram(array.astype(float), 8)[0].tolist()


@pytest.mark.parametrize("offset", [0.0, 0.5, 1e9])
def test_std_is_precise_where_one_value_puts_zero_inside_the_range(offset):
    values = np.random.default_rng(0).normal(offset, 1.0, 400_000)
    values[-1] = -1.0
    assert sw.stats(values).std == pytest.approx(values.std(ddof=1), rel=1e-12)
