"""Fit the piecewise polynomials of cpp/math/tables.h, which cpp/math/piecewise_fit.h evaluates.

Run `./dev generate` after changing anything here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from minimax import SINGLE, Problem, Real, fit, literal, rounded
from mpmath import mp

HEADER = Path(__file__).parents[1] / "cpp/math/tables.h"
PIECES = 32
POINTS_PER_PIECE = 24
CENTRES_TRIED = 32


@dataclass(frozen=True)
class Table:
    name: str
    meaning: str
    function: Callable[[Real], Real]
    low: float
    high: float = 0
    #: How many times narrower the pieces are at `low` than at 0.
    narrowing: float = 1
    #: A derivative has a looser bound, and an absolute one around its zero.
    is_slope: bool = False
    #: Then the piece at 0 is x times a polynomial, which keeps the digits of a small x.
    vanishes_at_zero: bool = False

    def index_terms(self) -> tuple[Real, Real, int]:
        """x lies in the piece round(offset + x (linear + x quadratic))."""
        offset = round(PIECES * self.high / (self.high - self.low))
        mean_slope = mp.mpf(PIECES - 0.51 - offset) / self.low
        linear = 2 * mean_slope / (1 + self.narrowing)
        quadratic = (mean_slope - linear) / self.low
        assert abs(offset + self.high * (linear + self.high * quadratic)) < 0.5
        return rounded(linear, SINGLE), rounded(quadratic, SINGLE), offset

    def edge(self, index: float) -> Real:
        linear, quadratic, offset = self.index_terms()
        distance = index - offset
        x = 2 * distance / (linear - mp.sqrt(linear**2 + 4 * quadratic * distance))
        return min(max(x, mp.mpf(self.low)), mp.mpf(self.high))

    def piece(self, index: int) -> tuple[Real, Problem]:
        """Its centre, and what to fit around that."""
        # A little wider, since the index is itself rounded.
        low, high = self.edge(index + 0.5001), self.edge(index - 0.5001)
        if self.vanishes_at_zero and index == 0:
            return mp.zero, Problem(
                low, high, lambda x: self.function(x) / x, lambda x: abs(x / self.function(x)), 1
            )
        # At this centre the leading coefficient, whose error counts in full, rounds best.
        nearby = ((low + high) / 2 + (high - low) * i / 4096 for i in range(CENTRES_TRIED))
        centre = min((rounded(x, SINGLE) for x in nearby), key=self._rounding_error)

        def weight(step: Real) -> Real:
            floor = 0.25 if self.is_slope and abs(centre + step) < 3.5 and centre > -3.3 else 0
            return 1 / max(abs(self.function(centre + step)), floor)

        def target(step: Real) -> Real:
            return self.function(centre + step)

        return centre, Problem(
            low - centre, high - centre, target, weight, 3 if self.is_slope else 1
        )

    def _rounding_error(self, x: Real) -> Real:
        value = self.function(x)
        return abs(value - rounded(value, SINGLE))


def sigmoid(x: Real) -> Real:
    return 1 / (1 + mp.exp(-x))


def softplus(x: Real) -> Real:
    return mp.log1p(mp.exp(x))


def gelu_tanh_gate(x: Real) -> Real:
    return sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def mish_gate(x: Real) -> Real:
    return mp.tanh(softplus(x))


def gated_slope(gate: Callable[[Real], Real]) -> Callable[[Real], Real]:
    return lambda x: gate(x) + x * mp.diff(gate, x)


TABLES = (
    Table("kGeluGate", "Phi(x)", mp.ncdf, -7.5, narrowing=4),
    Table("kGeluSlope", "gelu'(x)", gated_slope(mp.ncdf), -7.5, narrowing=4, is_slope=True),
    Table("kGeluTanhGate", "gelu_tanh(x) / x", gelu_tanh_gate, -6.25, narrowing=6),
    Table("kGeluTanhSlope", "gelu_tanh'(x)", gated_slope(gelu_tanh_gate), -6.5, 0, 6, True),
    Table("kSiluSlope", "silu'(x)", gated_slope(sigmoid), -21, narrowing=0.7, is_slope=True),
    Table("kMishGate", "mish(x) / x", mish_gate, -14, 10),
    Table("kMishSlope", "mish'(x)", gated_slope(mish_gate), -14, 11, is_slope=True),
    Table("kSoftplus", "softplus(x)", softplus, -17),
    Table("kTanh", "-tanh(x)", lambda x: -mp.tanh(x), -9.25, 0, 0.2, vanishes_at_zero=True),
    Table("kErf", "-erf(x)", lambda x: -mp.erf(x), -4, 0, 0.5, vanishes_at_zero=True),
    Table("kTanhShrink", "(x - tanh(x)) / x^3", lambda x: (x - mp.tanh(x)) / x**3, -9.25, 0, 0.4),
)


def table_source(table: Table) -> str:
    centres, problems = zip(*map(table.piece, range(PIECES)), strict=True)
    terms = max(len(fit(problem, SINGLE, POINTS_PER_PIECE, 5)[0]) for problem in problems)
    fits = [fit(problem, SINGLE, POINTS_PER_PIECE, terms) for problem in problems]
    if table.vanishes_at_zero:
        coefficients, error = fit(problems[0], SINGLE, POINTS_PER_PIECE, terms - 1)
        fits[0] = [mp.zero, *coefficients], error

    def braces(values: tuple[Real, ...]) -> str:
        return "{" + ", ".join(map(literal, values)) + "}"

    rows = ", ".join(map(braces, zip(*(coefficients for coefficients, _ in fits), strict=True)))
    linear, quadratic, offset = table.index_terms()
    return f"""
/// {table.meaning}. The fit costs at most {max(error for _, error in fits):.2g} ULP.
inline constexpr PiecewiseFit<{terms}> {table.name} = {{
    .low = {table.low}, .high = {table.high},
    .offset = {offset}, .linear = {literal(linear)}, .quadratic = {literal(quadratic)},
    .centres = {braces(centres)},
    .coefficients = {{{rows}}},
}};
"""


def main() -> None:
    HEADER.write_text(f"""// Written by tools/fit_tables.py. Do not edit.
#pragma once

#include "math/piecewise_fit.h"

namespace nonlin::NL_ISA {{
{"".join(map(table_source, TABLES))}
}}  // namespace nonlin::NL_ISA
""")


if __name__ == "__main__":
    main()
