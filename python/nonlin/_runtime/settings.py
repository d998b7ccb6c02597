"""Threads, the instruction set and the cache of results."""

import os
import sys
from collections.abc import Callable
from typing import SupportsIndex

from nonlin import _core
from nonlin._runtime.arguments import integer
from nonlin._runtime.cpus import usable_cpus

#: In bytes, for the cache of results in C++ and that of PyTorch's storages together.
cache_limit = 256 << 20
#: What else empty_cache() calls.
releases: list[Callable[[], None]] = []


def set_num_threads(n: SupportsIndex) -> None:
    """Let each large call use `n` threads, from 1 to 1024. No result depends on it."""
    _core.set_num_threads(integer("set_num_threads", "n", n, 1, _core.MAX_THREADS))


def get_num_threads() -> int:
    """The number of threads that a large call uses."""
    return _core.num_threads()


def empty_cache() -> None:
    """Give back to the system the freed results that are kept for reuse."""
    _core.empty_cache()
    for release in releases:
        release()
    if cuda := sys.modules.get("nonlin._cuda"):
        cuda.empty_cache()


def apply_environment() -> None:
    global cache_limit
    if not _core.usable_isas():
        raise ImportError("nonlin was built with NONLIN_ISAS for another processor; build it again")
    if isa := os.environ.get("NONLIN_ISA"):
        if isa not in _core.usable_isas():
            usable = ", ".join(_core.usable_isas())
            raise ValueError(f"NONLIN_ISA is {isa!r}; expected one that this CPU has: {usable}")
        _core.select_isa(isa)
    threads = _integer_setting("NONLIN_NUM_THREADS", 1, _core.MAX_THREADS) or _default_threads()
    _core.set_num_threads(min(threads, _core.MAX_THREADS))
    megabytes = _integer_setting("NONLIN_CACHE_MB", 0, sys.maxsize >> 20)
    if megabytes is not None:
        cache_limit = megabytes << 20
    _core.set_cache_limit(cache_limit)


def _integer_setting(name: str, low: int, high: int) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and low <= int(text) <= high):
        raise ValueError(f"{name} is {text!r}; expected an integer from {low} to {high}")
    return int(text)


def _default_threads() -> int:
    # A list gives the counts of nested levels. A bad value is OpenMP's to report, not ours.
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return (outermost.isdecimal() and int(outermost)) or usable_cpus()
