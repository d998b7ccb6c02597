"""Inputs that the plain formulas, or other libraries, get wrong. The values are mpmath's."""

import nonlin as nl
import numpy as np
import pytest
from arithmetic import mp
from arrays import derivative

INF, NAN = np.inf, np.nan
CASES = {
    "a tail lost to 1 + erf": [
        (nl.gelu, 0, [-5.5, -7, -10], [-1.0444259e-7, -8.9586878e-12, -7.6198530e-23])
    ],
    "a subnormal on the way": [(nl.swish, 0, -90, -7.3746114e-38)],
    "sigmoid by way of tanh": [(nl.sigmoid, 0, -18, 1.5229980e-8)],
    "cancellation near 0": [
        (nl.tanh_shrink, 0, 2**-12, 4.8506383e-12),
        (nl.elu, 0, -(2**-30), -9.3132257e-10),
        (nl.sigmoid, 2, 2**-30, -1.1641532e-10),
    ],
    "overflow, and no log1p": [
        (nl.softplus, 0, [100, -30], [100, 9.3576230e-14]),
        (nl.logsigmoid, 0, 30, -9.3576230e-14),
    ],
    "a derivative from a saturated output": [
        (nl.tanh, 1, 20, 1.6993417e-17),
        (nl.sigmoid, 1, 40, 4.2483543e-18),
        (nl.softplus, 2, [40, -40], 4.2483543e-18),
    ],
    "overflow inside a derivative": [
        (nl.atan, 2, 2**33, -3.1554436e-30),
        (nl.swish, 1, 2e7, 1),
        (nl.elu, 1, 100, 1),
    ],
    "a root of what has underflowed": [
        (nl.sqrt_softplus, 0, -110, 1.2995814e-24),
        (nl.sqrt_softplus, 1, -110, 6.4979071e-25),
    ],
    "a derivative from y + 1": [(nl.expm1, 1, -40, 4.2483543e-18)],
    "cancellation near one half": [(nl.logit, 0, 0.5 - 2**-25, -1.1920929e-7)],
    "a bounded function that leaves its range": [(nl.erf, 0, 3.9004288, 0.99999994)],
    "celu written with min and max": [
        (nl.celu.with_params(alpha=-0.5), 0, -0.5, -0.8591409),
        (nl.celu.with_params(alpha=-0.5), 1, -0.5, 2.7182817),
    ],
    "a pole at both zeros": [
        (nl.log1mexp, 0, [0.0, -0.0], -INF),
        (nl.log1mexp, 1, [0.0, -0.0], INF),
    ],
    "near a pole": [(nl.asin, 1, 1 - 2**-20, 724.07752)],
    "a huge argument": [(nl.sin, 0, 2.0**100, -0.87218361)],
    "infinity times a mask": [
        (nl.gelu, 0, INF, INF),
        (nl.swish, 0, -INF, 0),
        (nl.logsigmoid, 1, -INF, 1),
    ],
    "NaN swallowed by a comparison": [
        (activation, 0, [NAN] * 17, NAN) for activation in (nl.relu, nl.hard_shrink, nl.softshrink)
    ],
    "the side told from the output's sign": [
        (nl.elu.with_params(alpha=-2), 1, -1, -0.73575888),
        (nl.leaky_relu.with_params(alpha=-2), 1, -1, -2),
    ],
    "leaky_relu as a max": [(nl.leaky_relu.with_params(alpha=3), 0, [-1, 1], [-3, 1])],
    "0 * inf in a power": [
        (nl.pow.with_params(factor=0), 1, 0, 0),
        (nl.pow.with_params(factor=1), 2, 0, 0),
    ],
}

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("kind", CASES)
def test_in_float32(kind):
    for activation, order, x, expected in CASES[kind]:
        got = derivative(activation, order, {}, x=np.array(x, np.float32))
        np.testing.assert_allclose(got, expected, rtol=4 * 2.0**-23)


def test_the_square_is_not_rounded_before_exp():
    np.testing.assert_allclose(nl.gelu(-30.0), -1.4720141781444561e-196, rtol=4 * 2.0**-52)


def test_the_double_that_is_nearest_to_a_zero_of_cos():
    x = 6381956970095103 * 2.0**797
    np.testing.assert_allclose(nl.cos(x), float(mp.cos(x)), rtol=4 * 2.0**-52)


def test_a_clamp_on_x_is_not_tested_on_y():
    x, soft_relu = np.float32(-5), nl.soft_relu.with_params(threshold=3)
    assert soft_relu.backward(1.0, x=x) == 0
    assert soft_relu.backward(1.0, y=soft_relu(x)) == 0


def test_the_vector_body_and_the_tail_agree():
    results = [nl.softplus(np.full(n, -1.1, np.float32)) for n in range(1, 131)]
    assert np.unique(np.concatenate(results)).tolist() == [pytest.approx(0.28733533, rel=5e-7)]


def float32(values):
    return np.array(values, np.float32)


LAYER_CASES = {
    "coercion mistaken for one axis": (
        lambda: nl.softmax(float32([[[0, 1], [2, 3]]]), axis=1, coerce=True).ravel(),
        [0.032058603, 0.087144319, 0.23688282, 0.64391426],
    ),
    "the top log-probability rounded to 0": (
        lambda: nl.log_softmax(float32([20, 0])),
        [-2.0611536e-9, -20],
    ),
    "a sum kept in 16 bits": (lambda: nl.softmax(np.zeros(4096, np.float16)), 2.0**-12),
    "the maximum added back too early": (
        lambda: nl.cross_entropy(float32([[1e8, 1e8]]), [1]),
        0.6931472,
    ),
    "0 * inf in a loss": (lambda: nl.cross_entropy(float32([[-INF, 0]]), [[0.0, 1.0]]), 0),
    "an even window": (
        lambda: nl.lrn(float32([1, 2, 3, 4]), 2, alpha=2, beta=1, axis=0),
        [1 / 6, 1 / 7, 3 / 26, 4 / 17],
    ),
    "an even window, the other way": (
        lambda: nl.lrn(float32([1, 2, 3, 4]), 2, alpha=2, beta=1, axis=0, pad_before=1),
        [1 / 2, 1 / 3, 3 / 14, 2 / 13],
    ),
    "a window wider than the axis": (
        lambda: nl.lrn(float32([1, 2]), 7, alpha=7, beta=1, axis=0),
        [1 / 6, 1 / 3],
    ),
    "a running sum that cancels": (
        lambda: nl.lrn(float32([1e5, 1, 1, 1, 1, 1]), 3, alpha=3, beta=1, axis=0),
        [1e-5, 1e-10, 1 / 4, 1 / 4, 1 / 4, 1 / 3],
    ),
}


@pytest.mark.parametrize("kind", LAYER_CASES)
def test_layers(kind):
    call, expected = LAYER_CASES[kind]
    np.testing.assert_allclose(call(), expected, rtol=4 * 2.0**-23)
