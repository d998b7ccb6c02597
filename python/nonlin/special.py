"""Functions of scipy.special, with SciPy's names, arguments and defaults."""

from typing import Any

import numpy as np

import nonlin as nl
from nonlin._array import trees
from nonlin._array.axes import Axis
from nonlin._array.types import real_array
from nonlin._interop import ufuncs
from nonlin._ops.dispatch import package_of

__all__ = [
    "erf", "expit", "expm1", "log1p", "log_expit", "log_softmax", "logit", "logsumexp", "softmax",
    "softplus", "xlogy",
]  # fmt: skip

expit = ufuncs.unary(__name__, "expit", nl.sigmoid, "1 / (1 + exp(-x)).")
logit = ufuncs.unary(__name__, "logit", nl.logit, "log(x / (1 - x)).")
log_expit = ufuncs.unary(__name__, "log_expit", nl.logsigmoid, "log(expit(x)).")
softplus = ufuncs.unary(__name__, "softplus", nl.softplus, "log(1 + exp(x)).")
erf = ufuncs.unary(__name__, "erf", nl.erf, "The error function.")
log1p = ufuncs.unary(__name__, "log1p", nl.log1p, "log(1 + x).")
expm1 = ufuncs.unary(__name__, "expm1", nl.expm1, "exp(x) - 1.")


def xlogy(x: Any, y: Any, /, out: Any = None, **options: Any) -> Any:
    """x * log(y), and 0 where x is 0 unless y is NaN."""
    return ufuncs.call(xlogy, nl.xlogy, out, options, x, y)


ufuncs.describe(xlogy, 2)


def softmax(x: Any, axis: Axis = None) -> Any:
    """exp(x) / sum(exp(x)), by default over the whole array."""
    return nl.softmax(_unlabelled("softmax", "x", x), axis)


def log_softmax(x: Any, axis: Axis = None) -> Any:
    """x - log(sum(exp(x))), by default over the whole array."""
    return nl.log_softmax(_unlabelled("log_softmax", "x", x), axis)


def logsumexp(
    a: Any, axis: Axis = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """log(sum(b * exp(a))), by default over the whole array."""
    a, b = _unlabelled("logsumexp", "a", a), _unlabelled("logsumexp", "b", b)
    results = nl.logsumexp(a, axis, b, keepdims, return_sign)
    if keepdims and isinstance(results[0] if return_sign else results, np.generic):
        return trees.mapped(np.atleast_1d, results)
    return results


def _unlabelled(function: str, name: str, value: Any) -> Any:
    """SciPy's functions over rows give plain arrays for those of pandas and xarray."""
    package = None if type(value) is np.ndarray else package_of(value)
    if package == "pandas":
        from nonlin._interop.labelled.pandas import PANDAS

        return PANDAS.data(function, name, value)
    return real_array(function, name, value) if package == "xarray" else value
