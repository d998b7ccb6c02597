"""Each struct's second derivative as a formula, which an autograd differentiates for higher ones.

A formula takes a library with NumPy's names, the saved array, and the struct's parameters.
"""

import math
from collections.abc import Callable
from typing import Any

from nonlin._ops.activations.declaration import DECLARATIONS
from nonlin._ops.dispatch import apply
from nonlin._ops.elementwise import Recipe
from nonlin._ops.op import STORED

Formula = Callable[..., Any]

_SELU = 1.0507009873554805 * 1.6732632423543772
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _ours(name: str, x: Any, **params: float) -> Any:
    """Our own functions keep the tails of every derivative."""
    forward: Any = STORED["activation_ops.Forward"]  # Its module imports this one.
    return apply(forward(name, DECLARATIONS[name], params), {"x": x})


def _logistic_slope(t: Any) -> Any:
    return _ours("sigmoid", t) * _ours("sigmoid", -t)


def _tanh(xp: Any, x: Any) -> Any:
    return -8 * xp.tanh(x) * _logistic_slope(2 * x)


def _exponential_tail(xp: Any, x: Any, factor: float, rate: float = 1) -> Any:
    return xp.where(x > 0, 0, factor * xp.exp(rate * xp.where(x > 0, 0, x)))


def _swish(xp: Any, x: Any, beta: float = 1) -> Any:
    return beta * _logistic_slope(beta * x) * (2 - beta * x * xp.tanh(beta * x / 2))


def _gelu_tanh(xp: Any, x: Any) -> Any:
    t, rate = x * (_GELU_LINEAR + _GELU_CUBIC * x * x), _GELU_LINEAR + 3 * _GELU_CUBIC * x * x
    rising = 2 * rate + 6 * _GELU_CUBIC * x * x
    return _logistic_slope(t) * (rising - x * rate * rate * xp.tanh(t / 2))


def _mish(xp: Any, x: Any) -> Any:
    softplus, s = _ours("softplus", x), _ours("sigmoid", x)
    gate_slope = 4 * _logistic_slope(2 * softplus) * s
    return gate_slope * (2 + x * (_ours("sigmoid", -x) - 2 * xp.tanh(softplus) * s))


def _sqrt_softplus(xp: Any, x: Any) -> Any:
    # Far out, the ratio is 1 to the last digit, and its two parts would underflow.
    near = xp.where(x < -40, -40, x)
    half_ratio = _ours("sigmoid", near) / _ours("softplus", near) / 2
    return _ours("sqrt_softplus", x) * half_ratio * (_ours("sigmoid", -x) - half_ratio)


def _power(xp: Any, x: Any, a: float, p: float, b: float = 0) -> Any:
    return a * p * (p - 1) * _ours("pow", x, factor=p - 2)


def _soft_relu_from_y(xp: Any, y: Any, threshold: float) -> Any:
    low, high = (
        _ours("soft_relu", xp.full_like(y, end), threshold=threshold)
        for end in (-math.inf, math.inf)
    )
    return xp.where((y > low) & (y < high), xp.exp(-y), 0)


#: These have one that is constant on each piece.
_CONSTANT = {
    "abs", "brelu", "hard_shrink", "hard_sigmoid", "hard_swish", "leaky_relu", "quadratic", "relu",
    "relu6", "sixth_of_relu6", "softshrink", "square", "squared_relu", "thresholded_relu",
}  # fmt: skip

_FROM_X: dict[str, Formula] = {
    "elu": _exponential_tail,
    "selu": lambda xp, x: _exponential_tail(xp, x, _SELU),
    "celu": lambda xp, x, alpha: _exponential_tail(xp, x, 1 / alpha, 1 / alpha),
    "gelu": lambda xp, x: xp.exp(-x * x / 2) * (2 - x * x) / math.sqrt(2 * math.pi),
    "gelu_tanh": _gelu_tanh,
    "silu": _swish,
    "swish": _swish,
    "mish": _mish,
    "sigmoid": lambda xp, x: -_logistic_slope(x) * xp.tanh(x / 2),
    "logsigmoid": lambda xp, x: -_logistic_slope(x),
    "tanh": _tanh,
    "stanh": lambda xp, x, a, b: a * a * b * _tanh(xp, a * x),
    "tanh_shrink": lambda xp, x: -_tanh(xp, x),
    "softsign": lambda xp, x: -2 * xp.sign(x) * (1 + abs(x)) ** -3,
    "unit_softplus": lambda xp, x: _logistic_slope(x),
    "softplus": lambda xp, x, beta: beta * _logistic_slope(beta * x),
    "sqrt_softplus": _sqrt_softplus,
    "soft_relu": lambda xp, x, threshold: xp.where(abs(x) < threshold, _logistic_slope(x), 0),
    "exp": lambda xp, x: xp.exp(x),
    "expm1": lambda xp, x: xp.exp(x),
    "log": lambda xp, x: -(x**-2),
    "log1p": lambda xp, x: -((1 + x) ** -2),
    "logit": lambda xp, x: (1 - x) ** -2 - x**-2,
    "log1mexp": lambda xp, x: -xp.exp(-x) * xp.expm1(-x) ** -2,
    "erf": lambda xp, x: -4 / math.sqrt(math.pi) * x * xp.exp(-x * x),
    "sqrt": lambda xp, x: _power(xp, x, 1, 0.5),
    "pow_half": lambda xp, x: _power(xp, x, 1, 0.5),
    "rsqrt": lambda xp, x: _power(xp, x, 1, -0.5),
    "reciprocal": lambda xp, x: _power(xp, x, 1, -1),
    "cube": lambda xp, x: 6 * x,
    "pow": _power,
    "axpb": _power,
    "sin": lambda xp, x: -xp.sin(x),
    "cos": lambda xp, x: -xp.cos(x),
    "asin": lambda xp, x: x * (1 - x * x) ** -1.5,
    "acos": lambda xp, x: -x * (1 - x * x) ** -1.5,
    "atan": lambda xp, x: -2 * x * (1 + x * x) ** -2,
}

#: The derivative, with respect to y, of the first derivative as a function of y.
_FROM_Y: dict[str, Formula] = {
    "sigmoid": lambda xp, y: 1 - 2 * y,
    "tanh": lambda xp, y: -2 * y,
    "soft_relu": _soft_relu_from_y,
    "exp": lambda xp, y: xp.ones_like(y),
    "sqrt": lambda xp, y: -0.5 * y**-2,
    "rsqrt": lambda xp, y: -1.5 * y * y,
    "reciprocal": lambda xp, y: -2 * y,
}


def curvature(function: str, recipe: Recipe, xp: Any, saved: str, point: Any) -> Any:
    """Right but for a constant on each piece. `saved` says whether the point is "x" or "y"."""
    if recipe.slope is not None or recipe.struct in _CONSTANT:
        return xp.zeros_like(point)
    if formula := (_FROM_X if saved == "x" else _FROM_Y).get(recipe.struct):
        return formula(xp, point, *recipe.params)
    raise NotImplementedError(
        f"{function}: a third derivative was asked for; expected at most the second"
    )
