"""The setting that makes subnormal results 0."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from nonlin import _core
from nonlin._ops.op import Flush, Op
from nonlin._runtime.arguments import Flag, flag


@contextmanager
def flush_subnormals(enabled: Flag = True) -> Iterator[None]:
    """In this thread or task, give 0 for each value and gradient that would be subnormal.

    Subnormal numbers make a later matrix product very slow on Intel's cores. All other results keep
    their bits, and so do those in float16. The setting is read when a function is called or traced,
    and holds for that call's backward too. False also turns off `nonlin.torch`'s own flushing.
    """
    token = _core.flush_choice.set(flag("flush_subnormals", "enabled", enabled))
    try:
        yield
    finally:
        _core.flush_choice.reset(token)


def as_chosen(op: Op, enabled: bool) -> Op:
    """The op, or a copy that flushes as the setting says."""
    flush: Flush = "all" if enabled else ""
    if op.flush != flush:
        op = copy.copy(op)
        op.flush = flush
    return op
