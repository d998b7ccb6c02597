"""Times several contenders at one job, in alternation."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[[], Any]
OURS = "nonlin"

_BURST_SECONDS = 0.004
#: A call that takes this long has warmed itself up before most of it is over.
_LONG_SECONDS = 0.03
#: A close race gets the most rounds, since noise decides it otherwise.
_LEAST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 9, 31
_CLOSE = 1.25
#: After the least rounds, a contender this much slower than the fastest peer is not timed again.
_HOPELESS = 2


def seconds_per_call(
    calls: Mapping[str, Call],
    peers: list[str],
    threads: int,
    *,
    rough: bool = False,
    most_rounds: int | None = None,
) -> dict[str, float]:
    """The median over the rounds, each of which gives every contender one warmed-up burst.

    A rough time is for a cell that only counts in a mean of many.
    """
    least = 1 if rough else _LEAST_ROUNDS
    bursts: dict[str, list[float]] = {name: [] for name in calls}
    running = dict(calls)
    for finished in range(1, (most_rounds or (_LEAST_ROUNDS if rough else _MOST_ROUNDS)) + 1):
        for name, call in running.items():
            if threads > 1:
                _wait_for_idle_workers()
            bursts[name].append(_burst(call))
        if finished == least:
            fastest = min(min(bursts[name]) for name in peers)
            for name in peers:
                if min(bursts[name]) > _HOPELESS * fastest:
                    del running[name]
        medians = {name: statistics.median(times) for name, times in bursts.items()}
        if finished == _USUAL_ROUNDS and min(medians[p] for p in peers) > _CLOSE * medians[OURS]:
            break
    return medians


def _burst(call: Call) -> float:
    cold = _repeat(call, _BURST_SECONDS / 2)
    return cold if cold > _LONG_SECONDS else _repeat(call, _BURST_SECONDS)


def _repeat(call: Call, seconds: float) -> float:
    count, batch, start = 0, 1, time.perf_counter()
    while True:
        for _ in range(batch):
            call()
        count += batch
        batch = count // 2 + 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return elapsed / count


def _wait_for_idle_workers() -> None:
    """Thread pools spin after a call, and would take a core from the next contender."""
    pause = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 10:
            return
