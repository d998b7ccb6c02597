"""Two arithmetics in which the records' formulas are evaluated, neither of which is nonlin's.

`Exact` is mpmath, one number at a time. `Wide` is float64 NumPy and SciPy, which is quick, and has
29 bits to spare as a reference for float32 and the 16-bit types.
"""

from typing import ClassVar

import mpmath
import numpy as np
from scipy import special

mp = mpmath.MPContext()
mp.prec = 160


def _real(function):
    def wrapped(*args):
        try:
            result = function(*args)
        except ZeroDivisionError:
            return mp.nan
        return mp.nan if isinstance(result, mp.mpc) else result

    return staticmethod(wrapped)


def _saturating(function, low, high):
    """mpmath is slow or fails on astronomical arguments, where the limit is as good."""
    return staticmethod(lambda x: mp.mpf(low if x < 0 else high) if abs(x) > 1e5 else function(x))


class Exact:
    number, pi = mp.mpf, mp.pi
    exp = _saturating(mp.exp, 0, mp.inf)
    expm1 = _saturating(mp.expm1, -1, mp.inf)
    tanh = _saturating(mp.tanh, -1, 1)
    erf = _saturating(mp.erf, -1, 1)
    erfc = _saturating(mp.erfc, 2, 0)
    log, log1p, sqrt, power = map(_real, (mp.log, mp.log1p, mp.sqrt, mp.power))
    sin, cos, asin, acos, atan = map(_real, (mp.sin, mp.cos, mp.asin, mp.acos, mp.atan))
    floor, ceil, rint, sign = map(_real, (mp.floor, mp.ceil, mp.nint, mp.sign))
    inverse = _real(lambda x: 1 / x)

    @staticmethod
    def where(condition, yes, no):
        return mp.mpf(yes if condition else no)

    @staticmethod
    def minus_tanh(x):
        if abs(x) > 1:
            return x - Exact.tanh(x)
        with mp.extraprec(-2 * mp.mag(x) if x else 0):
            return x - mp.tanh(x)


class Wide:
    number, pi = np.float64, np.pi
    exp, expm1, tanh, erf, erfc = np.exp, np.expm1, np.tanh, special.erf, special.erfc
    log, log1p, sqrt, power = np.log, np.log1p, np.sqrt, np.power
    sin, cos, asin, acos, atan = np.sin, np.cos, np.arcsin, np.arccos, np.arctan
    floor, ceil, rint, sign = np.floor, np.ceil, np.rint, np.sign
    inverse, where = np.reciprocal, staticmethod(np.where)
    _SERIES: ClassVar = [17 / 315, -2 / 15, 1 / 3]

    @staticmethod
    def minus_tanh(x):
        return np.where(abs(x) < 0.01, x**3 * np.polyval(Wide._SERIES, x * x), x - np.tanh(x))


def to_longdouble(number):
    """A long double has the range, and 11 or more bits to spare beside a float64."""
    if not mp.isfinite(number) or number == 0:
        return np.longdouble(float(number))
    mantissa, exponent = mp.frexp(number)
    high = float(mantissa)
    return np.ldexp(np.longdouble(high) + float(mantissa - high), max(-9999, min(exponent, 9999)))
