"""The binary loss, against long double."""

import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16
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
from rows import assert_within, long

INF = np.inf
loss = nl.sigmoid_cross_entropy
on_all_kernels = pytest.mark.usefixtures("kernels")


@shared
def exact(x, target, weight=1, pos_weight=1):
    x, a, b = (
        long(x),
        long(weight) * (1 - long(target)),
        long(weight) * long(pos_weight) * long(target),
    )
    with np.errstate(over="ignore"):
        return a * np.logaddexp(0, x) + b * np.logaddexp(0, -x), a / (1 + np.exp(-x)) - b / (
            1 + np.exp(x)
        )


@every_type
@on_all_kernels
def test_both_tails(dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.uniform(-reach, reach, 3000) for reach in (1e-3, 3, 110, 800, 6e4)]
    ).astype(dtype)
    target = rng.random(x.size) < 0.5
    found = loss.value_and_grad(x, target, reduction="none")
    for got, expected in zip(found, exact(x, target), strict=True):
        assert_within(got, expected, 8)


@on_all_kernels
def test_infinite_logits():
    x, target = [INF, -INF, INF, -INF, np.nan], [1, 0, 0, 1, 1]
    found = loss.value_and_grad(x, target, reduction="none")
    np.testing.assert_array_equal(found, [[0, 0, INF, INF, np.nan], [0, 0, 1, -1, np.nan]])
    assert loss([INF, 0], [0, 0], weight=[0, 2]) == pytest.approx(np.log(2))


def assert_right(x, target, reduction, **weights):
    dtype, options = x.dtype.type, {"reduction": reduction, **weights}
    each, slopes = exact(x, target, **weights)
    count = x.size if reduction == "mean" else 1
    value, gradient = loss.value_and_grad(x, target, **options)
    assert_close(value, each if reduction == "none" else each.sum() / count, dtype, 8)
    assert_close(gradient, slopes / count, dtype, 8)
    assert_same_bits(loss(x, target, **options), value)
    dloss = normal(np.shape(value), seed=5)
    assert_close(loss.backward(dloss, x, target, **options), dloss * slopes / count, dtype, 8)


@pytest.mark.parametrize(
    "shape", [(), (1,), (7,), (3, 11), (50, 30), (70_001,), (300, 1001)], ids=str
)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@on_all_kernels
def test_sizes_and_weights(shape, reduction):
    x, target = normal(shape), np.random.default_rng(1).random(shape, np.float32)
    assert_right(x, target, reduction)
    assert_right(
        x,
        target,
        reduction,
        weight=abs(normal(shape, seed=2)),
        pos_weight=abs(normal(shape[-1:], seed=3)),
    )


@every_type
@every_layout
def test_types_and_layouts(dtype, layout):
    x, target = layout(normal((9, 70, 5), dtype)), normal((9, 70, 5), seed=1) > 0
    for reduction in ("sum", "none"):
        assert_right(x, target, reduction, pos_weight=[1, 2, 3, 4, 5])


@on_all_kernels
def test_the_type_of_the_loss_and_an_empty_mean():
    x = np.zeros(1000, BFLOAT16)
    value, gradient = loss.value_and_grad(x, x, reduction="sum", dtype="float32")
    assert (value.dtype, gradient.dtype) == (np.float32, BFLOAT16)
    assert value == pytest.approx(1000 * np.log(2))
    assert np.isnan(loss([], []))
    assert loss([], [], reduction="sum") == 0


def test_threads_and_memory():
    x = normal(1 << 22)
    target = x > 1
    assert all_bytes(lambda: loss(x, target)) < x.nbytes / 16
    assert_same_on_any_threads(lambda: loss.value_and_grad(x, target))


def test_errors():
    with pytest.raises(ValueError, match=r"target has shape \(2, 1\); expected the logits'"):
        loss([1, 2], [[1], [0]])
    with pytest.raises(ValueError, match="pos_weight has shape"):
        loss([1, 2], [1, 0], pos_weight=[1, 2, 3])
    with pytest.raises(ValueError, match="dloss has shape"):
        loss.backward([1, 1], [1, 2], [1, 0])
    with pytest.raises(ValueError, match="reduction is 'all'"):
        loss([1, 2], [1, 0], reduction="all")
    with pytest.raises(ValueError, match="weight requires a gradient"):
        loss([1, 2], [1, 0], weight=nl.Tensor(1.0, requires_grad=True))
