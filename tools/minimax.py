"""Near-minimax polynomials and their ratios, with coefficients that a float or a double holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpmath import mp

mp.dps = 120  # The normal equations square an already large condition number.

Real = Any  # mpmath has no type annotations.
SINGLE, DOUBLE = 24, 53
REWEIGHTINGS = 12


@dataclass(frozen=True)
class Problem:
    """`weight` turns an error in `target` into a relative error of the function that it serves."""

    low: Real
    high: Real
    target: Callable[[Real], Real]
    weight: Callable[[Real], Real]
    tolerance: float  # In units of 2^-precision.


def rounded(value: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +value


def _solve(matrix: list[list[Real]], sides: list[Real], bits: int | None) -> list[Real]:
    """With `bits`, round each unknown in turn and let the later ones make up for it."""
    fixed: list[Real] = []
    while free := range(len(fixed), len(sides)):
        solution = mp.lu_solve(
            [[matrix[i][j] for j in free] for i in free],
            [sides[i] - mp.fdot(fixed, matrix[i]) for i in free],
        )
        fixed += [rounded(solution[0], bits)] if bits else list(solution)
    return fixed


class Grid:
    """A problem sampled at Chebyshev nodes."""

    def __init__(self, problem: Problem, points: int) -> None:
        middle, radius = (problem.high + problem.low) / 2, (problem.high - problem.low) / 2
        angles = [(i + mp.mpf(0.5)) / points for i in range(points)]
        self.points = [middle + radius * mp.cospi(angle) for angle in angles]
        self.targets = [problem.target(x) for x in self.points]
        self.weights = [problem.weight(x) for x in self.points]

    def errors(self, coefficients: list[Real]) -> list[Real]:
        return [
            abs(mp.polyval(coefficients[::-1], x) - target) * weight
            for x, target, weight in zip(self.points, self.targets, self.weights, strict=True)
        ]

    def least_squares(self, terms: int, emphasis: list[Real], bits: int | None) -> list[Real]:
        row = [e * w**2 for e, w in zip(emphasis, self.weights, strict=True)]
        moments, projections = [], []
        for _ in range(2 * terms - 1):
            moments.append(mp.fsum(row))
            projections.append(mp.fdot(row, self.targets))
            row = [value * x for value, x in zip(row, self.points, strict=True)]
        return _solve([moments[i : i + terms] for i in range(terms)], projections[:terms], bits)


def fit(
    problem: Problem, bits: int, points: int = 240, least_terms: int = 2
) -> tuple[list[Real], float]:
    """The shortest polynomial within tolerance, by Lawson's reweighting, and its error."""
    grid = Grid(problem, points)
    for terms in range(least_terms, 30):
        emphasis = [mp.one] * points
        for _ in range(REWEIGHTINGS):
            errors = grid.errors(grid.least_squares(terms, emphasis, None))
            if max(errors) * 2**bits > 5 * problem.tolerance:
                break
            emphasis = [e * error for e, error in zip(emphasis, errors, strict=True)]
        else:
            coefficients = grid.least_squares(terms, emphasis, bits)
            error = float(max(grid.errors(coefficients)) * 2**bits)
            if error <= problem.tolerance:
                return coefficients, error
    raise ArithmeticError("no polynomial meets the tolerance")


def fit_ratio(
    problem: Problem, bits: int, degree: int, points: int = 240
) -> tuple[list[Real], list[Real], float]:
    """P of this degree and Q of the next, with Q(0) = 1 and P exact at 0, and the error of P / Q.

    Each round fits P - target Q, which is linear, divided by the last round's Q.
    """
    grid = Grid(problem, points)
    at_zero = problem.target(mp.zero)
    powers = [[x**i for x in grid.points] for i in range(1, degree + 2)]
    columns = powers[:-1] + [[-t * p for t, p in zip(grid.targets, c, strict=True)] for c in powers]
    emphasis, divisors = [mp.one] * points, [mp.one] * points
    for finished in range(3 * REWEIGHTINGS):
        row = [e * (w / q) ** 2 for e, w, q in zip(emphasis, grid.weights, divisors, strict=True)]
        weighted = [[r * value for r, value in zip(row, c, strict=True)] for c in columns]
        terms = _solve(
            [[mp.fdot(w, c) for c in columns] for w in weighted],
            [mp.fdot(w, grid.targets) - at_zero * mp.fsum(w) for w in weighted],
            bits if finished == 3 * REWEIGHTINGS - 1 else None,
        )
        top, bottom = [at_zero, *terms[:degree]], [mp.one, *terms[degree:]]
        divisors = [mp.polyval(bottom[::-1], x) for x in grid.points]
        errors = [
            abs(mp.polyval(top[::-1], x) / q - target) * w
            for x, q, target, w in zip(
                grid.points, divisors, grid.targets, grid.weights, strict=True
            )
        ]
        if finished >= 3:
            emphasis = [e * error for e, error in zip(emphasis, errors, strict=True)]
    if (error := float(max(errors) * 2**bits)) > problem.tolerance:
        raise ArithmeticError(f"the ratio is off by {error:.2g} ULP")
    return top, bottom, error


def literal(value: Real) -> str:
    mantissa, exponent = float(value).hex().split("p")
    return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}"
