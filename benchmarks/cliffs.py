"""A search for cliffs: shapes, axes, layouts, types and data on which a peer is far ahead."""

import re
from collections.abc import Iterator

import jax
import nonlin as nl
import numpy as np
from cells import Cell, Job, disagreements
from cliff_cases import FAMILIES
from report import Report, machine, markdown_table, mean, threads_label
from timing import OURS, seconds_per_call

NAMES = list(FAMILIES)
#: A cell with a lower ratio is a cliff.
CLIFF = 0.8
#: A cell with a lower rough ratio is timed again, with care.
_SUSPECT = 0.9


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
    if min(seconds[name] for name in right) < _SUSPECT * seconds[OURS]:
        return seconds_per_call(calls, right, threads)
    return seconds


def report(measured: list[Cell]) -> Report:
    timed = sorted((cell for cell in measured if cell.seconds), key=lambda cell: cell.ratio)
    cliffs = [cell for cell in timed if cell.ratio < CLIFF]
    lost = [cell for cell in timed if cell.ratio < 1]
    summary = [
        f"Of {len(timed)} cells on {threads_label(measured[0].threads)}, {len(lost)} are lost and "
        f"{len(cliffs)} of those are cliffs, below {CLIFF}×.",
        _means(timed),
    ]
    details = [
        "The bilinear layer's shapes are (batch, M, N, K), and a matrix product's are (M, K, N). "
        '"Times 10" is normally distributed data times 10.',
        "## Cliffs",
        _listing(cliffs),
        "## Other lost cells",
        _listing(lost[len(cliffs) :]),
    ]
    if alone := [f"{cell.table} ({cell.row})" for cell in measured if not cell.seconds]:
        details += ["## Not timed", f"No peer's result agrees with nonlin's: {'; '.join(alone)}."]
    isa = nl.info()["isa"]
    page = "cliffs" if isa == "avx512" else f"cliffs-{isa}"
    return Report(f"Cliffs on {isa}", machine(), summary, page, details)


def _means(worst_first: list[Cell]) -> str:
    groups: dict[str, list[Cell]] = {}
    for cell in worst_first:
        name = cell.table.split()[0]
        groups.setdefault("activations" if name in nl.ACTIVATIONS else name, []).append(cell)
    rows = (
        [
            name,
            f"{mean(group):.2f}×",
            f"{sum(cell.ratio < CLIFF for cell in group)} of {len(group)}",
            f"{group[0].ratio:.2f}× ({group[0].table}, {group[0].row})",
        ]
        for name, group in groups.items()
    )
    return markdown_table(["", "geometric mean", "cliffs", "worst cell"], rows)


def _listing(listed: list[Cell]) -> str:
    rows = [
        [c.table, c.row, f"{c.ratio:.2f}×", c.fastest_peer, f"{c.seconds[OURS] * 1e3:.3g} ms"]
        for c in listed
    ]
    heads = ["function", "case", "ratio", "peer", "nonlin's time"]
    return markdown_table(heads, rows) if rows else "There are none."
