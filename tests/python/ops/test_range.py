"""An overflow or an underflow on the way does not spoil a result that is a normal number."""

import nonlin as nl
import numpy as np
import pytest
import references
from accuracy import BFLOAT16, ulp
from arrays import assert_same_bits, assert_same_on_any_threads, normal
from rows import long, wide_types

on_all_kernels = pytest.mark.usefixtures("kernels")


def powers_of_two(rng, dtype, shape=None):
    """From all of the normal range, with room for a factor of 8."""
    info = np.finfo(dtype)
    return np.ldexp(np.longdouble(1), rng.integers(info.minexp, info.maxexp - 3, shape))


def assert_within_where_normal(got, expected, bound, size):
    """`size` is what the error is counted against, such as the sum of the terms' magnitudes."""
    info = np.finfo(got.dtype)
    size = np.broadcast_to(size, got.shape)
    is_normal = (size > info.tiny) & (size < info.max / 2)
    errors = abs(got[is_normal] - expected[is_normal]) / ulp(size[is_normal], got.dtype.type)
    assert (errors <= bound).all(), errors.max()
    return is_normal.sum()


@wide_types
@on_all_kernels
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((6, 8, 32), {"size": 5}),
        ((60, 16), {"size": 3}),
        ((6, 2, 7, 9), {"size": 4, "mode": "within"}),
        ((12, 40), {"size": 50, "pad_before": 7}),
    ],
    ids=["across", "adjacent", "within", "wide"],
)
def test_lrn_at_any_scale(dtype, shape, options):
    rng, checked = np.random.default_rng(0), 0
    for trial in range(24):
        # Each batch has a scale of its own, and in some trials each element.
        scales = shape if trial % 3 == 0 else (shape[0], *[1] * (len(shape) - 1))
        x, dy = (
            (rng.uniform(-4, 4, shape) * powers_of_two(rng, dtype, scales)).astype(dtype)
            for _ in range(2)
        )
        x[rng.random(shape) < 0.1], dy[rng.random(shape) < 0.3] = 0, 0
        alpha, k = (float(rng.choice([1, 2**-13, powers_of_two(rng, dtype)])) for _ in range(2))
        beta = [0.75, 0.75, 0.5, 1, -0.25, 2.5, 0.75, 0][trial % 8]
        params = options | {"alpha": alpha, "beta": beta, "k": k * (trial % 5 > 1)}
        with np.errstate(all="ignore"):
            y, dx = (references.lrn(long(x), **params, dy=each) for each in (None, long(dy)))
            terms = references.lrn(abs(long(x)), **params, dy=abs(long(dy)), adds_terms=True)
        bound = 16 * max(beta, 1)
        checked += assert_within_where_normal(nl.lrn(x, **params), y, bound, abs(y))
        checked += assert_within_where_normal(
            nl.lrn.backward(dy, x, **params), dx, 2 * bound, terms
        )
    assert checked > 12 * x.size


@on_all_kernels
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_lrn_of_squares_that_overflow(dtype):
    x = np.array([[1e19, 2e19, -3e19, 5e18] * 4], dtype)
    expected = references.lrn(x.astype(np.float64), 5, 1e-4, 0.75, 1)
    assert (abs(nl.lrn(x).astype(np.float64) - expected) <= 4 * ulp(expected, dtype)).all()


def test_lrn_out_of_range_in_many_tiles_and_in_place():
    x, dy = normal((2, 70, 1200)) * np.float32(1e18), normal((2, 70, 1200), seed=1)
    params = 5, 1, 0.75, 0
    expected = references.lrn(x.astype(np.float64), *params, dy=dy)
    assert_same_on_any_threads(lambda: (nl.lrn.backward(dy, x, *params),))
    nl.lrn.backward(dy, x, *params, out=dy)
    np.testing.assert_allclose(dy, expected, 1e-5, 1e-6 * abs(expected).mean())


@wide_types
@on_all_kernels
@pytest.mark.parametrize("norm", [nl.rms_norm, nl.layer_norm], ids=["rms", "layer"])
@pytest.mark.parametrize("shape", [(99, 5), (50, 40), (20, 300), (2, 30, 37), (3, 20_000)], ids=str)
def test_a_norms_backward_at_any_scale(dtype, norm, shape):
    rng, checked = np.random.default_rng(0), 0
    each_row, along = (shape[0], 1, *shape[2:]), (-1, *[1] * (len(shape) - 2))
    for trial in range(9):
        x, dy = (
            (rng.uniform(-3, 4, shape) * powers_of_two(rng, dtype, each_row)).astype(dtype)
            for _ in range(2)
        )
        scale = powers_of_two(rng, dtype) if trial > 2 else 1
        weight = (rng.uniform(1, 2, shape[1]) * scale).astype(dtype)
        eps = [0, 2.0**-20, 2.0**-70][trial % 3]

        def centred(terms):
            return terms - terms.mean(1, keepdims=True) * (norm is nl.layer_norm)

        d, g = centred(long(x)), long(dy) * long(weight).reshape(along)
        inverse = 1 / np.sqrt((d * d).mean(1, keepdims=True) + eps)
        z = d * inverse
        dx = (centred(g) - z * (g * z).mean(1, keepdims=True)) * inverse
        got = norm.backward(dy, x, weight, eps=eps, axis=1).x
        checked += assert_within_where_normal(got, dx, 32, abs(g).max(1, keepdims=True) * inverse)
        assert_same_bits(norm.backward(dy, x, weight, eps=eps, axis=1, out={"x": dy}).x, got)
    assert checked > 3 * x.size


@wide_types
@on_all_kernels
@pytest.mark.parametrize("count", [2, 1000, 70_001])
def test_a_mean_whose_sum_overflows(dtype, count):
    info = np.finfo(dtype)
    x = (np.random.default_rng(0).uniform(0.5, 1, count) * info.max).astype(dtype)
    zeros, labels = np.zeros_like(x), np.ones(count, int)
    logits, one_hot = np.stack([x, zeros], 1), np.stack([zeros, zeros + 1], 1)
    means = [
        nl.sigmoid_cross_entropy(x, zeros),
        nl.sigmoid_cross_entropy.value_and_grad(-x, zeros + 1)[0],
        nl.cross_entropy(logits, labels),
        nl.cross_entropy.value_and_grad(logits, one_hot)[0],
        nl.cross_entropy(logits, labels, weight=[1, 7]),
        2 * nl.cross_entropy(logits, labels, label_smoothing=1),
    ]
    np.testing.assert_allclose(long(means), long(x).mean(), 8 * info.eps)


@wide_types
def test_a_tensors_mean_whose_sum_overflows(device, dtype):
    info = np.finfo(dtype)
    x = np.random.default_rng(0).uniform(0.5, 1, (300, 70)).astype(dtype)
    x[::2] *= info.max
    x[1] *= 2 * info.tiny
    for axis in (None, 0, 1):
        got = nl.Tensor(x, device=device).mean(axis).to("cpu").numpy()
        np.testing.assert_allclose(long(got), long(x).mean(axis), 4 * info.eps)


@wide_types
@on_all_kernels
def test_a_mean_of_which_one_loss_overflows(dtype):
    huge = np.finfo(dtype).max
    logits = np.array([[huge, -huge], [0, 0], [0, 0], [0, 0]], dtype)
    for target in ([1, 0, 0, 0], [[0, 1]] * 4):
        np.testing.assert_allclose(nl.cross_entropy(logits, target), huge / 2, 1e-6)
    # The first row has a quarter of the weight.
    for weight, rows in (([3, 3], 4), ([1, 30], 91), ([1e-9, 3e-9], 10)):
        many, labels = np.zeros((rows, 2), dtype), np.arange(rows) == 0
        many[0] = logits[0]
        mean = nl.cross_entropy(many, labels.astype(int), weight=np.array(weight, dtype))
        np.testing.assert_allclose(mean, huge / 2, 1e-6)
    fused = nl.linear_cross_entropy(np.eye(4, dtype=dtype), logits.T, [1, 0, 0, 0])
    np.testing.assert_allclose(fused, huge / 2, 1e-6)
    mean = nl.sigmoid_cross_entropy(logits, np.zeros((4, 2)), weight=4)
    np.testing.assert_allclose(mean, huge / 2, 1e-6)


@wide_types
@on_all_kernels
@pytest.mark.parametrize("share_of_range", [0.1, 0.3, 0.9, 1, 1.04])
def test_a_mean_of_tiny_losses_with_tiny_weights(dtype, share_of_range):
    tiny = long(np.finfo(dtype).tiny)
    gap = np.ceil(np.log(tiny)) + 4
    logits, weight = np.array([[0, gap]], dtype), np.full(2, tiny**share_of_range, dtype)
    loss, gradient = nl.cross_entropy.value_and_grad(logits, [0], weight=weight)
    np.testing.assert_allclose(loss, np.exp(gap), 1e-6)
    np.testing.assert_allclose(gradient, [[-np.exp(gap), np.exp(gap)]], 1e-6)


@wide_types
@on_all_kernels
@pytest.mark.parametrize("smoothing", [0, 0.25])
@pytest.mark.parametrize("share_of_range", [0.45, 0.55, 0.8, 1])
def test_a_mean_of_huge_losses_with_huge_weights(dtype, smoothing, share_of_range):
    huge = np.finfo(dtype).max
    logits = np.array([[0, -huge, 0], [huge, -huge, 0], [1, 2, 3], [0, 0, 0]], dtype)
    labels, ratios = np.array([1, 1, 0, 2]), np.array([1, 0.5, 0.75], dtype)
    weight = ratios * dtype(long(huge) ** share_of_range)

    shifted = long(logits) - long(logits).max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    q = ratios * ((1 - smoothing) * np.eye(3)[labels] + smoothing / 3) / ratios[labels].sum()
    gradient = np.exp(log_p) * q.sum(1, keepdims=True) - q

    options = {"weight": weight, "label_smoothing": smoothing}
    loss, got = nl.cross_entropy.value_and_grad(logits, labels, **options)
    np.testing.assert_allclose(loss, -(q * log_p).sum(), 1e-6)
    np.testing.assert_allclose(got, gradient, 1e-6, 1e-7)
    fused = nl.linear_cross_entropy(
        np.eye(4, dtype=dtype), logits.T, labels, class_weight=weight, label_smoothing=smoothing
    )
    np.testing.assert_allclose(fused, -(q * log_p).sum(), 1e-6)


@wide_types
@on_all_kernels
@pytest.mark.parametrize("smoothing", [0, 0.125])
def test_the_scale_of_the_class_weights_cancels_in_a_mean(dtype, smoothing):
    info, options = np.finfo(dtype), {"label_smoothing": smoothing}
    logits, labels = 9 * normal((2000, 3), dtype), np.arange(2000) % 3
    weight = np.array([1, 2, 3], dtype)
    expected = references.cross_entropy(logits, labels, weight=weight, **options)
    for exponent in (info.maxexp - 2, info.minexp):
        scaled = np.ldexp(weight, exponent)
        got = nl.cross_entropy.value_and_grad(logits, labels, weight=scaled, **options)
        for found, right in zip(got, expected, strict=True):
            np.testing.assert_allclose(found, right, 0, 32 * info.eps * abs(right).max())


@wide_types
def test_a_mean_over_blocks_whose_sums_overflow(dtype):
    da = pytest.importorskip("dask.array")
    x = np.full(1000, np.finfo(dtype).max / 3)
    logits = da.from_array(np.stack([x, 0 * x], 1), 300)
    means = [
        nl.cross_entropy(logits, np.ones(1000, int)),
        nl.cross_entropy(logits, np.tile([0, 1], (1000, 1))),
        nl.sigmoid_cross_entropy(logits[:, 0], 0 * x),
    ]
    np.testing.assert_allclose([mean.compute() for mean in means], x[0], 1e-6)
