"""Fit the polynomials of cuda/kernels/elementwise/coarse_coefficients.h, for 16-bit results.

Run `./dev generate` after changing anything here.
"""

from collections.abc import Callable
from pathlib import Path

from minimax import SINGLE, Problem, Real, fit, literal, rounded
from mpmath import mp

HEADER = Path(__file__).parents[1] / "cuda/kernels/elementwise/coarse_coefficients.h"
#: A relative error of 2^-14, in the units of a Problem.
TOLERANCE = 2.0 ** (SINGLE - 14)
GELU_LIMIT, GELU_LIFT = 14, 16


def gelu_slope(a: Real) -> Real:
    """At -a."""
    return mp.ncdf(-a) - a * mp.npdf(a)


GELU_SLOPE_ZERO = mp.findroot(gelu_slope, 0.75)


def gelu_exponent(factor: Callable[[Real], Real]) -> Problem:
    return Problem(
        0, GELU_LIMIT, lambda a: mp.log(GELU_LIFT * factor(a), 2), lambda _: mp.ln2, TOLERANCE
    )


def gelu_gate_exponent() -> Problem:
    """log2(kGeluLift Q(a)), where Q is the normal distribution's tail."""
    return gelu_exponent(lambda a: mp.ncdf(-a))


def gelu_slope_exponent() -> Problem:
    """log2(kGeluLift gelu'(-a) / (kGeluSlopeZero - a))."""
    return gelu_exponent(lambda a: gelu_slope(a) / (GELU_SLOPE_ZERO - a))


def acos_over_root() -> Problem:
    """acos(a) / sqrt(1 - a) for 0 <= a <= 1. It also gives asin(a), from a = 1/8 on."""
    return Problem(
        0,
        1,
        lambda a: mp.acos(a) / mp.sqrt(1 - a),
        lambda a: max(mp.sqrt(1 - a) / min(mp.acos(a), mp.asin(max(a, 0.125))), 1),
        TOLERANCE,
    )


def atan_over_tangent() -> Problem:
    """atan(t) / t in z = t^2, for |t| <= 1."""

    def target(z: Real) -> Real:
        return mp.atan(mp.sqrt(z)) / mp.sqrt(z)

    return Problem(0, 1, target, lambda z: 1 / target(z), TOLERANCE)


def polynomial_source(make_problem: Callable[[], Problem]) -> str:
    coefficients, error = fit(make_problem(), SINGLE)
    return f"""
/// {make_problem.__doc__}
/// The fit costs a relative error of at most {error * 2.0**-SINGLE:.2g}.
template <class V> NL_INLINE V {make_problem.__name__}(V x) {{
  return scalar::horner(x, {", ".join(map(literal, coefficients))});
}}
"""


def main() -> None:
    problems = gelu_gate_exponent, gelu_slope_exponent, acos_over_root, atan_over_tangent
    HEADER.write_text(f"""// Written by tools/fit_coarse.py. Do not edit.
#pragma once

#include "math/horner.h"

namespace nonlin::cuda::coarse {{

/// Past this |x|, gelu's tail and its derivative are 0.
inline constexpr double kGeluLimit = {GELU_LIMIT};
/// It keeps their exponential normal for as long as they are.
inline constexpr double kGeluLift = {GELU_LIFT};
/// The derivative is 0 at minus this.
inline constexpr double kGeluSlopeZero = {literal(rounded(GELU_SLOPE_ZERO, SINGLE))};
{"".join(map(polynomial_source, problems))}
}}  // namespace nonlin::cuda::coarse
""")


if __name__ == "__main__":
    main()
