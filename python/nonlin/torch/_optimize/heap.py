"""Gives the holes in glibc's heap back to the system, where they would raise the process's peak.

glibc seldom reuses a freed tensor's place for the next of that size, since PyTorch asks for aligned
memory. So what we do not keep for the backward would stay resident all the same.
"""

import ctypes
import mmap
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from nonlin._interop.torch import private

_STATM = Path("/proc/self/statm")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None
#: The process has to have grown by so many bytes since the latest trim, and by this share.
_LEAST_GROWTH, _LEAST_SHARE = 100 << 20, 1 / 20
#: Using a page again costs a fault. Giving back so many bytes a second takes about 1% of the time.
_RATE = 16 << 20
#: Between two looks at the process.
_SECONDS = 0.05
#: The peak is the one that we have seen, and an optimizer's step comes on top of that.
_after_trim, _peak = 0, 0
#: The second is when all that has been given back will have been paid for.
_next_look, _paid_at = 0.0, 0.0


def after_module(result: object) -> None:
    """Looks in the forward, and again when the backward comes to this result."""
    global _next_look
    y: Any = result[0] if isinstance(result, tuple) and result else result
    if _trim and type(y) is Tensor and (now := time.monotonic()) > _next_look:
        with private.no_function_modes():
            if y.is_cpu and y.grad_fn is not None:
                _next_look = now + _SECONDS
                y.grad_fn.register_prehook(lambda _: make_room(0))
                make_room(0)


def _resident() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE


def make_room(size: int) -> None:
    """Trims the heap if the process, with so many more bytes, comes near its peak."""
    global _after_trim, _peak, _paid_at
    now = time.monotonic()
    if not _trim or (_paid_at - now) * _RATE > _peak / 2:
        return
    resident = _resident()
    _after_trim, _peak = min(_after_trim, resident), max(_peak, resident)
    growth = max(_LEAST_GROWTH, _peak * _LEAST_SHARE)
    if resident + size / 2 > _after_trim + growth and resident + size > _peak - growth / 4:
        _trim(0)
        _after_trim = _resident()
        _paid_at = max(_paid_at, now) + (resident - _after_trim) / _RATE
