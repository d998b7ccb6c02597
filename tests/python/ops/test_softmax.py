import nonlin as nl
import numpy as np
import pytest
import references
from accuracy import compute_type, ulp
from arrays import (
    LAYOUTS,
    assert_close,
    assert_same_bits,
    assert_same_on_any_threads,
    every_type,
    normal,
    peak_bytes,
    random_layout,
    random_shape,
)
from folding import shared

INF, NAN = np.inf, np.nan
both = pytest.mark.parametrize("layer", [nl.softmax, nl.log_softmax], ids=repr)
#: For each way through the kernels: short, long and very long rows, along memory and across it.
SHAPES = [((7, 5), 1), ((6, 700), 1), ((3, 70_001), 1), ((5, 70), 0), ((2500, 9), 0)]
every_way = pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)


@shared
def expected_and_allowed(x, axis):
    """Of softmax, and then of log_softmax."""
    dtype, wide = x.dtype.type, references.wider(x)
    logs = references.log_softmax(wide, axis)
    drop = wide.max(axis, keepdims=True) - wide
    lead = np.where(drop == 0, INF, drop).min(axis, keepdims=True)
    is_lone_top = (drop == 0) & ((drop == 0).sum(axis, keepdims=True) == 1) & (lead < INF)
    tiny = np.finfo(compute_type(dtype)).tiny

    def with_allowed(expected, bound):
        allowed = (bound if x.itemsize > 2 else 1) * ulp(expected, dtype)
        return expected, np.where(abs(expected) < tiny, np.maximum(allowed, tiny), allowed)

    return (
        with_allowed(np.exp(logs), 16 + drop),
        with_allowed(logs, 16 + np.where(is_lone_top, lead, 0)),
    )


def assert_within_bounds(x, axis):
    layers = nl.softmax, nl.log_softmax
    for layer, (expected, allowed) in zip(layers, expected_and_allowed(x, axis), strict=True):
        got = layer(x, axis)
        assert got.dtype.type is x.dtype.type
        assert (abs(got.astype(np.float64) - expected) / allowed).max() <= 1


@every_type
@pytest.mark.usefixtures("kernels")
def test_accuracy_on_rows_of_every_length(dtype):
    for length in (*range(1, 36), 63, 64, 65, 255, 256, 257, 1000, 1025, 4099, 65_536, 65_537):
        rows = 9 if length < 5000 else 2
        spreads = np.geomspace(0.01, 30, rows)[:, None]
        x = (normal((rows, length), np.float64, length) * spreads + 20).astype(dtype)
        assert_within_bounds(x, 1)
        assert_within_bounds(np.ascontiguousarray(x.T), 0)


@pytest.mark.heavy
@every_type
def test_accuracy_on_a_row_of_five_million(dtype):
    assert_within_bounds(normal(5_000_000, dtype), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [256, 60_000, 1_000_000])
@pytest.mark.usefixtures("kernels")
def test_many_equal_terms_behind_a_leader(length, dtype):
    # Equal terms all round one way. In the last row each is subnormal, and their sum is not.
    leads = [0.3, np.log(length) - 1.1, 16.3, 3 - np.log(np.finfo(dtype).tiny)]
    x = np.full((4, length), 0.37, dtype)
    x[:, 5] += np.array(leads, dtype)
    assert_within_bounds(x, 1)
    if length < 100_000:
        assert_within_bounds(np.tile(x.T, 2), 0)


@every_type
def test_random_shapes_axes_and_layouts(dtype):
    rng = np.random.default_rng(0)
    for trial in range(120):
        shape = random_shape(rng, rng.integers(1, 5))
        axes = tuple(map(int, rng.permutation(len(shape))[: rng.integers(1, 3)] - len(shape)))
        x, dy = (random_layout(rng, normal(shape, dtype, seed)) for seed in (trial, trial + 1))
        assert_within_bounds(x, axes)
        for layer in (nl.softmax, nl.log_softmax):
            y = layer(x, axes, out=random_layout(rng, x))
            assert_same_bits(y, layer(x, axes))
            wide_y, wide_dy = y.astype(np.float64), dy.astype(np.float64)
            if layer is nl.softmax:
                expected = wide_y * (wide_dy - (wide_y * wide_dy).sum(axes, keepdims=True))
            else:
                expected = wide_dy - np.exp(wide_y) * wide_dy.sum(axes, keepdims=True)
            assert_close(layer.backward(dy, y=y, axis=axes), expected, dtype, scale=20)


@both
@every_way
@pytest.mark.usefixtures("kernels")
def test_finite_differences(layer, shape, axis):
    x, dy = normal(shape, np.float64), normal(shape, np.float64, 1) / np.sqrt(np.prod(shape))
    dx = layer.backward(dy, y=layer(x, axis), axis=axis)
    references.assert_is_gradient(dx, lambda x: layer(x, axis), x, dy)


@both
def test_coercion_and_all_axes(layer):
    x, dy = normal((2, 3, 4)), normal((2, 3, 4), seed=1)
    for axis, rows in ((0, 1), (1, 2), (-1, 6), (None, 1)):
        y = layer(x, axis, coerce=True)
        assert_same_bits(y, layer(x.reshape(rows, -1)).reshape(x.shape))
        expected = layer.backward(dy.reshape(rows, -1), y=y.reshape(rows, -1)).reshape(x.shape)
        assert_same_bits(layer.backward(dy, y=y, axis=axis, coerce=True), expected)


@every_way
@every_type
@pytest.mark.usefixtures("kernels")
def test_infinities_and_nan_stay_in_their_rows(shape, axis, dtype):
    clean = normal(shape, dtype)
    for layer, dead in ((nl.softmax, 0), (nl.log_softmax, -INF)):
        usual = np.delete(np.moveaxis(layer(clean, axis), axis, -1), 1, 0)
        for safe in (False, True):
            for place, value in ((-1, NAN), (0, INF), (slice(None), -INF), (slice(1, None), -INF)):
                x = clean.copy()
                np.moveaxis(x, axis, -1)[1, place] = value
                y = layer(x, axis, safe=safe)
                dx = layer.backward(x, y=y, axis=axis, safe=safe)
                y, dx = (np.moveaxis(a, axis, -1) for a in (y, dx))
                assert_same_bits(np.delete(y, 1, 0), usual)
                row, gradient = y[1].astype(np.float64), dx[1].astype(np.float64)
                if place == slice(1, None):
                    assert row[0] == (layer is nl.softmax)
                    assert (row[1:] == dead).all()
                elif safe and value == -INF:
                    assert (row == dead).all()
                    assert (gradient == 0).all()
                else:
                    assert np.isnan(row).all()
                    assert np.isnan(gradient).all()


@both
@pytest.mark.parametrize("length", [3, 100, 1000, 70_000])
def test_a_row_does_not_depend_on_the_others(layer, length):
    x = normal((11, length))
    assert_same_bits(layer(x), np.array([layer(row) for row in x]))


@both
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("count", [333, 2048])
def test_rows_side_by_side_do_not_depend_on_their_number_or_stride(layer, count, safe, dtype):
    x, dy = normal((7, 2049), dtype), normal((7, 2049), dtype, seed=1)
    x[:, 5] = -INF if safe else 0
    y = layer(x, 0, safe=safe)
    dx = layer.backward(dy, y=y, axis=0, safe=safe)

    def some(array):
        """With a stride that is a power of two."""
        return array[:, :2048].copy()[:, :count]

    assert_same_bits(layer(some(x), 0, safe=safe, out=some(dy)), some(y))
    own = some(dy)
    for out in (some(x), own):
        assert_same_bits(layer.backward(own, y=some(y), axis=0, safe=safe, out=out), some(dx))


@both
@pytest.mark.parametrize(
    ("shape", "axis"), [((9001, 10), 1), ((101, 999), 1), ((2, 300_000), 1), ((3, 2100, 70), 1)]
)
def test_any_number_of_threads(layer, shape, axis):
    x = normal(shape)
    y = layer(x, axis)
    assert_same_on_any_threads(lambda: (layer(x, axis), layer.backward(x, y=y, axis=axis)))


@both
@every_way
def test_in_place_and_overlapping(layer, shape, axis):
    x = normal(shape)
    y = layer(x, axis)
    dx = layer.backward(x, y=y, axis=axis)
    own = x.copy()
    assert layer(own, axis, out=own) is own
    assert_same_bits(own, y)
    assert_same_bits(layer.backward(x, y=own, axis=axis, out=own), dx)
    own = x.copy()
    assert_same_bits(layer.backward(own, y=y, axis=axis, out=own), dx)
    own = x.copy()
    assert_same_bits(layer(own, axis, out=own[::-1]), y)


@pytest.mark.parametrize("shape", [(9000, 1001), (1, 9_000_001), (3, 21, 150_001)], ids=str)
def test_results_that_bypass_the_cache(shape):
    x = normal(shape)
    y = nl.softmax(x, 1)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True, dtype=np.float64)
    np.testing.assert_allclose(y, expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["fortran", "channels_last"])
@pytest.mark.parametrize("axis", [1, -1, (0, 2)])
def test_a_dense_input_is_not_copied_and_keeps_its_order(name, axis):
    x = LAYOUTS[name](normal((10, 20, 30, 40)))
    assert nl.softmax(x, axis).strides == x.strides
    assert peak_bytes(lambda: nl.softmax(x, axis)) < 1.1 * x.nbytes


def test_scalars_empty_arrays_and_broadcast_gradients():
    assert type(nl.softmax(np.float32(3))) is np.float32
    assert (nl.softmax(3, 0), nl.log_softmax(3), nl.softmax.backward(2, y=1)) == (1, 0, 0)
    assert_same_bits(nl.softmax([1, 2], ()), np.ones(2))
    for shape in ((0, 3), (3, 0)):
        assert nl.log_softmax(np.ones(shape)).shape == shape
    y = nl.softmax(normal((4, 6)))
    row = normal(6, np.float64)
    expected = nl.softmax.backward(np.tile(row, (4, 1)), y=y.astype(np.float64))
    assert_same_bits(nl.softmax.backward(row, y=y), expected)


def test_passthrough():
    x = normal((3, 4))
    assert_same_bits(nl.softmax_passthrough(x, 0), nl.softmax(x, 0))
    dx = nl.softmax_passthrough.backward(x)
    assert_same_bits(dx, x)
    assert not np.shares_memory(dx, x)
    assert_same_bits(nl.softmax_passthrough.backward(2, y=x), np.full_like(x, 2))


@pytest.mark.parametrize("layer", [nl.softmax, nl.log_softmax, nl.softmax_passthrough], ids=repr)
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"axis": 2}, np.exceptions.AxisError, "axis 2 is out of bounds"),
        ({"axis": (0, -3)}, np.exceptions.AxisError, "axis -3 is out of bounds"),
        ({"axis": (1, -1)}, ValueError, "no axis twice"),
        ({"axis": 1.0}, TypeError, "axis is 1.0; expected an integer"),
        ({"axis": True}, TypeError, "axis is True"),
        ({"axis": (0, 1), "coerce": True}, ValueError, "expected one integer"),
        ({"safe": "no"}, TypeError, "safe is 'no'"),
    ],
)
def test_bad_arguments(layer, arguments, error, message):
    x, out = np.ones((2, 3)), np.full((2, 3), 7.0)
    with pytest.raises(error, match=f"^{layer.__name__}: .*{message}"):
        layer(x, out=out, **arguments)
    with pytest.raises(error, match=f"^{layer.__name__}.backward: .*{message}"):
        layer.backward(x, y=x, out=out, **arguments)
    with pytest.raises(ValueError, match=r"dy has shape \(2,\)"):
        layer.backward(x[:, 0], y=x, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("kernels")
def test_terms_that_each_round_away_beside_the_top(dtype):
    faint = np.log(0.99 * np.finfo(dtype).eps / 2)
    for width in (2, 4, 8, 16):
        for registers in (8, 16, 64):
            x = np.full(width * registers, faint - 20, dtype)
            x[::width] = x[[1, 2, 4, 8]] = faint
            x[0] = 0
            assert_within_bounds(x, 0)


@both
def test_slicing_rows_away_does_not_change_the_others(layer):
    x = normal((100, 70))
    for kept in (1, 7, 65):
        assert_same_bits(layer(x[:, :kept], 0), layer(x, 0)[:, :kept])
