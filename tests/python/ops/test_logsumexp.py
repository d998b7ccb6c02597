"""logsumexp, against long double, and against SciPy for its special values."""

import itertools

import nonlin as nl
import numpy as np
import pytest
from arrays import (
    all_bytes,
    assert_close,
    assert_same_on_any_threads,
    every_layout,
    every_type,
    normal,
)
from folding import shared
from rows import assert_within, every_shape, long, wide_types
from scipy import special

INF, NAN = np.inf, np.nan
on_all_kernels = pytest.mark.usefixtures("kernels")


@shared
def exact(a, where):
    """The result, the largest entry, each entry's distance from that, and its share."""
    kept = np.broadcast_to(True if where is None else where, a.shape)
    with np.errstate(all="ignore"):
        top = np.where(kept, long(a), -INF).max(1, keepdims=True)
        t = np.where(kept, long(a) - top, -INF)
        powers = np.exp(t)
        total = powers.sum(1, keepdims=True)
        return top + np.log(total), top, t, np.where(kept, powers / total, 0)


def assert_right(a, where=None):
    expected, top, t, p = exact(a, where)
    got = nl.logsumexp(a, 1, keepdims=True, where=where)
    assert_within(got, expected, 16, np.maximum(abs(expected), abs(top)))
    ds = normal(expected[:, 0].shape, a.dtype, 1)
    da = nl.logsumexp.backward(ds, a, 1, where=where)
    assert_within(da, p * long(ds)[:, None], 17 + np.minimum(-t, 1000))


@every_shape
@wide_types
@on_all_kernels
def test_every_kind_of_tile(shape, dtype):
    a, where = 5 * normal(shape, dtype), np.random.default_rng(0).random(shape) < 0.6
    assert_right(a)
    b = abs(normal(shape, dtype, 1)) * where
    terms = long(b) * np.exp(long(a))
    total = terms.sum(1) + ~where.any(1)
    a[~where] = NAN
    assert_right(a, where)
    value, sign = nl.logsumexp(a, 1, -b, return_sign=True)
    np.testing.assert_array_equal(sign, -1 * where.any(1))
    assert_close(np.where(sign, value, 0), np.log(total), dtype)
    assert_close(nl.logsumexp.backward(1, a, 1, b), terms / total[:, None], dtype)


@every_type
@every_layout
def test_types_and_layouts(dtype, layout):
    assert_right(layout(normal((9, 70, 5), dtype)), normal((70, 1)) > 0)


@on_all_kernels
def test_hard_cases():
    for ds, b in ((1e10, 1e-30), (1e-10, 1e37)):
        da = nl.logsumexp.backward(ds, np.float32([0, 0]), b=np.float32([b, b]))
        np.testing.assert_allclose(da, ds / 2, 1e-6)
    np.testing.assert_allclose(nl.logsumexp(np.float32([0, -30])), 9.3576230e-14, rtol=1e-6)
    assert nl.logsumexp(np.zeros(70000, np.float16)) == np.float16(11.156)
    for a, expected in [
        ([1e30, 1e30], [0.5, 0.5]),
        ([-INF, -INF], [0, 0]),
        ([2, INF], [0, 1]),
        ([3.4028234e38, INF], [0, 1]),
    ]:
        assert nl.logsumexp.backward(1, np.float32(a)).tolist() == expected
    assert nl.logsumexp.backward(INF, [0, 100], where=[True, False]).tolist() == [INF, 0]
    a = np.zeros(200_000, np.float32)
    a[[5, 150_000]] = INF
    assert nl.logsumexp(a) == INF
    np.testing.assert_array_equal(nl.logsumexp.backward(2, a), a == INF)


@pytest.mark.parametrize("return_sign", [False, True])
@on_all_kernels
def test_special_values_are_scipys(return_sign):
    a = np.array(list(itertools.product([-INF, -1, 0, 2, INF, NAN], repeat=2)))
    for b in [None, *itertools.product([-2, -1, 0, 1], repeat=2)]:
        with np.errstate(all="ignore"):
            # SciPy leaves out a NaN whose factor is 0 only where the result is finite.
            clean = a if b is None else np.where(np.equal(b, 0), 0, a)
            expected = special.logsumexp(clean, 1, b, return_sign=return_sign)
        np.testing.assert_allclose(
            nl.logsumexp(a, 1, b, return_sign=return_sign), expected, atol=1e-15, err_msg=str(b)
        )
    empty = nl.logsumexp([], return_sign=return_sign)
    assert empty == special.logsumexp([], return_sign=return_sign)


@pytest.mark.parametrize("axis", [None, 0, (2, 0), ()], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
@on_all_kernels
def test_axes_and_an_a_that_is_broadcast(axis, keepdims):
    a, b = normal((3, 1), np.float64), abs(normal((2, 3, 4), seed=1))
    terms = b * np.exp(a)
    assert_close(
        nl.logsumexp(a, axis, b, keepdims), np.log(terms.sum(axis, keepdims=keepdims)), np.float64
    )
    expected = (terms / terms.sum(axis, keepdims=True)).sum((0, 2))[:, None]
    assert_close(nl.logsumexp.backward(1, a, axis, b, keepdims), expected, np.float64)


def test_threads_and_memory():
    a = normal((4, 1 << 20))
    assert all_bytes(lambda: nl.logsumexp(a)) < a.nbytes / 16
    assert_same_on_any_threads(lambda: [nl.logsumexp(a), nl.logsumexp.backward(1, a, 1)])


def test_errors():
    with pytest.raises(ValueError, match=r"a has shape \(2,\) and b has shape \(3,\)"):
        nl.logsumexp([1, 2], b=[1, 2, 3])
    with pytest.raises(ValueError, match="ds has shape"):
        nl.logsumexp.backward([1, 2], [1, 2])
    with pytest.raises(TypeError, match="nonlin calls it keepdims"):
        nl.logsumexp([1, 2], keepdim=True)
    with pytest.raises(ValueError, match="b requires a gradient"):
        nl.logsumexp([1, 2], b=nl.Tensor([1.0, 2.0], requires_grad=True))
