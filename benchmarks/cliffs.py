"""A search for cliffs: shapes, axes, layouts, types and data on which a peer is far ahead."""

import re
from collections.abc import Iterator

import jax
import numpy as np
from cells import Cell, Job, relative_error
from cliff_cases import FAMILIES
from tables import CLEAR_LOSS
from timing import OURS, seconds_per_call

NAMES = list(FAMILIES)
#: With a larger relative error, some 10,000 ULP of a float32, a peer has not done the job.
WRONG = 1e-3


def cells(names: list[str], threads: int, match: str = "") -> Iterator[Cell]:
    jax.config.update("jax_enable_x64", True)
    # The scaled data overflows in NumPy's functions.
    with np.errstate(all="ignore"):
        for name in names:
            for case in FAMILIES[name](name):
                if re.search(match, f"{case.function}, {case.row}"):
                    seconds, errors = _measure(case.job(threads), threads)
                    yield Cell(case.function, case.row, 0, threads, seconds, errors=errors)


def _measure(job: Job, threads: int) -> tuple[dict[str, float], dict[str, float]]:
    """Each contender's seconds, and the error of each peer that loses its digits on this data."""
    ours, peers = job
    expected = ours()
    calls = {OURS: ours, **peers}
    errors = {name: relative_error(expected, call()) for name, call in peers.items()}
    # 16 bits have so few digits that only a result of the wrong size counts.
    worst = WRONG if expected.itemsize > 2 else 0.5
    wrong = {name: error for name, error in errors.items() if error > worst}
    # A wrong peer must not end the timing of the right ones early.
    rivals = [name for name in peers if name not in wrong] or list(peers)
    seconds = seconds_per_call(calls, rivals, threads, rough=True)
    if min(seconds[name] for name in peers) < CLEAR_LOSS * seconds[OURS]:
        seconds = seconds_per_call(calls, rivals, threads)
    return seconds, wrong
