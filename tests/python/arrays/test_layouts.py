"""An element's bits depend on its value alone."""

import ml_dtypes
import nonlin as nl
import numpy as np
import pytest
from arrays import (
    LAYOUTS,
    activation_of,
    assert_same_bits,
    derivative,
    every_activation,
    every_case,
    every_layout,
    every_type,
    native,
    normal,
)
from folding import shared


@every_case
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_position_and_neighbours_do_not_matter(case, dtype, kernels):
    def derivative_at(order, x):
        found = derivative(activation, order, case.params, x=x)
        # A GPU's arithmetic does not keep a NaN's payload.
        return np.where(np.isnan(found), dtype(np.nan), found) if kernels == "cuda" else found

    marked_nan = (np.array([np.nan], dtype).view(f"u{dtype().itemsize}") + 0x155).view(dtype)[0]
    odd = [marked_nan, -marked_nan, np.inf, -np.inf, 1e30, -1e30, -9, -25, 0, -0.0, 1e-41]
    values = np.concatenate([normal(20, dtype), np.array(odd, dtype)])
    activation = activation_of(case)
    for order in range(3):
        among_equals = derivative_at(order, values.repeat(128))
        expected = among_equals[::128]
        assert_same_bits(among_equals, expected.repeat(128))
        # 31 values, so each meets every lane.
        mixed = derivative_at(order, np.tile(values, 65))
        assert_same_bits(mixed, np.tile(expected, 65))


@shared
def sorted_and_beside_nan(dtype):
    limits = np.finfo(dtype)
    every_scale = np.geomspace(float(limits.smallest_subnormal), float(limits.max) / 2, 2048)
    magnitudes = np.sort(np.concatenate([every_scale, np.linspace(0, 128, 2048)])).astype(dtype)
    x = np.concatenate([-magnitudes, magnitudes]).repeat(8)
    beside_nan = x.copy()
    beside_nan[1::2] = np.nan
    return x, beside_nan


def assert_the_guards_change_no_bit(activation, params, dtype):
    """Sorted inputs may go without the tails' guards. Beside a NaN none does."""
    x, beside_nan = sorted_and_beside_nan(dtype)
    for order in range(2):
        guarded = derivative(activation, order, params, x=beside_nan)[::2]
        assert_same_bits(derivative(activation, order, params, x=x)[::2], guarded)


@every_case
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.usefixtures("kernels")
def test_moderate_inputs_get_the_same_bits_as_any(case, dtype):
    assert_the_guards_change_no_bit(activation_of(case), case.params, dtype)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [("elu", "alpha"), ("swish", "beta"), ("softplus", "beta"), ("stanh", "scale_a"),
     ("stanh", "scale_b"), ("soft_relu", "threshold"), ("pow", "factor")],
)  # fmt: skip
@pytest.mark.usefixtures("kernels")
def test_moderate_parameters_get_the_same_bits_as_any(name, parameter):
    for exponent in (-60, -40, -31, -30, 30, 31, 40, 60):
        for mantissa in (0.75, 1.49):
            params = {parameter: mantissa * 2.0**exponent}
            assert_the_guards_change_no_bit(nl.ACTIVATIONS[name], params, np.float32)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_result_is_the_rounded_one_of_float32(dtype):
    """Whether it is computed or looked up, for every value."""
    x = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16).view(dtype)
    dy, value = normal(x.shape, dtype), normal(x.shape, dtype, seed=1)

    def results(x, dy, value):
        for activation in nl.ACTIVATIONS.values():
            yield activation(x)
            yield activation.backward(dy, x=x)
        for name in ("swish", "gelu", "gelu_tanh", "sigmoid"):
            yield nl.gated(x, value, name)
            yield from nl.gated.backward(dy, x, value, name)

    with np.errstate(all="ignore"):
        wide = results(*(array.astype(np.float32) for array in (x, dy, value)))
        for got, expected in zip(results(x, dy, value), wide, strict=True):
            is_number = ~np.isnan(expected)
            assert np.isnan(got[~is_number]).all()
            assert_same_bits(got[is_number], expected[is_number].astype(dtype))


@every_activation
@every_type
def test_every_layout_in_and_out_and_in_place(case, dtype):
    activation = activation_of(case)
    x, dy = normal((3, 5, 23), dtype), normal((3, 5, 23), dtype, seed=1)
    y, dx = activation(x), activation.backward(dy, x=x)
    second = activation.double_backward(dy, x, x=x)
    for layout in LAYOUTS.values():
        assert_same_bits(activation(layout(x)), y)
        assert_same_bits(activation(x, out=layout(dy)), y)
        assert_same_bits(activation.backward(layout(dy), x=x), dx)
        assert_same_bits(activation.double_backward(layout(dy), x, x=layout(x)), second)
        x_too, dy_too = layout(x), layout(dy)
        assert_same_bits(activation.backward(dy_too, x=x_too, out=dy_too), dx)
        assert_same_bits(activation(x_too, out=x_too), y)
        x_too = layout(x)
        assert_same_bits(activation.backward(dy, x=x_too, out=x_too), dx)


@every_type
@every_layout
@pytest.mark.parametrize("shape", [(2, 3, 1100), (7, 257, 64), (40_001, 2), (1, 70_001)])
def test_large_arrays_on_any_number_of_threads(shape, layout, dtype):
    x, dy = normal(shape, dtype), normal(shape, dtype, seed=1)
    nl.set_num_threads(1)
    expected = nl.gelu.backward(dy, x=x)
    for threads in (1, 2, 3, 7):
        nl.set_num_threads(threads)
        assert_same_bits(nl.gelu.backward(layout(dy), x=layout(x)), expected)
        assert_same_bits(nl.gelu.backward(dy, x=x, out=layout(x)), expected)


@pytest.mark.usefixtures("kernels")
def test_results_that_bypass_the_cache():
    period = normal(1001)
    x, expected = np.tile(period, 5001), np.tile(nl.tanh(period), 5001)
    assert_same_bits(nl.tanh(x), expected)
    assert_same_bits(nl.tanh(x[3:], out=np.empty_like(x)[1:-2]), expected[3:])


def test_random_views_and_broadcasts():
    rng = np.random.default_rng(0)

    def random_view(shape):
        steps = rng.choice([1, 1, 2, -1, -3], len(shape))
        order = rng.permutation(len(shape))
        base = rng.normal(size=(np.array(shape, int) * abs(steps))[order])
        base = np.asarray(base, rng.choice([np.float16, np.float32, np.float64]))
        return base.transpose(np.argsort(order))[(..., *(slice(None, None, s) for s in steps))]

    for _ in range(300):
        shape = rng.choice([1, 2, 3, 5, 17], rng.integers(1, 5))
        shape[rng.integers(len(shape))] = rng.choice([1, 4, 70, 300])
        x = random_view(shape)
        dy = random_view(np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(3) :])
        dtype = np.promote_types(x.dtype, dy.dtype)
        expected = 2 * x.astype(np.float64) * dy
        got = nl.square.backward(dy, x=x)
        assert got.dtype == dtype
        np.testing.assert_allclose(got, expected, rtol=np.finfo(dtype).eps, atol=1e-7)


@pytest.mark.parametrize("name", ["contiguous", "fortran", "channels_last"])
def test_a_dense_input_gives_a_result_in_its_order(name):
    x = LAYOUTS[name](normal((2, 3, 4, 5)))
    assert nl.gelu(x).strides == x.strides
    assert nl.gelu.backward(native(x), x=x).strides == x.strides
    assert nl.gelu(x, out=None).flags.owndata


def test_zero_strides():
    row = normal(5)
    y = nl.gelu(np.broadcast_to(row, (300, 5)))
    assert y.flags.c_contiguous
    assert_same_bits(y, np.tile(nl.gelu(row), (300, 1)))


@pytest.mark.parametrize("shape", [(0,), (3, 0, 2), (0, 300), (1,) * 32])
def test_empty_and_high_rank(shape):
    x = np.ones(shape, np.float32)
    assert_same_bits(nl.relu(x), x)
    assert_same_bits(nl.relu.backward(1.0, y=x, out=x.copy()), x)


@pytest.mark.heavy
def test_more_than_2_to_the_31_elements():
    # A broadcast input keeps this to the 4 GiB of the result.
    x = np.broadcast_to(np.arange(-512, 512, dtype=np.float16), (2**21 + 1, 1024))
    y = nl.relu(x)
    assert y.size > 2**31
    for row in (0, 2**20, 2**21 - 1, 2**21):
        assert_same_bits(y[row], np.maximum(x[row], 0))
