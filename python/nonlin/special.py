"""Functions of scipy.special, with SciPy's names, arguments and defaults."""

from typing import Any

import nonlin as nl
from nonlin._array.axes import Axis

__all__ = [
    "erf", "expit", "expm1", "log1p", "log_expit", "log_softmax", "logit", "logsumexp", "softmax",
    "softplus", "xlogy",
]  # fmt: skip


def expit(x: Any, /, out: Any = None) -> Any:
    """1 / (1 + exp(-x))."""
    return nl.sigmoid(x, out=_only(out))


def logit(x: Any, /, out: Any = None) -> Any:
    """log(x / (1 - x))."""
    return nl.logit(x, out=_only(out))


def log_expit(x: Any, /, out: Any = None) -> Any:
    """log(expit(x))."""
    return nl.logsigmoid(x, out=_only(out))


def softplus(x: Any, *, out: Any = None) -> Any:
    """log(1 + exp(x))."""
    return nl.softplus(x, out=_only(out))


def erf(x: Any, /, out: Any = None) -> Any:
    """The error function."""
    return nl.erf(x, out=_only(out))


def log1p(x: Any, /, out: Any = None) -> Any:
    """log(1 + x)."""
    return nl.log1p(x, out=_only(out))


def expm1(x: Any, /, out: Any = None) -> Any:
    """exp(x) - 1."""
    return nl.expm1(x, out=_only(out))


def xlogy(x: Any, y: Any, /, out: Any = None) -> Any:
    """x * log(y), and 0 where x is 0 unless y is NaN."""
    return nl.xlogy(x, y, out=_only(out))


def softmax(x: Any, axis: Axis = None) -> Any:
    """exp(x) / sum(exp(x)), by default over the whole array."""
    return nl.softmax(x, axis)


def log_softmax(x: Any, axis: Axis = None) -> Any:
    """x - log(sum(exp(x))), by default over the whole array."""
    return nl.log_softmax(x, axis)


def logsumexp(
    a: Any, axis: Axis = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """log(sum(b * exp(a))), by default over the whole array."""
    return nl.logsumexp(a, axis, b, keepdims, return_sign)


def _only(out: Any) -> Any:
    """A ufunc also takes its output in a tuple."""
    return out[0] if isinstance(out, tuple) and len(out) == 1 else out
