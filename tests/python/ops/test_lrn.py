import nonlin as nl
import numpy as np
import pytest
import references
from accuracy import ulp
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

#: Both modes, on every channel axis that a 4-d input allows.
WINDOWS = [("across", axis) for axis in range(4)] + [("within", axis) for axis in (1, 2, 3)]
every_window = pytest.mark.parametrize(("mode", "axis"), WINDOWS)
float32_and_64 = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_matches_reference(x, dy, *params, **options):
    dtype, wide = x.dtype.type, x.astype(np.float64)
    expected = references.lrn(wide, *params, **options)
    assert_close(nl.lrn(x, *params, **options), expected, dtype)
    expected = references.lrn(wide, *params, **options, dy=dy.astype(np.float64))
    assert_close(nl.lrn.backward(dy, x, *params, **options), expected, dtype)


@every_window
@float32_and_64
@pytest.mark.usefixtures("kernels")
def test_every_window(mode, axis, dtype):
    x, dy = normal((3, 7, 9, 37), dtype), normal((3, 7, 9, 37), dtype, 1)
    tolerance = 1e-5 if dtype == np.float32 else 1e-12
    for size, beta in ((1, 0.75), (2, 0.5), (3, 1), (5, 0.75), (6, -0.4), (11, 1.3)):
        params, options = (size, 0.9, beta, 1.5), {"mode": mode, "axis": axis}
        wide = x.astype(np.float64)
        expected = references.lrn(wide, *params, **options)
        np.testing.assert_allclose(nl.lrn(x, *params, **options), expected, tolerance)
        expected = references.lrn(wide, *params, **options, dy=dy)
        got = nl.lrn.backward(dy, x, *params, **options)
        np.testing.assert_allclose(got, expected, tolerance, tolerance)


@every_type
def test_random_shapes_windows_and_layouts(dtype):
    rng = np.random.default_rng(0)
    for trial in range(120):
        within = rng.random() < 0.4
        shape = random_shape(rng, 4 if within else rng.integers(1, 6))
        size = int(rng.choice([1, 2, 3, 4, 5, 9, 50]))
        options = {
            "mode": "within" if within else "across",
            "axis": int(rng.integers(within, len(shape))) - len(shape) * (trial % 2),
            "pad_before": int(rng.integers(size)),
        }
        x, dy = (random_layout(rng, normal(shape, dtype, seed)) for seed in (trial, trial + 1))
        params = size, float(rng.choice([0, 1.125, 300])), float(rng.choice([0.75, 0.625, 0])), 2
        assert_matches_reference(x, dy, *params, **options)
        out = random_layout(rng, x)
        assert_same_bits(nl.lrn(x, *params, **options, out=out), nl.lrn(x, *params, **options))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 70, 2500), {}),
        ((30, 2500, 3), {"pad_before": 0}),
        ((900, 96), {}),
        ((20_001, 2), {}),
        ((2001, 7, 3), {"pad_before": 1}),
        ((40_001, 1), {}),
        ((1, 2, 90, 1300), {"mode": "within", "pad_before": 3}),
        ((1, 50, 60, 70), {"mode": "within", "axis": 3}),
    ],
)
def test_many_tiles_on_any_number_of_threads(shape, options):
    x, dy = normal(shape), normal(shape, seed=1)
    assert_matches_reference(x, dy, 5, 1, 0.75, 1, **options)
    assert_same_on_any_threads(
        lambda: (nl.lrn(x, alpha=1, **options), nl.lrn.backward(dy, x, alpha=1, **options))
    )


@every_type
@pytest.mark.usefixtures("kernels")
def test_few_channels_that_are_innermost(dtype):
    for channels, inner in (*((count, 1) for count in (*range(1, 10), 16, 31, 32)), (3, 2), (5, 6)):
        shape = 4500 // (channels * inner), channels, inner
        x, dy = normal(shape, dtype), normal(shape, dtype, 1)
        assert_matches_reference(x, dy, 4, 1.125, 0.75, 2)


def test_squares_out_of_range_in_few_channels():
    x, dy = normal((700, 3, 2)), normal((700, 3, 2), seed=1)
    x[::7, 1, 0] *= 1e25
    wide = x.astype(np.float64)
    np.testing.assert_allclose(nl.lrn(x, 3, 1), references.lrn(wide, 3, 1, 0.75, 1), 1e-5)
    expected = references.lrn(wide, 3, 1, 0.75, 1, dy=dy.astype(np.float64))
    np.testing.assert_allclose(nl.lrn.backward(dy, x, 3, 1), expected, 1e-5, 1e-6)


@every_window
@pytest.mark.parametrize("size", [3, 4])
def test_finite_differences(mode, axis, size):
    x, dy = normal((2, 5, 4, 6), np.float64), normal((2, 5, 4, 6), np.float64, 1)
    options = {"size": size, "alpha": 1.1, "mode": mode, "axis": axis}
    dx = nl.lrn.backward(dy, x, **options)
    references.assert_is_gradient(dx, lambda x: nl.lrn(x, **options), x, dy)


@float32_and_64
@pytest.mark.parametrize("mode", ["across", "within"])
@pytest.mark.parametrize("beta", [0.75, 0.5, 1, -1, 0.9375])
@pytest.mark.usefixtures("kernels")
def test_within_16_ulp(dtype, mode, beta):
    info = np.finfo(dtype)
    plain = normal((1, 20, 18, 35), dtype)
    # Beside 1, each square is just too small to count when it is added alone.
    skewed = np.full_like(plain, 0.7 * np.sqrt(info.eps))
    skewed[:, ::16, ::16, ::16] = 1
    for x, alpha, k in (
        (plain, 1e-4, 1),
        (skewed, 3, 0),
        (plain * np.sqrt(info.max) / 100, 1e-36, 0),
        (plain * np.sqrt(info.tiny) / 2**30, 2.0**100, 0),
    ):
        alpha = float(dtype(alpha))
        with np.errstate(over="ignore"):
            expected = references.lrn(references.wider(x), 16, alpha, beta, k, mode=mode)
        error = abs(nl.lrn(x, 16, alpha, beta, k, mode=mode) - expected)
        normal_result = (abs(expected) < info.max) & (abs(expected) > info.tiny)
        assert (error <= 16 * ulp(expected, dtype))[normal_result].all()


@every_window
@pytest.mark.parametrize("odd", [1e18, np.inf, np.nan])
@pytest.mark.usefixtures("kernels")
def test_one_odd_element_touches_only_its_windows(mode, axis, odd):
    x = normal((9, 9, 9, 40))
    spoiled, marker = x.copy(), np.zeros(x.shape)
    spoiled[4, 4, 4, 20], marker[4, 4, 4, 20] = odd, 1
    axes = [axis] if mode == "across" else [a for a in (1, 2, 3) if a != axis]
    options = {"size": 3, "alpha": 1, "mode": mode, "axis": axis}
    for call, reach in ((nl.lrn, 1), (lambda v, **o: nl.lrn.backward(x, v, **o), 2)):
        far = references.window_sums(marker, axes, reach, reach) == 0
        assert_same_bits(call(spoiled, **options)[far], call(x, **options)[far])


@pytest.mark.parametrize("beta", [0.75, 0.5, 0.3, -0.3])
@pytest.mark.usefixtures("kernels")
def test_zeros_infinities_and_squares_out_of_range(beta):
    x = np.array([0, 0, 0, 1e-30, 0, 0, 0, 1e30, 1, 0, 0, np.inf, 1, 0], np.float32)
    with np.errstate(all="ignore"):
        expected = references.lrn(x.astype(np.float64), 3, 3, np.float32(beta), 0, axis=0)
        expected = expected.astype(np.float32)
    np.testing.assert_allclose(nl.lrn(x, 3, 3, beta, 0, axis=0), expected, 1e-6)


def test_layout_out_and_odd_inputs():
    x = LAYOUTS["channels_last"](normal((4, 20, 30, 40)))
    y = nl.lrn(x, alpha=1)
    assert y.strides == x.strides
    assert peak_bytes(lambda: nl.lrn(x)) < 1.1 * x.nbytes
    assert_same_bits(nl.lrn.backward(2, x), nl.lrn.backward(np.full_like(x, 2), x))
    assert nl.lrn(x, alpha=1, out=x) is x
    assert_same_bits(x, y)
    assert nl.lrn(np.ones((2, 0, 3))).shape == (2, 0, 3)
    np.testing.assert_allclose(nl.lrn([[1, 2]], 2**40, 2**40, 1), [[1 / 6, 1 / 3]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"size": 0}, ValueError, "size is 0"),
        ({"size": 2.0}, TypeError, "size is 2.0"),
        ({"pad_before": 5}, ValueError, "pad_before is 5; expected 0 to 4"),
        ({"pad_before": -1}, ValueError, "pad_before is -1"),
        ({"alpha": -1}, ValueError, "alpha is -1"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"beta": np.inf}, ValueError, "beta is inf"),
        ({"axis": 4}, np.exceptions.AxisError, "axis 4"),
        ({"mode": "along"}, ValueError, "mode is 'along'"),
        ({"mode": "within", "axis": -4}, ValueError, "axis is -4, the batch"),
    ],
)
def test_bad_arguments(arguments, error, message):
    x, out = np.ones((1, 2, 3, 4)), np.full((1, 2, 3, 4), 7.0)
    with pytest.raises(error, match=f"^lrn: {message}"):
        nl.lrn(x, out=out, **arguments)
    with pytest.raises(error, match=f"^lrn.backward: {message}"):
        nl.lrn.backward(x, x, out=out, **arguments)
    assert (out == 7).all()


def test_within_needs_four_axes():
    with pytest.raises(ValueError, match="expected 4 axes"):
        nl.lrn(np.ones((2, 3, 4)), mode="within")


@float32_and_64
@pytest.mark.parametrize(("mode", "alpha"), [("across", 63), ("within", 256), ("within", 1000)])
@pytest.mark.usefixtures("kernels")
def test_a_normal_base_of_subnormal_squares(dtype, mode, alpha):
    info = np.finfo(dtype)
    # Each batch has its own size, and the last is as large as the sum of squares allows.
    sizes = [*np.sqrt(info.tiny) * np.linspace(2.1, 3, 20) / np.sqrt(alpha), np.sqrt(info.max) / 40]
    x = np.multiply.outer(sizes, np.ones((16, 16, 16))).astype(dtype)
    expected = references.lrn(references.wider(x), 16, alpha, 1, 0, mode=mode)
    assert (
        abs(nl.lrn(x, 16, alpha, 1, 0, mode=mode) - expected) <= 16 * ulp(expected, dtype)
    ).all()


@pytest.mark.parametrize("scale", [1e-12, 1e14])
@pytest.mark.usefixtures("kernels")
def test_the_gradient_far_from_1(scale):
    x = np.array([1, 2, 3], np.float32) * np.float32(scale)
    expected = references.lrn(x.astype(np.float64), 3, 1, 0.75, 0, axis=0, dy=1)
    np.testing.assert_allclose(nl.lrn.backward(1, x, 3, 1, 0.75, 0, axis=0), expected, 1e-5)
