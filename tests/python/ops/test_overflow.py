"""A gradient times a derivative that is too large for the type by itself."""

import nonlin as nl
import numpy as np
import pytest
from accuracy import ULP_BOUNDS, ulp
from arithmetic import Exact, mp, to_longdouble
from records import RECORDS

pytestmark = pytest.mark.usefixtures("kernels")
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def inputs(kind, dtype):
    info = np.finfo(dtype)
    fractions = np.random.default_rng(0).uniform(0.3, 1, 60)
    if kind == "tiny":
        return np.exp2(fractions * (info.minexp - info.nmant)).astype(dtype)
    if kind == "huge":
        return np.concatenate([np.exp2(fractions * info.maxexp), [0.7 * info.max]]).astype(dtype)
    return (2 * fractions * np.log(float(info.max))).astype(dtype)


CASES = [
    ("log", {}, "tiny"),
    ("sqrt", {}, "tiny"),
    ("rsqrt", {}, "tiny"),
    ("reciprocal", {}, "tiny"),
    ("pow", {"factor": -2.5}, "tiny"),
    ("pow", {"factor": 0.5}, "tiny"),
    ("pow", {"factor": 3}, "huge"),
    ("pow", {"factor": 4.5}, "huge"),
    ("axpb", {"a": 8, "p": 2, "b": 1}, "huge"),
    ("square", {}, "huge"),
    ("exp", {}, "past the end of exp"),
]


def exact_products(formula, args, x, *gradients):
    def product(at, *factors):
        derivative = formula(Exact, mp.mpf(float(at)), *map(mp.mpf, args))
        return to_longdouble(mp.fprod([derivative, *map(float, factors)]))

    return np.array([product(*row) for row in zip(x, *gradients, strict=True)])


def assert_within(bound, got, expected):
    info = np.finfo(got.dtype)
    is_normal = (abs(expected) < 0.99 * info.max) & (abs(expected) >= info.tiny)
    assert is_normal.any()
    assert np.all((abs(got - expected) <= bound * ulp(expected, got.dtype))[is_normal])
    assert np.isinf(got[abs(expected) / 1.01 > info.max]).all()


@both_types
@pytest.mark.parametrize(("name", "params", "kind"), CASES, ids=str)
def test_a_finite_product_is_right(name, params, kind, dtype):
    x, activation = inputs(kind, dtype), nl.ACTIVATIONS[name]
    (record,) = [record for record in RECORDS if record.name == name]
    small = np.full_like(x, 1.3 * np.finfo(dtype).tiny)
    dx = activation.backward(small, x=x, **params)
    assert_within(ULP_BOUNDS[1] + 1, dx, exact_products(record.first, params.values(), x, small))

    ddx = np.full_like(x, 3)
    d2 = activation.double_backward(ddx, small, x=x, **params)[1]
    expected = exact_products(record.second, params.values(), x, small, ddx)
    assert_within(ULP_BOUNDS[2] + 2, d2, expected)


@both_types
@pytest.mark.parametrize(("name", "params", "kind"), CASES, ids=str)
def test_a_gradient_of_zero_gives_zero(name, params, kind, dtype):
    x, activation = inputs(kind, dtype), nl.ACTIVATIONS[name]
    assert not activation.backward(0.0, x=x, **params).any()
    assert not np.any(activation.double_backward(0.0, 1.0, x=x, **params))


def test_the_logarithm_of_a_subnormal_probability():
    dx = nl.log.backward(np.float32([1e-20, 0]), x=np.float32([1e-40, 1e-40]))
    np.testing.assert_allclose(dx, [1.0000054e20, 0], rtol=1e-6)


def test_at_a_pole_the_product_is_that_of_infinity():
    dx = nl.log.backward([1e-300, -1, 0], x=[0.0, 0.0, 0.0])
    np.testing.assert_array_equal(dx, [np.inf, -np.inf, np.nan])


def test_from_y():
    y, dy = np.float32([2.0**100]), np.float32([2.0**-120])
    assert nl.reciprocal.backward(dy, y=y) == -(2.0**80)
    assert nl.rsqrt.backward(dy, y=y / 2**40) == -(2.0**59)


def test_the_two_gradients_of_a_double_backward_do_not_leave_the_range_first():
    large, x = np.float32([2.0**100]), np.float32([2.0**50])
    assert nl.log.double_backward(large, large, x=x)[1] == -(2.0**100)
    assert nl.log.double_backward(1 / large, 1 / large, x=1 / x)[1] == -(2.0**-100)
