"""The softmax family's `scale` and `where`, against long double."""

import nonlin as nl
import numpy as np
import pytest
from arrays import (
    all_bytes,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_layout,
    every_type,
    normal,
)
from folding import shared
from rows import assert_within, every_shape, long, wide_types

INF, NAN = np.inf, np.nan
on_all_kernels = pytest.mark.usefixtures("kernels")


@shared
def expected_and_bounds(x, scale, kept):
    """Of softmax, and then of log_softmax."""
    with np.errstate(all="ignore"):
        signed = np.where(kept, long(x) * np.sign(scale), -INF)
        t = np.where(kept, (signed - signed.max(1, keepdims=True)) * abs(scale), -INF)
        others = np.exp(t).sum(1, keepdims=True, where=t < 0) + ((t == 0).sum(1, keepdims=True) - 1)
        log_p = np.where(kept, t - np.log1p(others), -INF)
        lead = -t.max(1, keepdims=True, where=t < 0, initial=-1000)
    return (np.exp(log_p), 16 + np.minimum(-t, 1000)), (log_p, 16 + (t == 0) * lead)


def assert_right(x, scale, where=None):
    dtype, options = x.dtype.type, {"axis": 1, "scale": scale, "where": where}
    scale = long(np.asarray(scale, "f8" if x.itemsize == 8 else "f4"))[()]
    kept = np.broadcast_to(True if where is None else where, x.shape)
    y, log_y = nl.softmax(x, **options), nl.log_softmax(x, **options)
    for got, right in zip((y, log_y), expected_and_bounds(x, scale, kept), strict=True):
        assert_within(got, *right)
    assert not y[~kept].any()
    if not 1e-3 < abs(scale) < 1e3:
        return

    dy = np.where(kept, normal(x.shape, seed=1), NAN).astype(dtype)
    clean, p = np.where(kept, long(dy), 0), long(y)
    dx = scale * p * (clean - (p * clean).sum(1, keepdims=True))
    assert_close(nl.softmax.backward(dy, y=y, **options), dx, dtype, scale=float(abs(scale)) * 8)
    dx = scale * (clean - np.exp(long(log_y)) * clean.sum(1, keepdims=True))
    size = float(abs(scale) * abs(clean).sum(1).max())
    assert_close(nl.log_softmax.backward(dy, y=log_y, **options), dx, dtype, scale=size)


def random_mask(shape, seed=0):
    return np.random.default_rng(seed).random(shape) < 0.6


@every_shape
@wide_types
@on_all_kernels
def test_every_kind_of_tile(shape, dtype):
    x, where = 5 * normal(shape, dtype), random_mask(shape)
    assert_right(x, -1.7)
    assert_right(x, 0.5, where)
    assert_right(x, 3, random_mask((shape[1], *[1] * (len(shape) - 2))))
    where[0, : shape[1] // 2] = where[-1:, shape[1] // 3 :] = False
    x[~where] = np.random.default_rng(0).choice([NAN, INF, -INF, 1e30], (~where).sum())
    assert_right(x, 0.3, where)


@pytest.mark.parametrize(("queries", "keys"), [(5, 40), (300, 130), (32, 1024), (70, 1024)])
def test_a_mask_that_repeats_for_each_sequence(queries, keys):
    x, where = normal((3, queries, keys)), random_mask((3, 1, keys))
    assert_right(x.swapaxes(1, 2), 0.125, where.swapaxes(1, 2))


@every_type
@every_layout
def test_types_and_layouts(dtype, layout):
    assert_right(layout(normal((9, 70, 5), dtype)), 0.125, layout(random_mask((9, 70, 1))))


@wide_types
@on_all_kernels
def test_the_product_is_exact_at_any_size(dtype):
    info, x = np.finfo(dtype), np.random.default_rng(0).uniform(-1, 1, (20, 50)).astype(dtype)
    assert_right(x * info.max, 30 / float(info.max))
    assert_right(x * info.max, -float(info.tiny) / 7)
    assert_right(x * info.max, 3)
    assert_right(x * info.tiny * 11, float(info.max))
    assert_right(x + dtype(1e5), 33.3)
    y = nl.softmax(dtype([1, 2, -INF]), scale=float(info.smallest_subnormal))
    assert y.tolist() == [0.5, 0.5, 0]


@on_all_kernels
def test_what_is_left_out():
    where = [True, True, False]
    y = nl.softmax([1, 1, 100], where=where)
    assert y.tolist() == [0.5, 0.5, 0]
    assert nl.softmax.backward([1, 0, 1], y=y, where=where).tolist() == [0.25, -0.25, 0]
    np.testing.assert_allclose(
        nl.softmax([1, 2, -INF], scale=-1, where=where), [0.73105858, 0.26894142, 0]
    )
    np.testing.assert_array_equal(nl.softmax([NAN, 1, 1], where=where), [NAN, NAN, 0])
    np.testing.assert_array_equal(nl.softmax([INF, INF, 1], scale=-2, where=where), [NAN, NAN, 0])
    assert nl.softmax([INF, INF, 1], scale=-2, where=where, safe=True).tolist() == [0, 0, 0]
    assert nl.log_softmax([1, 2], where=False).tolist() == [-INF, -INF]
    assert nl.log_softmax.backward(INF, y=[-INF, -INF], where=False).tolist() == [0, 0]
    assert nl.softmax_passthrough.backward([1, 2, 3], scale=2, where=where).tolist() == [1, 2, 3]


def test_a_mask_is_not_expanded_and_threads_change_no_bit():
    x, causal = normal((64, 256, 256)), np.tri(256, dtype=bool)
    expected = nl.softmax(x, where=causal)
    assert_same_on_any_threads(lambda: [nl.softmax(x, where=causal)])
    nl.set_num_threads(2)
    own = np.empty_like(x)

    def in_place():
        own[...] = x
        nl.softmax(own, where=causal, out=own)

    assert all_bytes(in_place) < x.nbytes / 8
    assert_same_bits(own, expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": 0}, ValueError, "scale is 0"),
        ({"scale": 1e-60}, ValueError, "not 0 in the compute type"),
        ({"scale": INF}, ValueError, "scale is inf"),
        ({"scale": [1, 2]}, TypeError, "scale is a list"),
        ({"where": [1, 0, 1]}, TypeError, "where has dtype int64; expected booleans"),
        ({"where": [True, False]}, ValueError, r"where has shape \(2,\)"),
        ({"mask": True}, TypeError, "nonlin calls it where"),
        ({"temperature": 2}, TypeError, "scale=1 / temperature"),
    ],
)
def test_errors_overwrite_nothing(options, error, message):
    x = np.ones((2, 3), np.float32)
    with pytest.raises(error, match=message):
        nl.softmax(x, out=x, **options)
    assert (x == 1).all()
