"""Matrix products with a short side, which the CPU computes without BLAS."""

import itertools

import nonlin as nl
import numpy as np
import pytest
from arrays import (
    LAYOUTS,
    all_bytes,
    assert_close,
    assert_same_on_any_threads,
    every_type,
    normal,
)
from nonlin import _core

ORDERS = list(itertools.product("CF", repeat=2))


def product(a, b):
    return (nl.Tensor(a) @ nl.Tensor(b)).numpy()


def integers(shape, seed):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float64)


@pytest.mark.parametrize("isa", nl.info()["isas"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_remainder_in_every_order(isa, dtype):
    _core.select_isa(isa)
    few_rows = itertools.product((*range(1, 10), 31, 33), (1, 7, 16, 45, 1100), (1, 3, 16, 71))
    short_sums = ((50, k, 37) for k in range(1, 10))
    for m, k, n in (*few_rows, *short_sums, (3, 17_000, 5), (2, 20, 9000), (1000, 2, 1100)):
        a, b = integers((m, k), 0), integers((k, n), 1)
        for left, right in ORDERS:
            factors = a.astype(dtype, left), b.astype(dtype, right)
            np.testing.assert_array_equal(product(*factors), a @ b)
            np.testing.assert_array_equal(product(factors[1].T, factors[0].T), (a @ b).T)


@pytest.mark.parametrize("isa", nl.info()["isas"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_lone_sum_of_any_length(isa, dtype):
    _core.select_isa(isa)
    for k in (16, 31, 33, 2049, 4096, 4133, 140_001):
        a, b = integers((1, k), 0), integers((k, 1), 1)
        for layout in (np.copy, lambda array: array.repeat(2, 0)[::2]):
            got = product(a.astype(dtype), layout(b.astype(dtype)))
            np.testing.assert_array_equal(got, a @ b)


@pytest.mark.parametrize(("k", "n", "dtype"), [(1, 1027, np.float32), (2, 2051, np.float64)])
def test_a_result_that_is_written_past_the_caches(k, n, dtype):
    """It has over 32 MiB, and its rows start at every place in a cache line."""
    m = (32 << 20) // (n * np.dtype(dtype).itemsize) + 1
    a, b = integers((m, k), 0).astype(dtype), integers((k, n), 1).astype(dtype)
    expected = sum(np.outer(a[:, i], b[i]) for i in range(k))
    for order in "CF":
        assert np.array_equal(product(a.copy(order), b.copy(order)), expected)


@every_type
@pytest.mark.parametrize("sizes", [(3, 2100, 21), (2, 530, 1100), (70, 40, 1), (40, 3, 50)])
def test_every_layout(dtype, sizes):
    m, k, n = sizes
    a, b = integers((m, k), 0), integers((k, n), 1)
    expected = (a @ b).astype(dtype)
    a, b = a.astype(dtype), b.astype(dtype)
    for layout in LAYOUTS.values():
        np.testing.assert_array_equal(product(layout(a), layout(b)), expected)
        np.testing.assert_array_equal(product(layout(a.T).T, layout(b.T).T), expected)
    repeated = np.broadcast_to(b[0], b.shape)
    np.testing.assert_array_equal(product(a, repeated), product(a, repeated.copy()))


@pytest.mark.parametrize("order", "CF")
def test_a_long_sum_keeps_its_digits(order):
    a, b = abs(normal((2, 1 << 20))), abs(normal((1 << 20, 3), seed=1)).copy(order)
    assert_close(product(a, b), a.astype(float) @ b.astype(float), np.float32)


def test_a_long_lone_sum_keeps_its_digits_in_any_layout():
    a, b = abs(normal((1, 1 << 20))), abs(normal((1 << 20, 1), seed=1))
    np.testing.assert_allclose(product(a, b), a.astype(float) @ b.astype(float), 5e-7)
    assert product(a, b.repeat(2, 0)[::2]) == product(a, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_no_bit_depends_on_the_threads(dtype):
    a, b = normal((5, 1100), dtype), normal((1100, 1001), dtype, 1)
    factors = [(a.copy(left), b.copy(right)) for left, right in ORDERS]
    assert_same_on_any_threads(lambda: [product(*pair) for pair in factors])
    assert_same_on_any_threads(lambda: [product(b.T, a.T) for a, b in factors])


@pytest.mark.skipif(nl.info()["isa"] not in ("avx2", "avx512"), reason="BLAS does the work")
@pytest.mark.parametrize("order", "CF")
def test_a_large_16_bit_factor_is_not_converted_whole(order):
    nl.set_num_threads(1)
    a, b = np.ones((1, 1000), np.float16), np.ones((1000, 1000), np.float16, order)
    product(a, b)
    assert all_bytes(lambda: product(a, b)) < b.nbytes / 4
