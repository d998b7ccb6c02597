"""Programs that are written for scipy.special, with that import and with nonlin's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nonlin.special
import numpy as np
import scipy.special
from cells import Cell
from timing import OURS, seconds_per_call

SEED = 0
#: The number of problems for each program.
DRAWS = 2


def forward_backward(special: Any, transitions: Any, emissions: Any) -> Any:
    """A hidden Markov model's probability of each state at each step, computed in logarithms."""
    forward, backward = emissions.copy(), np.zeros_like(emissions)
    for t in range(1, len(emissions)):
        forward[t] += special.logsumexp(forward[t - 1, :, None] + transitions, axis=0)
        backward[-t - 1] = special.logsumexp(transitions + emissions[-t] + backward[-t], axis=1)
    return special.softmax(forward + backward, axis=1)


def mixture_step(special: Any, points: Any, means: Any) -> Any:
    """The means of a mixture of unit Gaussians after one step of expectation-maximization."""
    scores = points @ means.T - (means**2).sum(1) / 2
    shares = np.exp(scores - special.logsumexp(scores, axis=1, keepdims=True))
    return shares.T @ points / shares.sum(0)[:, None]


def _markov_model(rng: Any) -> tuple[str, Callable[[Any], Any]]:
    states, steps = rng.integers(4, 64), rng.integers(100, 500)
    transitions = np.log(rng.dirichlet(np.ones(states), states))
    emissions = rng.standard_normal((steps, states))
    program = partial(forward_backward, transitions=transitions, emissions=emissions)
    return f"{states} states, {steps} steps", program


def _mixture(rng: Any) -> tuple[str, Callable[[Any], Any]]:
    components, count = rng.integers(4, 64), rng.integers(5_000, 50_000)
    points = rng.standard_normal((count, 8))
    program = partial(mixture_step, points=points, means=points[:components])
    return f"{components} components, {count:,} points", program


PROGRAMS = {
    "markov": ("hidden Markov model", _markov_model),
    "mixture": ("Gaussian mixture", _mixture),
}
NAMES = list(PROGRAMS)


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    for name in names:
        table, problem = PROGRAMS[name]
        rng = np.random.default_rng([SEED, *name.encode()])
        for row, program in (problem(rng) for _ in range(DRAWS)):
            calls = {
                OURS: partial(program, nonlin.special),
                "scipy": partial(program, scipy.special),
            }
            np.testing.assert_allclose(calls[OURS](), calls["scipy"](), rtol=1e-9, atol=1e-12)
            yield Cell(table, row, 0, threads, seconds_per_call(calls, ["scipy"], threads))
