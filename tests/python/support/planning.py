"""Calls with and without a plan."""

import sys
from contextvars import copy_context

from nonlin import _core
from nonlin._ops.plans import observed

OFTEN = _core.CALLS_BEFORE_PLANNING + 2


def often(call):
    for _ in range(OFTEN):
        result = call()
    return result


def the_long_way(call):
    context = copy_context()
    context.run(observed.set, [])
    return context.run(call)


def python_frames(call, folder=""):
    # Not the frames: they would make a cycle, which keeps their arrays out of the cache.
    codes = []
    sys.setprofile(lambda frame, event, _: codes.append(frame.f_code) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(code.co_filename.startswith(folder) for code in codes)
