"""Time and memory at ten times the size."""

import itertools
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import nonlin as nl
import numpy as np
from cells import Cell
from layers import normal
from nonlin import _core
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


def all_bytes(call: Call) -> int:
    """The results, and the scratch, which is in the cache once the call is over."""
    call()  # The cache keeps only the sizes that recur.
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
        mib = {OURS: all_bytes(small) / 2**20, "tenfold": all_bytes(tenfold) / 2**20}
        yield Cell("scaling", name, 0, threads, seconds, mib=mib)
