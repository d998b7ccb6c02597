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
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return sum(frame.f_code.co_filename.startswith(folder) for frame in frames)
