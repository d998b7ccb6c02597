"""Two more arithmetics for the records' formulas, beside those of the tests."""

import functools
import math
from typing import Any

import numpy as np

from . import native
from .contract import Array, Case, accuracy, arithmetic

Wide: Any = arithmetic.Wide


@functools.lru_cache(1)
def _steps(step: float, count: int) -> tuple[Array, Array, Array]:
    offsets = step * np.arange(count)
    return offsets, np.sin(offsets), np.cos(offsets)


def _circular(x: Array, cosine: bool) -> Array:
    direct = np.cos if cosine else np.sin
    offsets, sines, cosines = _steps(x[1] - x[0], x.size)
    if not (x - x[0] == offsets).all():
        return np.asarray(direct(x))
    sin, cos = np.sin(x[0]), np.cos(x[0])
    result: Array = cos * cosines - sin * sines if cosine else sin * cosines + cos * sines
    cancelled = np.flatnonzero(abs(result) < 2.0**-12)
    result[cancelled] = direct(x[cancelled])
    return result


class Consecutive(Wide):  # type: ignore[misc]
    """Adds angles along evenly spaced inputs, since libm is slow to reduce a huge one."""

    sin = staticmethod(functools.partial(_circular, cosine=False))
    cos = staticmethod(functools.partial(_circular, cosine=True))


class Long(Wide):  # type: ignore[misc]
    """Long double, which has 11 or more bits to spare beside a float64."""

    number, pi = np.longdouble, 4 * np.arctan(np.longdouble(1))
    erf = staticmethod(native.long_erf)
    erfc = staticmethod(functools.partial(native.long_erf, complement=True))

    @staticmethod
    def minus_tanh(x: Array) -> Array:
        # The series of x cosh x - sinh x has no cancellation.
        series = [2 * k / np.longdouble(math.factorial(2 * k + 1)) for k in range(11, 0, -1)]
        near = x * x * x * np.polyval(series, x * x) / np.cosh(x)
        return np.where(abs(x) < 1, near, x - np.tanh(x))


def evaluate(m: Any, case: Case, order: int, x: Array) -> Array:
    """The case's value or derivative in the arithmetic `m`, with parameters rounded as for x."""
    args = [a if isinstance(a, str) else m.number(a) for a in accuracy.rounded_args(case, x.dtype)]
    return np.asarray(accuracy.formulas(case)[order](m, x.astype(m.number), *args), m.number)
