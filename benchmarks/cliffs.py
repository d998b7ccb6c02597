"""A search for cliffs: shapes, axes, layouts, types and data on which a peer is far ahead."""

import re
from collections.abc import Iterator

import jax
import numpy as np
from cells import Cell, Job, disagreements
from cliff_cases import FAMILIES
from tables import CLEAR_LOSS
from timing import OURS, seconds_per_call

NAMES = list(FAMILIES)


def cells(names: list[str], threads: int, match: str = "") -> Iterator[Cell]:
    jax.config.update("jax_enable_x64", True)
    # The scaled data overflows in NumPy's functions.
    with np.errstate(all="ignore"):
        for name in names:
            for case in FAMILIES[name](name):
                if re.search(match, f"{case.function}, {case.row}"):
                    seconds = _seconds(case.job(threads), threads)
                    yield Cell(case.function, case.row, 0, threads, seconds)


def _seconds(job: Job, threads: int) -> dict[str, float]:
    """A peer that loses its digits on this data has not done the job, and is left out."""
    ours, peers = job
    wrong = disagreements(ours(), peers)
    right = [name for name in peers if name not in wrong]
    if not right:
        return {}
    calls = {OURS: ours} | {name: peers[name] for name in right}
    seconds = seconds_per_call(calls, right, threads, rough=True)
    if min(seconds[name] for name in right) < CLEAR_LOSS * seconds[OURS]:
        return seconds_per_call(calls, right, threads)
    return seconds
