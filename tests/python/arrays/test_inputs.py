"""What counts as an array, and the type of the result."""

import array
import fractions

import nonlin as nl
import numpy as np
import pytest
from accuracy import BFLOAT16, ulp
from arrays import activation_of, assert_same_bits, every_activation, every_type, normal


class HasArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, -2.0], np.float32)


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        ([[1, -2], [0.5, 3]], np.array([[1, -2], [0.5, 3]])),
        ((1, -2), np.array([1.0, -2.0])),
        (range(3), np.arange(3.0)),
        ([], np.zeros(0)),
        (np.array([True, False]), np.array([1.0, 0.0])),
        (np.array([1, -2], ">i2"), np.array([1.0, -2.0])),
        (np.array([2**64 - 1], np.uint64), np.array([2.0**64])),
        (array.array("f", [1, -2]), np.array([1, -2], np.float32)),
        (HasArray(), np.array([1, -2], np.float32)),
        (np.array([1.0, -2.0]).view(np.recarray), np.array([1.0, -2.0])),
    ],
)
def test_array_likes(given, clean):
    y = nl.gelu(given)
    assert type(y) is np.ndarray
    assert_same_bits(y, nl.gelu(clean))
    assert_same_bits(nl.gelu.backward(given, x=given), nl.gelu.backward(clean, x=clean))


def test_a_read_only_memory_map(tmp_path):
    x = normal(1000)
    x.tofile(tmp_path / "x")
    assert_same_bits(nl.gelu(np.memmap(tmp_path / "x", np.float32, "r")), nl.gelu(x))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (2.0, np.float64),
        (2, np.float64),
        (np.int8(2), np.float64),
        (np.float16(2), np.float16),
        (BFLOAT16(2), BFLOAT16),
        (np.array(2, np.float32), np.float32),
    ],
)
def test_a_scalar_gives_a_numpy_scalar(given, dtype):
    results = (nl.square(given), nl.square.backward(1, x=given))
    for result in (*results, *nl.square.double_backward(1, 2, x=given)):
        assert type(result) is dtype
        assert result == 4


def test_a_python_integer_of_any_length():
    assert nl.sqrt(10**40) == 1e20
    with pytest.raises(ValueError, match="sqrt: x is too large"):
        nl.sqrt(10**400)


@pytest.mark.parametrize(
    ("dy", "x", "result"),
    [
        (np.float16, np.float32, np.float32),
        (np.float64, np.float16, np.float64),
        (np.float32, np.float64, np.float64),
        (BFLOAT16, np.float32, np.float32),
        (np.float64, BFLOAT16, np.float64),
        (BFLOAT16, np.float16, np.float32),
        (np.int8, np.float32, np.float64),
    ],
)
def test_arrays_promote(dy, x, result):
    dy, x = normal(1500, dy), normal(1500, x, seed=1)
    expected = nl.gelu.backward(dy.astype(result), x=x.astype(result))
    assert_same_bits(nl.gelu.backward(dy, x=x), expected)


@every_type
def test_python_numbers_take_the_arrays_type(dtype):
    x = normal(100, dtype)
    assert_same_bits(nl.gelu.backward(0.1, x=x), nl.gelu.backward(np.full(100, 0.1, dtype), x=x))
    assert nl.gelu.backward(np.float64(0.1), x=x).dtype == np.float64


@every_activation
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_16_bit_types_round_once(case, dtype, kernels):
    x, dy = normal(3000, dtype), normal(3000, dtype, seed=1)
    activation = activation_of(case)
    wide = activation.backward(dy.astype(np.float32), x=x.astype(np.float32))
    with np.errstate(over="ignore", invalid="ignore"):
        expected = wide.astype(dtype).astype(np.float32)
    got = activation.backward(dy, x=x).astype(np.float32)
    if kernels == "cuda":
        # Its formulas for 16 bits are shorter, so a result close to a tie may go the other way.
        differs = np.isfinite(expected) & (got != expected)
        found, exact = got[differs], wide[differs]
        assert (abs(found - exact) <= ulp(exact, dtype) / 2 + abs(exact) * 2**-13).all()
        got[differs] = expected[differs]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "alpha", [np.float32(0.5), np.array(0.5), BFLOAT16(0.5), fractions.Fraction(1, 2)], ids=repr
)
def test_a_parameter_is_any_real_number(alpha):
    x = np.array([-4, 1], np.float32)
    assert_same_bits(nl.leaky_relu(x, alpha), np.array([-2, 1], np.float32))


def test_a_parameter_is_rounded_to_the_compute_type():
    assert nl.thresholded_relu(np.float32(0.1), threshold=0.1) == 0
    assert nl.thresholded_relu(float(np.float32(0.1)), threshold=0.1) > 0
    assert nl.relu6(np.float32(7), threshold=1e300) == 7


@every_activation
def test_gradients_multiply(case):
    activation = activation_of(case)
    x, dy, ddx = (normal((4, 30), np.float64, seed) for seed in range(3))
    first, second = activation.double_backward(1.0, 1.0, x=x)
    np.testing.assert_array_equal(activation.backward(dy[0], x=x), dy[0] * first)
    ddy, d2 = activation.double_backward(ddx[:, :1], dy, x=x)
    np.testing.assert_array_equal(ddy, ddx[:, :1] * first)
    np.testing.assert_array_equal(d2, ddx[:, :1] * dy * second)


def test_x_is_used_when_both_are_given():
    x = np.array([20.0], np.float32)
    assert nl.tanh.backward(np.ones_like(x), x=x, y=nl.tanh(x)) > 0
    assert nl.tanh.backward(1.0, x=x, y=nl.tanh(x)) > 0
    assert nl.tanh.backward(1.0, y=nl.tanh(x)) == 0


def test_a_constant_derivative_needs_nothing():
    dy = normal((2, 3))
    assert_same_bits(nl.identity.backward(dy), dy)
    assert_same_bits(nl.axpb.backward(dy, a=-2, b=1), -2 * dy)
    assert_same_bits(nl.round.backward(dy.tolist()), np.zeros((2, 3)))
    assert_same_bits(nl.identity.backward(dy[0], y=dy), dy[[0, 0]])
    ddy, d2 = nl.axpb.double_backward(dy[0], dy, a=3)
    assert_same_bits(ddy, 3 * dy[[0, 0]])
    assert_same_bits(d2, np.zeros_like(dy))
