"""NaN, infinities, zeros, poles and flat parts."""

import nonlin as nl
import numpy as np
import pytest
from accuracy import assert_accurate, exact, formulas, rounded_args
from arithmetic import mp
from arrays import activation_of, assert_same_bits, derivative, every_case, every_type
from folding import looped
from records import DEFAULT_CASES

pytestmark = pytest.mark.usefixtures("kernels")
INF, NAN = np.inf, np.nan


def floats(array):
    return np.asarray(array, np.float64)


@every_case
@every_type
def test_nan_passes_through(case, dtype):
    x = np.full(17, NAN, dtype)
    activation, record = activation_of(case), case.record
    power_of_zero = 0 in (case.params.get("p"), case.params.get("factor"))
    for order in range(3):
        passes = not (record.reads_nothing(*case.args) if order else power_of_zero)
        got = floats(derivative(activation, order, case.params, x=x))
        assert (np.isnan(got) == passes).all()
        if order and record.saves == "y":
            assert np.isnan(floats(derivative(activation, order, case.params, y=x))).all()


@every_case
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_infinities_give_the_limits(case, dtype):
    x = np.array([-INF, INF], dtype)
    # Even the logarithm of this is past the largest float64, and it is an even integer.
    beyond = mp.ldexp(1, 10**310)
    args = rounded_args(case, dtype)
    is_power = case.record.name in ("pow", "axpb")
    for order, formula in enumerate(formulas(case)):
        got = derivative(activation_of(case), order, case.params, x=x)
        if case.record.periodic:
            assert np.isnan(got).all()
        elif case.record.name in ("ceil", "floor", "round"):
            np.testing.assert_array_equal(got, 0 if order else x)
        else:
            expected = exact(formula, [-beyond, beyond], args)
            # A real power of -infinity is C's, and has its own test.
            keep = ~np.isnan(expected) if is_power else slice(None)
            assert_accurate(case, order, x[keep], got[keep], expected[keep])


@every_type
@looped("case", [c for c in DEFAULT_CASES if c.record.flat_at is not None])
def test_flat_parts_select(case, dtype):
    activation = activation_of(case)
    dy = np.array([INF, -INF, NAN], dtype)
    x = np.full(3, case.record.flat_at, dtype)
    for saved in [{"x": x}] + [{"y": activation(x)}] * (case.record.saves == "y"):
        for result in (
            activation.backward(dy, **saved),
            *activation.double_backward(dy, dy, **saved),
        ):
            np.testing.assert_array_equal(floats(result), 0)


@pytest.mark.parametrize(
    "activation",
    [
        nl.leaky_relu.with_params(alpha=0),
        nl.elu.with_params(alpha=0),
        nl.hard_sigmoid.with_params(slope=0),
        nl.stanh.with_params(scale_a=0),
        nl.pow.with_params(factor=0),
        nl.axpb.with_params(a=0),
        nl.axpb.with_params(a=0, p=3, b=1),
    ],
    ids=repr,
)
def test_a_parameter_of_zero_makes_a_flat_part(activation):
    assert activation.backward(INF, x=-1.0) == 0
    assert activation.double_backward(NAN, INF, x=-1.0) == (0, 0)


def test_straight_parts_select_in_the_second_order():
    for activation in (nl.relu, nl.leaky_relu, nl.elu, nl.selu, nl.hard_swish, nl.abs, nl.identity):
        assert activation.double_backward(INF, NAN, x=4.0) == (INF, 0)


def test_a_curve_passes_a_nan_gradient_even_where_its_slope_is_zero():
    for activation, x in ((nl.square, 0.0), (nl.gelu, -100.0), (nl.elu, -1e3), (nl.tanh, 1e3)):
        assert np.isnan(activation.backward(NAN, x=x))


@every_type
@pytest.mark.parametrize(
    ("activation", "x", "expected"),
    [
        (nl.log, 0, (-INF, INF, -INF)),
        (nl.log, -0.0, (-INF, INF, -INF)),
        (nl.sqrt, 0, (0, INF, -INF)),
        (nl.sqrt, -0.0, (0, INF, -INF)),
        (nl.rsqrt, 0, (INF, -INF, INF)),
        (nl.reciprocal, 0, (INF, -INF, INF)),
        (nl.reciprocal, -0.0, (-INF, -INF, -INF)),
        (nl.acos, 1, (0, -INF, -INF)),
    ],
)
def test_poles(activation, x, expected, dtype):
    got = [float(derivative(activation, order, {}, x=dtype(x))) for order in range(3)]
    assert got == list(expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "p", [2, 3, 0.5, -1, -0.5, -2, -3, 4, 5, 1.5, 2.5, 0.25, 2.0**-60, 2.0**80]
)
def test_pow_has_the_special_cases_of_c(p, dtype):
    x = np.array([0.0, -0.0, 1, -1, INF, -INF], dtype)
    with np.errstate(all="ignore"):
        # With an array of exponents NumPy takes no shortcut through sqrt.
        expected = np.power(x, np.full(6, p, dtype))
        slopes = dtype(p) * np.power(x, np.full(6, p - 1, dtype))
    got = nl.pow(x, p)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))
    if 0.1 < abs(p) < 10:
        np.testing.assert_array_equal(nl.pow.backward(1.0, x=x, factor=p), slopes)


@every_type
def test_odd_functions_keep_the_sign_of_zero(dtype):
    zeros = np.array([0.0, -0.0], dtype)
    names = "identity tanh stanh softsign tanh_shrink sin asin atan sqrt ceil floor round"
    for name in names.split():
        assert_same_bits(nl.ACTIVATIONS[name](zeros), zeros)


@every_type
def test_gates_are_wide_open_far_out(dtype):
    x = np.array([50, 123.5, 6e4], dtype)
    for activation in (nl.gelu, nl.gelu_tanh, nl.swish, nl.mish, nl.hard_swish, nl.softplus):
        assert_same_bits(activation(x), x)
        assert_same_bits(activation.backward(1.0, x=x), np.ones_like(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_fitted_curves_end_exactly_on_their_asymptotes(kernels, dtype):
    x = np.arange(22, 86, dtype=dtype)
    np.testing.assert_array_equal(nl.erf(np.r_[x / 3, -x / 3]), [1] * 64 + [-1] * 64)
    np.testing.assert_array_equal(nl.tanh_shrink(np.r_[x, -x]), np.r_[x - 1, 1 - x])
    np.testing.assert_array_equal(nl.tanh_shrink.backward(1.0, x=x), 1)
    assert nl.erf(np.linspace(3, 7, 100_000, dtype=dtype)).max() == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_pole_beside_a_derivative_that_has_only_overflowed(kernels, dtype):
    least = np.finfo(dtype).smallest_subnormal
    for activation in (nl.log, nl.logit):
        for x, expected in (([0, 0.5], np.inf), ([least, 0], 2**20), ([0, least], np.inf)):
            dx = activation.backward(least * 2**20, x=np.tile(x, 64).astype(dtype))
            np.testing.assert_array_equal(dx[::2], expected)


def test_a_clamps_ends_are_taken_in_the_type_of_y():
    y = nl.relu6(np.array([0.05, 1], np.float16), 0.1)  # The end rounds to below 0.1.
    dx = nl.relu6.backward(np.ones(2), y=y, threshold=0.1)
    assert_same_bits(dx, np.array([1.0, 0.0]))


def test_an_infinite_input_has_not_reached_an_infinite_threshold():
    assert nl.relu6.backward(1.0, y=INF, threshold=INF) == 1
    assert nl.relu.backward(1.0, y=INF) == 1
    assert nl.soft_relu.backward(1.0, y=INF, threshold=INF) == 1


@every_type
def test_tanh_rises_to_one_and_no_further(dtype):
    y = floats(nl.tanh(np.linspace(3, 40, 20_000).astype(dtype)))
    assert y.max() == y[-1] == 1


@pytest.mark.parametrize("gated", [nl.gelu, nl.gelu_tanh, nl.swish])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gate_keeps_the_sign_of_zero(kernels, gated, dtype):
    assert np.signbit(gated(np.array([0.0, -0.0], dtype))).tolist() == [False, True]
