"""One cell of the benchmark: a job, and what each contender took for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import nonlin as nl
import numpy as np
from timing import OURS, Call, seconds_per_call

COPY = "copy"
#: Our call, and those of the peers.
Job = tuple[Call, dict[str, Call]]


@dataclass(frozen=True)
class Cell:
    table: str
    row: str
    size: int
    threads: int
    seconds: dict[str, float]
    #: Each contender's peak memory, where that is measured.
    mib: dict[str, float] = field(default_factory=dict, kw_only=True)
    #: The relative error of each peer that is wrong on this data, where that is measured.
    errors: dict[str, float] = field(default_factory=dict, kw_only=True)

    @property
    def fastest_peer(self) -> str:
        return min(self.seconds.keys() - {OURS, COPY}, key=self.seconds.__getitem__, default=COPY)

    @property
    def ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[OURS]


def _sample(result: Any) -> Any:
    """About a million elements from all over it, in float32 or wider."""
    array = np.asarray(nl.Tensor(result))
    picked = array.reshape(-1)[:: array.size >> 20 | 1]
    return picked.astype(np.promote_types(array.dtype, np.float32))


def disagreements(expected: Any, peers: Mapping[str, Call]) -> dict[str, int]:
    """The peers whose result is not ours, each with the number of sampled elements that differ."""
    # Some samples land on a kink, where conventions differ, and peers round 16 bits at every step.
    rtol, atol, strays = (1e-3, 1e-4, 1e-5) if expected.itemsize > 2 else (0.05, 0.03, 0.02)
    wide = _sample(expected)
    atol *= min(np.abs(wide).max(), 1)
    wrong = {
        name: int((~np.isclose(_sample(call()), wide, rtol, atol)).sum())
        for name, call in peers.items()
    }
    return {name: count for name, count in wrong.items() if count > strays * wide.size}


def relative_error(expected: Any, got: Any) -> float:
    """The least error of the worst 1% of the elements, among those that should be normal numbers.

    The very worst say little, since cancellation spoils a few in any library.
    """
    wide = _sample(expected)
    is_normal = np.isfinite(wide) & (np.abs(wide) >= np.finfo(wide.dtype).tiny)
    if not is_normal.any():
        return 0
    errors = np.abs(_sample(got)[is_normal] / wide[is_normal] - 1)
    return float(np.quantile(np.nan_to_num(errors, nan=1, posinf=1), 0.99))


def race(
    label: str,
    ours: Call,
    peers: Mapping[str, Call],
    threads: int,
    *,
    rough: bool = False,
    limit: Call | None = None,
) -> dict[str, float]:
    """Check that the peers agree with us, then time them, us, and a copy or `limit`."""
    expected = ours()
    for name, count in disagreements(expected, peers).items():
        raise AssertionError(f"{label}: {name} disagrees in {count} elements")
    target = np.empty_like(expected)
    calls = {OURS: ours, **peers, COPY: limit or (lambda: np.copyto(target, expected))}
    return seconds_per_call(calls, list(peers) or [COPY], threads, rough=rough)
