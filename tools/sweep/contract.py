"""The tests' formulas and bounds, and the largest error under them."""

import dataclasses
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/python/support"))
accuracy, arithmetic, records = map(importlib.import_module, ("accuracy", "arithmetic", "records"))

Array = NDArray[Any]
#: A record with one choice of parameters.
Case = Any
#: The code under test: the value and both derivatives at x.
Product = Callable[[Array], tuple[Array, ...]]

ORDERS = range(3)
#: An error that beats the largest by less than this many ULP may go unnoticed.
SLACK = 2.0**-9


def bound(case: Case, order: int) -> int:
    return 0 if case.record.exact else int(accuracy.ULP_BOUNDS[order])


def _measurable(case: Case) -> Case:
    """No error is allowed to an exact function, so its errors are no share of anything."""
    return records.Case(dataclasses.replace(case.record, exact=False), case.args)


def unit(case: Case, order: int, x: Array, expected: Array) -> Array:
    """One ULP of the result, or where an allowance applies, of the size that it allows for."""
    allowed = accuracy.allowed_error(_measurable(case), order, x, expected)
    return np.asarray(allowed / accuracy.ULP_BOUNDS[order], np.float64)


def ulps(case: Case, order: int, x: Array, got: Array, expected: Array) -> Array:
    """Each element's error, in that unit."""
    share = accuracy.share_of_allowed(_measurable(case), order, x, got, expected)
    return np.asarray(share * accuracy.ULP_BOUNDS[order], np.float64)


def suspects(got: Array, expected: Array, limit: float) -> Array:
    """The places whose error may reach `limit`. Much quicker than ulps(), and misses none."""
    below = np.asarray(expected * (1 - 2.0**-52), np.float64)
    binade = (below.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    cleared = abs(got - expected) * (2.0 ** np.finfo(got.dtype).nmant / limit) < binade
    places = np.flatnonzero(~cleared)
    if not places.size:
        return places
    got, expected = got[places], expected[places]
    # Most of the rest are zeros and infinities, and a correctly rounded one is within half a ULP.
    agree = got == (expected.astype(got.dtype) if limit > 0.5 else expected)
    return np.compress(~(agree | np.isnan(got) & np.isnan(expected)), places)


@dataclasses.dataclass
class Worst:
    """The largest error so far of a value or a derivative, and its input."""

    ulps: float = 0
    x: float = 0

    def take(self, x: Array, errors: Array) -> None:
        if errors.size and errors.max() > self.ulps:
            self.ulps, self.x = float(errors.max()), float(x[errors.argmax()])

    def compare(self, case: Case, order: int, x: Array, got: Array, expected: Array) -> None:
        places = suspects(got, expected, self.ulps + SLACK)
        if places.size:
            self.take(x[places], ulps(case, order, x[places], got[places], expected[places]))
