"""Contenders in fresh processes of their own, timed in alternation, with their peak memory."""

import contextlib
import ctypes
import gc
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import nonlin as nl
import torch
from timing import Call

#: PyTorch's operators for matrix products and attention.
_PRODUCTS = re.compile(r"aten::(mm|addmm_?|bmm|baddbmm|_scaled_dot_product_flash.*)$")
#: Idle workers spin for a while, and would take a core from the next contender.
_PAUSE_SECONDS = 0.05
_BURST_SECONDS = 0.3

_step: Call
_idle_mib = 0.0


class Measured(NamedTuple):
    #: What the step returns, to compare with the others'.
    value: float
    seconds: float
    #: Beyond what the process holds between steps, once every cache is emptied.
    peak_mib: float
    #: The time that is not spent in matrix products and attention, if that was asked for.
    other_seconds: float


def measure(
    makers: Mapping[str, Callable[[], Call]], rounds: int, *, profiles: bool = False
) -> dict[str, Measured]:
    """Each maker is pickled, and returns a step that returns one number."""
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in makers}

        def medians(task: Callable[[], float], count: int) -> dict[str, float]:
            runs = [{n: w.submit(task).result() for n, w in workers.items()} for _ in range(count)]
            return {name: median(run[name] for run in runs) for name in workers}

        threads = torch.get_num_threads()
        values = {n: w.submit(_start, makers[n], threads).result() for n, w in workers.items()}
        seconds, peaks = medians(_seconds, rounds), medians(_peak_mib, 1)
        others = medians(_other_seconds, 3) if profiles else dict.fromkeys(workers, 0.0)
    _compare(values, 1e-3)
    return {
        name: Measured(values[name], seconds[name], peaks[name], others[name]) for name in makers
    }


def run_whole(
    makers: Mapping[str, Callable[[], Call]], steps: int, tolerance: float, *, is_beyond: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """With no warm-up: the time of all steps, and the process's peak or that beyond its start."""
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in makers}
        for name, worker in workers.items():
            worker.submit(_make, makers[name], torch.get_num_threads(), is_beyond).result()
        seconds = dict.fromkeys(workers, 0.0)
        for _ in range(steps):
            found = {name: worker.submit(_once).result() for name, worker in workers.items()}
            _compare({name: value for name, (value, _) in found.items()}, tolerance)
            seconds = {name: seconds[name] + found[name][1] for name in workers}
        return seconds, {name: w.submit(_peak_mib).result() for name, w in workers.items()}


def _compare(values: Mapping[str, float], tolerance: float) -> None:
    first = next(iter(values.values()))
    for name, value in values.items():
        if not abs(value - first) <= tolerance * abs(first):
            raise AssertionError(f"{name} gives {value}, and another {first}")


def _once() -> tuple[float, float]:
    time.sleep(_PAUSE_SECONDS)
    start = time.perf_counter()
    return float(_step()), time.perf_counter() - start


def _make(make: Callable[[], Call], threads: int, counts_from_here: bool) -> None:
    global _step
    torch.set_num_threads(threads)
    nl.set_num_threads(threads)
    _step = make()
    if counts_from_here:
        _count_from_here()


def _start(make: Callable[[], Call], threads: int) -> float:
    _make(make, threads, False)
    _step()
    value = float(_step())
    _count_from_here()
    return value


def _count_from_here() -> None:
    global _idle_mib
    gc.collect()
    nl.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    _idle_mib = _mib("VmRSS")


def _seconds() -> float:
    time.sleep(_PAUSE_SECONDS)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _BURST_SECONDS:
        _step()
        count += 1
    return elapsed / count


def _other_seconds() -> float:
    with torch.profiler.profile() as profile, _timing_our_attention() as attention:
        start = time.perf_counter()
        _step()
        whole = time.perf_counter() - start - sum(attention)
    events = [event for event in profile.events() if _PRODUCTS.match(event.name)]
    outermost = (event for event in events if not _is_within_product(event.cpu_parent))
    return whole - sum(float(event.cpu_time_total) for event in outermost) / 1e6


@contextlib.contextmanager
def _timing_our_attention() -> Iterator[list[float]]:
    """The profiler does not see it. The list's sum is its seconds in both directions."""
    from nonlin.torch import _attention

    attend, marks = _attention._attend, list[float]()

    def timed(*args: Any) -> torch.Tensor:
        marks.append(-time.perf_counter())
        y = attend(*args)
        marks.append(time.perf_counter())
        if y.grad_fn:
            y.grad_fn.register_prehook(lambda *_: marks.append(-time.perf_counter()))
            y.grad_fn.register_hook(lambda *_: marks.append(time.perf_counter()))
        return y

    with mock.patch.object(_attention, "_attend", timed):
        yield marks


def _is_within_product(event: Any) -> bool:
    return event is not None and bool(
        _PRODUCTS.match(event.name) or _is_within_product(event.cpu_parent)
    )


def _peak_mib() -> float:
    return _mib("VmHWM") - _idle_mib


def _mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
