"""Time and memory at ten times the size."""

import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import nonlin as nl
import numpy as np
from cells import Cell
from layers import normal
from nonlin import _core
from report import Report, machine, markdown_table, threads_label
from timing import OURS, Call, seconds_per_call

#: At ten times this, a result is still within the cache of results.
ROWS, COLUMNS = 6000, 1000
CALLS: dict[str, Callable[[Any], Any]] = {
    "gelu": nl.gelu,
    "softmax": nl.softmax,
    "softmax, one row": partial(nl.softmax, axis=None),
    "cross_entropy": lambda x: nl.cross_entropy.value_and_grad(x, np.zeros(len(x), int)),
    "lrn": lambda x: nl.lrn(x.reshape(-1, 100, COLUMNS)),
    "bilinear": lambda x: nl.bilinear(x[:, :64], x[:, 64:128], np.ones((16, 64, 64), x.dtype)),
}
NAMES = list(CALLS)


@dataclass(frozen=True)
class Growth(Cell):
    memory_ratio: float = 0


def all_bytes(call: Call) -> int:
    """The results, and the scratch, which is in the cache once the call is over."""
    nl.empty_cache()
    tracemalloc.start()
    kept = call()
    total = tracemalloc.get_traced_memory()[1] + _core.cached_bytes()
    tracemalloc.stop()
    del kept
    return total


def on_each_tenth(function: Callable[[Any], Any], array: Any) -> Call:
    """A large last-level cache would hold one tenth, and flatter the small call."""
    tenths = itertools.cycle(np.split(array, 10))
    return lambda: function(next(tenths))


def cells(names: list[str], threads: int) -> Iterator[Cell]:
    (large,) = normal((10 * ROWS, COLUMNS))
    for name in names:
        small, tenfold = (partial(CALLS[name], x) for x in (large[:ROWS], large))
        seconds = {
            key: seconds_per_call({OURS: call}, [OURS], threads)[OURS]
            for key, call in ((OURS, on_each_tenth(CALLS[name], large)), ("tenfold", tenfold))
        }
        yield Growth(
            "scaling", name, 0, threads, seconds, False, all_bytes(tenfold) / all_bytes(small)
        )


def report(measured: list[Growth]) -> Report:
    rows = [
        [row, *(f"{c.ratio:.1f}×" for c in measured if c.row == row), f"{cell.memory_ratio:.1f}×"]
        for row, cell in {cell.row: cell for cell in measured}.items()
    ]
    counts = dict.fromkeys(cell.threads for cell in measured)
    heads = [
        f"from {ROWS:,} to {10 * ROWS:,} rows",
        *(f"time, {threads_label(n)}" for n in counts),
        "memory",
    ]
    about = (
        "These are not ratios to a peer. They say how much nonlin's own time and memory grow with "
        f"the number of rows, each of {COLUMNS:,} elements."
    )
    return Report("Ten times the size", machine(), [about, markdown_table(heads, rows)])
