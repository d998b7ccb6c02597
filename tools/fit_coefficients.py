"""Fit the polynomials and split the constants of cpp/math/coefficients.h.

Run `./dev generate` after changing anything here.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minimax import DOUBLE, SINGLE, Problem, Real, fit, fit_ratio, literal, rounded
from mpmath import mp

HEADER = Path(__file__).parents[1] / "cpp/math/coefficients.h"
MILLS_PIVOT = {SINGLE: 3, DOUBLE: 4}
#: In powers of s itself, double's long polynomial has large terms that cancel as s nears 1.
MILLS_CENTRE = {SINGLE: 0, DOUBLE: 0.5}
NORMAL_LIMIT = {SINGLE: 15, DOUBLE: 39}
ERF_LIMIT = {SINGLE: 4, DOUBLE: 6}
TANH_LIMIT = {SINGLE: 9, DOUBLE: 20}


def odd_series(
    function: Callable[[Real], Real], high: Real, tolerance: float, known: tuple[Real, ...] = (1,)
) -> Problem:
    """What is left of an odd function after its `known` leading terms, in z = x^2."""

    def target(z: Real) -> Real:
        x = mp.sqrt(z)
        return (function(x) / x - mp.polyval(known[::-1], z)) / z ** len(known)

    def weight(z: Real) -> Real:
        return z ** len(known) * mp.sqrt(z) / function(mp.sqrt(z))

    return Problem(0, high**2, target, weight, tolerance)


def exp_remainder(_: int) -> Problem:
    """(e^r - 1 - r) / r^2 for |r| <= ln(2) / 2."""
    reach = mp.ln2 / 2 * 1.002
    return Problem(
        -reach, reach, lambda r: (mp.expm1(r) - r) / r**2, lambda r: abs(r**2 / mp.expm1(r)), 0.3
    )


def twice_atanh(s: Real) -> Real:
    return 2 * mp.atanh(s)


def log_remainder(_: int) -> Problem:
    """(2 atanh(s) - 2 s) / s^3 in z = s^2, for |s| <= 1/5."""
    return odd_series(twice_atanh, mp.mpf(1) / 5, 0.3, (2,))


def log1p_remainder(_: int) -> Problem:
    """(2 atanh(s) - 2 s) / s^3 in z = s^2, for |s| <= 1/3."""
    return odd_series(twice_atanh, mp.mpf(1) / 3, 0.3, (2,))


def wide_log_remainder(bits: int) -> Problem:
    """(2 atanh(s) - 2 s - 2 s^3 / 3) / s^5 in z = s^2, for |s| <= 1/5."""
    tolerance = 1e-3 if bits == SINGLE else 1e-4
    return odd_series(twice_atanh, mp.mpf(1) / 5, tolerance, (2, mp.mpf(2) / 3))


def sin_remainder(_: int) -> Problem:
    """(sin(r) - r) / r^3 in z = r^2, for |r| a little past pi / 2."""
    return odd_series(mp.sin, mp.pi / 2 + 0.02, 0.3)


def asin_remainder(_: int) -> Problem:
    """(asin(x) - x) / x^3 in z = x^2, for |x| <= 1/2."""
    return odd_series(mp.asin, mp.mpf(1) / 2, 0.3)


def atan_remainder(_: int) -> Problem:
    """(atan(x) - x) / x^3 in z = x^2, for |x| <= 1."""
    return odd_series(mp.atan, mp.mpf(1), 0.4)


def tanh_fraction(bits: int) -> Problem:
    """1 / (5 + z / (7 + ...)), the rest of tanh(x) = x / (1 + z / (3 + z / (5 + ...)))."""

    def target(z: Real) -> Real:
        if z == 0:
            return mp.one / 5
        return (1 / (mp.sqrt(z) / mp.tanh(mp.sqrt(z)) - 1)) - 3 / z

    return Problem(0, TANH_LIMIT[bits] ** 2, target, lambda z: z / (3 + z + z * target(z)), 0.3)


def squared_sinh_remainder(bits: int) -> Problem:
    """(sinh(x)^2 - z) / z^2 in z = x^2, as exactly as tanh(x)^2 needs it."""

    def squared(z: Real) -> Real:
        return mp.sinh(mp.sqrt(z)) ** 2

    return Problem(
        0,
        TANH_LIMIT[bits] ** 2,
        lambda z: (squared(z) - z) / z**2,
        lambda z: z**2 / squared(z) / (1 + squared(z)),
        1,
    )


def mills_remainder(bits: int) -> Problem:
    """(1 / erfcx(a / sqrt(2)) - sqrt(pi / 2) a - 1) / s in s - centre, for s = a / (a + pivot)."""
    slope = rounded(mp.sqrt(mp.pi / 2), bits)
    pivot, centre, limit = MILLS_PIVOT[bits], MILLS_CENTRE[bits], NORMAL_LIMIT[bits]

    def argument(s: Real) -> Real:
        return pivot * s / (1 - s)

    def erfcx(s: Real) -> Real:
        return mp.erfc(argument(s) / mp.sqrt(2)) * mp.exp(argument(s) ** 2 / 2)

    def target(s: Real) -> Real:
        return (1 / erfcx(s) - slope * argument(s) - 1) / s

    return Problem(
        -centre,
        mp.mpf(limit) / (limit + pivot) - centre,
        lambda step: target(centre + step),
        lambda step: (centre + step) * erfcx(centre + step),
        0.3,
    )


def half_erfcx(bits: int) -> Problem:
    """erfcx(a / sqrt(2)) / 2, as exactly as gelu's derivative needs it."""

    def target(a: Real) -> Real:
        return mp.erfc(a / mp.sqrt(2)) * mp.exp(a**2 / 2) / 2

    def weight(a: Real) -> Real:
        # Around the derivative's zero, its bound is that for a result of 0.25.
        floor = 0.25 * mp.exp(a**2 / 2) if a < 3.3 else 0
        return 1 / max(abs(target(a) - a / mp.sqrt(2 * mp.pi)), floor)

    return Problem(0, NORMAL_LIMIT[bits], target, weight, 1)


def erf_tangent_remainder(bits: int) -> Problem:
    """u / x - 1 in z = x^2, for the u that makes erf(x) = u / sqrt(1 + u^2)."""

    def cosine_squared(z: Real) -> Real:
        return 1 - mp.erf(mp.sqrt(z)) ** 2

    def ratio(z: Real) -> Real:
        return mp.erf(mp.sqrt(z)) / mp.sqrt(z * cosine_squared(z))

    return Problem(
        0,
        ERF_LIMIT[bits] ** 2,
        lambda z: ratio(z) - 1,
        lambda z: cosine_squared(z) / ratio(z),
        0.5,
    )


POLYNOMIALS = (
    exp_remainder,
    log_remainder,
    log1p_remainder,
    wide_log_remainder,
    sin_remainder,
    asin_remainder,
    atan_remainder,
    squared_sinh_remainder,
    mills_remainder,
    erf_tangent_remainder,
)
#: With the degrees of their numerators.
RATIOS: dict[Callable[[int], Problem], dict[int, int]] = {
    half_erfcx: {SINGLE: 3, DOUBLE: 9},
    tanh_fraction: {SINGLE: 3, DOUBLE: 8},
}


def function_source(name: str, single: list[Real], double: list[Real]) -> str:
    floats, doubles = (", ".join(map(literal, terms)) for terms in (single, double))
    return f"""template <class V> NL_INLINE V {name}(V x) {{
  if constexpr (V::is_single) {{ return horner(x, {floats}); }}
  else {{ return horner(x, {doubles}); }}
}}
"""


def cost_source(errors: Sequence[float]) -> str:
    return (
        f"/// The fit costs at most {errors[0]:.2g} ULP in float and {errors[1]:.2g} in double.\n"
    )


def polynomial_source(make_problem: Callable[[int], Problem]) -> str:
    terms, errors = zip(*(fit(make_problem(bits), bits) for bits in (SINGLE, DOUBLE)), strict=True)
    function = function_source(make_problem.__name__, *terms)
    return f"\n/// {make_problem.__doc__}\n{cost_source(errors)}{function}"


def ratio_source(make_problem: Callable[[int], Problem]) -> str:
    degrees = RATIOS[make_problem].items()
    fits = (fit_ratio(make_problem(bits), bits, degree) for bits, degree in degrees)
    tops, bottoms, errors = zip(*fits, strict=True)
    name, at_zero = make_problem.__name__, float(tops[0][0])
    return (
        f"\n/// ({at_zero:g} + a {name}_top(a)) / (1 + a {name}_bottom(a)) is\n"
        f"/// {make_problem.__doc__}\n{cost_source(errors)}"
        + function_source(f"{name}_top", *(terms[1:] for terms in tops))
        + function_source(f"{name}_bottom", *(terms[1:] for terms in bottoms))
    )


def constant_source(name: str, meaning: str, value: Real, *widths: tuple[int, int]) -> str:
    """`value` as a sum of parts, each with so many bits in float and in double."""
    source = f"\n/// {meaning}\n"
    left = [value, value]
    suffixes = {1: [""], 2: ["High", "Low"], 3: ["High", "Middle", "Low"]}[len(widths)]
    for suffix, width in zip(suffixes, widths, strict=True):
        parts = [rounded(rest, bits) for rest, bits in zip(left, width, strict=True)]
        left = [rest - part for rest, part in zip(left, parts, strict=True)]
        source += f"template <class V> inline constexpr double {name}{suffix} = "
        source += f"V::is_single ? {literal(parts[0])} : {literal(parts[1])};\n"
    return source


def constants_source() -> str:
    full = (SINGLE, DOUBLE)
    cubic = mp.mpf("0.044715") * 2 * mp.sqrt(2 / mp.pi)
    constants: list[tuple[Any, ...]] = [
        ("kLn2", "ln(2). The high part is short: its product with any exponent is exact.",
         mp.ln2, (13, 39), full),
        ("kPi", "pi.", mp.pi, full, full, full),
        ("kTwoThirds", "2 / 3.", mp.mpf(2) / 3, full, full),
        ("kMillsSlope", "sqrt(pi / 2).", mp.sqrt(mp.pi / 2), full),
        ("kNormalPeak", "1 / sqrt(2 pi).", 1 / mp.sqrt(2 * mp.pi), full),
        ("kGeluCubic", "0.044715 * 2 sqrt(2 / pi).", cubic, full),
        ("kGeluShift", "1 / 0.044715. The high part is short: it subtracts exactly.",
         1 / mp.mpf("0.044715"), (20, 47), full),
        ("kGeluLn2", "ln(2) / kGeluCubic, with a short high part too.",
         mp.ln2 / cubic, (16, 42), full),
    ]  # fmt: skip
    return "".join(constant_source(*constant) for constant in constants)


def inverse_pi_source() -> str:
    words = 20  # Enough for a window of 192 bits at the largest double.
    with mp.workprec(64 * (words + 1)):
        bits = int(mp.ldexp(1 / mp.pi, 64 * (words - 1)))
    listed = ", ".join(f"{bits >> 64 * i & (2**64 - 1):#018x}" for i in reversed(range(words)))
    return f"""
/// 1 / pi in base 2^64, from its integer part on.
NL_INLINE uint64_t inverse_pi_word(unsigned index) {{
  static constexpr uint64_t kWords[] = {{{listed}}};
  return kWords[index];
}}
"""


def main() -> None:
    HEADER.write_text(f"""// Written by tools/fit_coefficients.py. Do not edit.
#pragma once

#include "math/horner.h"

namespace nonlin::NL_ISA {{

template <class V> inline constexpr double kMillsPivot =
    V::is_single ? {MILLS_PIVOT[SINGLE]} : {MILLS_PIVOT[DOUBLE]};
template <class V> inline constexpr double kMillsCentre =
    V::is_single ? {MILLS_CENTRE[SINGLE]} : {MILLS_CENTRE[DOUBLE]};

/// Past this the normal density and its tail are zero. The fits of erfcx end here.
template <class V> inline constexpr double kNormalLimit =
    V::is_single ? {NORMAL_LIMIT[SINGLE]} : {NORMAL_LIMIT[DOUBLE]};

/// Here erf has rounded to 1, and the fit of erf_tangent_remainder ends.
template <class V> inline constexpr double kErfLimit =
    V::is_single ? {ERF_LIMIT[SINGLE]} : {ERF_LIMIT[DOUBLE]};

/// Here tanh is 1 to the last place, and the fits that serve it end.
template <class V> inline constexpr double kTanhLimit =
    V::is_single ? {TANH_LIMIT[SINGLE]} : {TANH_LIMIT[DOUBLE]};
{constants_source()}{inverse_pi_source()}{"".join(map(polynomial_source, POLYNOMIALS))}\
{"".join(map(ratio_source, RATIOS))}
}}  // namespace nonlin::NL_ISA
""")


if __name__ == "__main__":
    main()
