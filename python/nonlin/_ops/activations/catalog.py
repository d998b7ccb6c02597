"""The activations. Each function here checks its rounded parameters and picks a kernel.

The package exports every public name of this module, so the imports have private ones.
"""

import builtins as _builtins
from typing import Literal as _Literal

from nonlin._ops.activations.activation import declare as _declare
from nonlin._ops.activations.declaration import Bound as _Bound
from nonlin._ops.elementwise import Recipe as _Recipe


def _not_negative(threshold: float) -> float:
    if threshold < 0:
        raise ValueError(f"threshold is {threshold:g}; expected 0 or more")
    return threshold


def _power(exponent: float) -> _Recipe:
    if exponent == 0:
        return _Recipe("constant", 1.0, slope=0.0)
    if exponent == 1:
        return _Recipe("leaky_relu", 1.0)  # Unlike identity's, its derivatives pass a NaN on.
    struct = {2: "square", 3: "cube", 0.5: "pow_half", -1: "reciprocal"}.get(exponent)
    return _Recipe(struct) if struct else _Recipe("pow", 1.0, exponent)


@_declare(saves=None)
def identity() -> _Recipe:
    """A copy of x."""
    return _Recipe("identity", slope=1.0)


@_declare(saves="x")
def axpb(a: float = 1.0, p: float = 1.0, b: float = 0.0) -> _Recipe:
    """a * x^p + b. With p = 1 the backward needs no x."""
    if p == 0:
        return _Recipe("constant", a + b, slope=0.0)
    if p == 1:
        return _Recipe("affine", a, b, slope=a)
    if p == 2 and 1e-30 < _builtins.abs(a) < 1e30 and _builtins.abs(b) < 1e30:
        return _Recipe("quadratic", a, b)
    if b == 0:
        return _power(p) if a == 1 else _Recipe("pow", a, p)
    return _Recipe("axpb", a, p, b)


@_declare(saves="y")
def relu() -> _Recipe:
    """max(x, 0)."""
    return _Recipe("relu")


@_declare(saves="y")
def relu6(threshold: _Bound = 6.0) -> _Recipe:
    """clip(x, 0, threshold), with threshold >= 0."""
    return _Recipe("relu6", _not_negative(threshold))


@_declare(saves="x")
def brelu(t_min: _Bound = 0.0, t_max: _Bound = 24.0) -> _Recipe:
    """clip(x, t_min, t_max), with t_min <= t_max."""
    if t_min > t_max:
        raise ValueError(f"t_min is {t_min} and t_max is {t_max}; expected t_min <= t_max")
    return _Recipe("brelu", t_min, t_max)


@_declare(saves="x")
def leaky_relu(alpha: float = 0.01) -> _Recipe:
    """x if x >= 0, else alpha * x."""
    return _Recipe("leaky_relu", alpha)


@_declare(saves="x")
def thresholded_relu(threshold: _Bound = 1.0) -> _Recipe:
    """x if x > threshold, else 0."""
    return _Recipe("thresholded_relu", threshold)


@_declare(saves="x")
def elu(alpha: float = 1.0) -> _Recipe:
    """x if x > 0, else alpha * (exp(x) - 1)."""
    return _Recipe("elu", alpha) if alpha else _Recipe("relu")


@_declare(saves="x")
def selu() -> _Recipe:
    """1.0507009873554804934 * elu(x, 1.6732632423543772848)."""
    return _Recipe("selu")


@_declare(saves="x")
def celu(alpha: float = 1.0) -> _Recipe:
    """x if x > 0, else alpha * (exp(x / alpha) - 1), with alpha other than 0."""
    if alpha == 0:
        raise ValueError("alpha is 0 in the compute type; expected any other number")
    return _Recipe("elu" if alpha == 1 else "celu", alpha)


@_declare(saves="x")
def squared_relu() -> _Recipe:
    """max(x, 0)^2."""
    return _Recipe("squared_relu")


@_declare(saves="x")
def gelu() -> _Recipe:
    """x * Phi(x), where Phi is the standard normal distribution function."""
    return _Recipe("gelu")


@_declare(saves="x")
def gelu_tanh() -> _Recipe:
    """x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))."""
    return _Recipe("gelu_tanh")


@_declare(saves="x")
def swish(beta: float = 1.0) -> _Recipe:
    """x * sigmoid(beta * x). `silu` is the same object."""
    return _Recipe("silu") if beta == 1 else _Recipe("swish", beta)


silu = swish


@_declare(saves="x")
def mish() -> _Recipe:
    """x * tanh(softplus(x))."""
    return _Recipe("mish")


@_declare(saves="x")
def hard_swish() -> _Recipe:
    """x * clip(x + 3, 0, 6) / 6."""
    return _Recipe("hard_swish")


@_declare(saves="y", saturates=True)
def sigmoid() -> _Recipe:
    """1 / (1 + exp(-x))."""
    return _Recipe("sigmoid")


@_declare(saves="x")
def logsigmoid() -> _Recipe:
    """log(sigmoid(x))."""
    return _Recipe("logsigmoid")


@_declare(saves="y", saturates=True)
def hard_sigmoid(slope: float = 0.2, offset: float = 0.5) -> _Recipe:
    """clip(slope * x + offset, 0, 1)."""
    return _Recipe("hard_sigmoid", slope, offset)


@_declare(saves="y", saturates=True)
def tanh() -> _Recipe:
    """The hyperbolic tangent."""
    return _Recipe("tanh")


@_declare(saves="x")
def stanh(scale_a: float = 2 / 3, scale_b: float = 1.7159) -> _Recipe:
    """scale_b * tanh(scale_a * x)."""
    return _Recipe("stanh", scale_a, scale_b)


@_declare(saves="x")
def softsign() -> _Recipe:
    """x / (1 + abs(x))."""
    return _Recipe("softsign")


@_declare(saves="x")
def softplus(beta: float = 1.0) -> _Recipe:
    """log(1 + exp(beta * x)) / beta, with beta > 0."""
    if beta <= 0:
        raise ValueError(f"beta is {beta:g} in the compute type; expected more than 0")
    return _Recipe("unit_softplus") if beta == 1 else _Recipe("softplus", beta)


@_declare(saves="x")
def sqrt_softplus() -> _Recipe:
    """sqrt(softplus(x)), also where softplus(x) alone would underflow."""
    return _Recipe("sqrt_softplus")


@_declare(saves="y", saturates=True)
def soft_relu(threshold: _Bound = 40.0) -> _Recipe:
    """softplus(clip(x, -threshold, threshold)), with threshold >= 0."""
    return _Recipe("soft_relu", _not_negative(threshold))


@_declare(saves="x")
def tanh_shrink() -> _Recipe:
    """x - tanh(x)."""
    return _Recipe("tanh_shrink")


@_declare(saves="x")
def hard_shrink(threshold: _Bound = 0.5) -> _Recipe:
    """x if abs(x) > threshold, else 0, with threshold >= 0."""
    return _Recipe("hard_shrink", _not_negative(threshold))


@_declare(saves="x")
def softshrink(threshold: _Bound = 0.5) -> _Recipe:
    """sign(x) * max(abs(x) - threshold, 0), with threshold >= 0."""
    return _Recipe("softshrink", _not_negative(threshold))


@_declare(saves="y", saturates=True)
def exp() -> _Recipe:
    """e^x."""
    return _Recipe("exp")


@_declare(saves="y")
def sqrt() -> _Recipe:
    """The square root."""
    return _Recipe("sqrt")


@_declare(saves="y")
def rsqrt() -> _Recipe:
    """1 / sqrt(x)."""
    return _Recipe("rsqrt")


@_declare(saves="y")
def reciprocal() -> _Recipe:
    """1 / x."""
    return _Recipe("reciprocal")


@_declare(saves="x")
def log() -> _Recipe:
    """The natural logarithm."""
    return _Recipe("log")


@_declare(saves="x")
def log1p() -> _Recipe:
    """log(1 + x), also where x is tiny."""
    return _Recipe("log1p")


@_declare(saves="x")
def expm1() -> _Recipe:
    """e^x - 1, also where x is tiny."""
    return _Recipe("expm1")


@_declare(saves="x")
def logit() -> _Recipe:
    """log(x / (1 - x)), which is the inverse of sigmoid."""
    return _Recipe("logit")


@_declare(saves="x")
def log1mexp() -> _Recipe:
    """log(1 - exp(-x)), for x >= 0. Some libraries take -x instead."""
    return _Recipe("log1mexp")


@_declare(saves="x")
def erf() -> _Recipe:
    """The error function."""
    return _Recipe("erf")


@_declare(saves="x")
def square() -> _Recipe:
    """x * x."""
    return _Recipe("square")


@_declare(saves="x")
def abs() -> _Recipe:
    """The absolute value."""
    return _Recipe("abs")


@_declare(saves="x")
def sin() -> _Recipe:
    """The sine of x radians."""
    return _Recipe("sin")


@_declare(saves="x")
def cos() -> _Recipe:
    """The cosine of x radians."""
    return _Recipe("cos")


@_declare(saves="x")
def asin() -> _Recipe:
    """The inverse sine, in radians."""
    return _Recipe("asin")


@_declare(saves="x")
def acos() -> _Recipe:
    """The inverse cosine, in radians."""
    return _Recipe("acos")


@_declare(saves="x")
def atan() -> _Recipe:
    """The inverse tangent, in radians."""
    return _Recipe("atan")


@_declare(saves="x")
def pow(factor: float = 1.0) -> _Recipe:
    """x^factor, with the special cases of C's pow."""
    return _power(factor)


@_declare(saves=None)
def ceil() -> _Recipe:
    """The least integer that is not below x."""
    return _Recipe("ceil", slope=0.0)


@_declare(saves=None)
def floor() -> _Recipe:
    """The greatest integer that is not above x."""
    return _Recipe("floor", slope=0.0)


@_declare(saves=None)
def round(ties: _Literal["even", "away"] = "even") -> _Recipe:
    """The nearest integer. Halves go to the even one, or with ties="away" away from zero."""
    return _Recipe("round" if ties == "even" else "round_away", slope=0.0)
