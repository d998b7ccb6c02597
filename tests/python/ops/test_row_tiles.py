"""The functions over rows, on each kind of tile that the CPU cuts them into."""

import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
import references
from arrays import (
    LAYOUTS,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_type,
    normal,
)
from nonlin import _core
from test_cross_entropy import assert_matches_reference, random_problem
from test_softmax import assert_within_bounds

#: The rows run along axis 1.
SINGLE_ELEMENTS = [(1100, 1), (3, 1, 500)]
VERY_SHORT = [(1031, length) for length in range(2, 10)]
FEW_SIDE_BY_SIDE = [(2, 600 + count, count) for count in (2, 3, 5, 8, 16, 17, 32, 33, 65, 255)]
FEW_AND_LONG = [(1, 40_001, 2), (2, 14_003, 5), (2, 6000, 4, 3)]
MANY_SIDE_BY_SIDE = [(2, 30, 300), (2, 1100, 257), (70, 21, 9)]
#: Several runs share a tile, and the last tile has fewer.
SMALL_RUNS = [(61, 9, 16), (37, 13, 17), (23, 33, 16), (19, 11, 41), (7, 10, 83)]
SHAPES = SINGLE_ELEMENTS + VERY_SHORT + FEW_SIDE_BY_SIDE + FEW_AND_LONG + MANY_SIDE_BY_SIDE
SHAPES += SMALL_RUNS
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.fixture(params=nl.info()["isas"])
def isa(request):
    _core.select_isa(request.param)


def assert_right_backwards(x, dy):
    wide_dy = references.wider(dy)
    for layer in (nl.softmax, nl.log_softmax):
        y = layer(x, 1)
        wide = references.wider(y)
        if layer is nl.softmax:
            expected = wide * (wide_dy - (wide * wide_dy).sum(1, keepdims=True))
        else:
            expected = wide_dy - np.exp(wide) * wide_dy.sum(1, keepdims=True)
        scale = max(abs(expected).max(), 1)
        assert_close(layer.backward(dy, y=y, axis=1), expected, x.dtype.type, scale=scale)


@every_shape
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("isa")
def test_every_function(shape, dtype):
    x = normal(shape, dtype)
    assert_within_bounds(x, 1)
    assert_right_backwards(x, normal(shape, dtype, 1))
    assert_close(nl.Tensor(x).sum(1).numpy(), references.wider(x).sum(1), dtype)
    rng = np.random.default_rng(shape)
    for _ in range(3 if shape[1] > 1 else 0):
        assert_matches_reference(*random_problem(rng, shape, 1, dtype))


@every_type
@pytest.mark.parametrize(
    "shape", [(300, 3), (2, 700, 5), (1, 9000, 9), (2, 12, 300), (37, 13, 17)], ids=str
)
def test_every_layout_in_and_out(shape, dtype):
    for layout in LAYOUTS.values():
        x = layout(normal(shape, dtype))
        assert_within_bounds(x, 1)
        assert_right_backwards(x, layout(normal(shape, dtype, 1)))
        y = nl.softmax(x, 1)
        for other in LAYOUTS.values():
            assert_same_bits(nl.softmax(x, 1, out=other(np.zeros(shape, dtype))), y)
        assert_same_bits(nl.softmax(x, 1, out=x), y)


@pytest.mark.parametrize(
    "shape", [*SHAPES, (9, 17), (9, 33), (9, 200), (3, 5001), (2, 70_001)], ids=str
)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.usefixtures("isa")
def test_a_backward_that_reads_16_bits_where_they_lie(shape, dtype):
    x, dy = normal(shape, dtype), normal(shape, dtype, 1)
    assert_right_backwards(x, dy)
    dy[0, 0], dy[-1, -1] = np.nan, np.inf
    for layer in (nl.softmax, nl.log_softmax):
        y = layer(x, 1)
        # Bytes in the other order go through a buffer.
        swapped = dy.byteswap().view(dy.dtype.newbyteorder()) if dtype is np.float16 else dy
        wide = layer.backward(dy.astype(np.float32), y=y.astype(np.float32), axis=1)
        for gradient, out in ((dy, None), (swapped, None), (in_place := dy.copy(), in_place)):
            dx = layer.backward(gradient, y=y, axis=1, out=out)
            np.testing.assert_array_equal(dx.astype(float), wide.astype(dtype).astype(float))


@pytest.mark.parametrize("shape", SMALL_RUNS, ids=str)
@pytest.mark.usefixtures("isa")
def test_each_run_of_a_tile_has_its_own_mask(shape):
    x, dy = normal(shape), normal(shape, seed=1)
    mask = np.random.default_rng(0).random(shape) < 0.7
    mask[:, 0] = True
    terms = np.exp(x.astype(float)) * mask
    expected = terms / terms.sum(1, keepdims=True)
    y = nl.softmax(x, 1, where=mask)
    assert_close(y, expected, np.float32)
    dx = nl.softmax.backward(dy, y=y, axis=1, where=mask)
    assert_close(dx, expected * (dy - (expected * dy).sum(1, keepdims=True)), np.float32, scale=1)


@every_shape
@pytest.mark.usefixtures("isa")
def test_a_row_does_not_depend_on_the_others(shape):
    x = normal(shape)
    some = (slice(1), slice(None), *[slice(1, None, 2)] * (len(shape) - 2))
    spoilt = np.full_like(x, np.nan)
    spoilt[some] = x[some]
    for layer in (nl.softmax, nl.log_softmax):
        expected = layer(x, 1)[some]
        assert_same_bits(layer(spoilt, 1)[some], expected)
        assert_same_bits(layer(x[some], 1), expected)


@every_type
def test_rows_of_one_element_pass_on_what_is_not_finite(dtype):
    x = np.array([[-3], [0], [1e4], [np.inf], [-np.inf], [np.nan]], dtype)
    for layer, value in ((nl.softmax, 1), (nl.log_softmax, 0)):
        y = layer(x)
        np.testing.assert_array_equal(y.astype(float).ravel(), [value] * 3 + [np.nan] * 3)
        dx = layer.backward(np.full_like(x, 3), y=y)
        np.testing.assert_array_equal(dx.astype(float).ravel(), [0] * 3 + [np.nan] * 3)


def test_a_slice_leaves_the_memory_between_its_rows_alone():
    x = normal((3000, 5))
    expected = x.copy()
    expected[:, 1:4] = nl.softmax(x, 0)[:, 1:4]
    nl.softmax(x[:, 1:4], 0, out=x[:, 1:4])
    assert_same_bits(x, expected)


@pytest.mark.parametrize("length", [500, 30_000])
@pytest.mark.usefixtures("isa")
def test_masked_entries_of_a_few_rows_side_by_side(length):
    x = normal((length, 3))
    x[:, 0], x[:-1, 1] = -np.inf, -np.inf
    y = nl.softmax(x, 0, safe=True)
    np.testing.assert_array_equal(y[:, :2], np.isfinite(x[:, :2]))
    assert_within_bounds(x[:, 2:], 0)


@pytest.mark.parametrize("shape", [(70_000, 3), (1, 70_000, 3), (40, 900, 7)], ids=str)
def test_any_number_of_threads(shape):
    x = normal(shape)
    labels = np.random.default_rng(0).integers(shape[1], size=np.delete(shape, 1))
    assert_same_on_any_threads(
        lambda: (nl.softmax(x, 1), *nl.cross_entropy.value_and_grad(x, labels, axis=1))
    )


def test_the_loss_of_a_single_class():
    losses, gradient = nl.cross_entropy.value_and_grad(
        np.r_[normal(99), np.nan][:, None], np.zeros(100, int), reduction="none"
    )
    for result in (losses, gradient[:, 0]):
        np.testing.assert_array_equal(result, [0] * 99 + [np.nan])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("extra", [1, 2, 7])
def test_a_last_block_shorter_than_the_way_to_an_aligned_address(extra, threads, isa):
    nl.set_num_threads(threads)
    x = normal((8, 131_072 + extra), np.float32)
    scaled = 0.5 * x.astype(np.float64)
    expected = scaled - np.log(np.exp(scaled).sum(1, keepdims=True))
    np.testing.assert_allclose(nl.log_softmax(x, scale=0.5), expected, rtol=1e-6)
    np.testing.assert_allclose(nl.log_softmax(x, scale=0.5, out=x), expected, rtol=1e-6)
