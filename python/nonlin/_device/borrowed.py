"""Another library's GPU memory goes back to it only once our queued work is done with it."""

import atexit
import functools
import queue
import threading
from contextlib import suppress
from typing import Any

from nonlin._core import BackendError
from nonlin._runtime import settings
from nonlin._runtime.cuda import cuda

#: Each with what to wait for. Unlike most, this queue may be filled from a finalizer.
_returning: queue.SimpleQueue[tuple[Any, object]] = queue.SimpleQueue()


class Borrowed:
    """Stands for the owner, whose allocator would reuse the memory without regard to our stream."""

    def __init__(self, owner: object, device: int) -> None:
        self._owner, self._mark = owner, functools.partial(cuda.Milestone, device)
        self._put = _returning.put  # A finalizer may run when the module's names are gone.
        _returner()

    def __del__(self) -> None:
        with suppress(BackendError):  # A GPU that has failed reads nothing more.
            if not (milestone := self._mark()).is_reached():
                self._put((milestone, self._owner))


def _give_back() -> None:
    while True:
        milestone, owner = _returning.get()
        if milestone:
            with suppress(BackendError):
                milestone.wait()
        elif isinstance(owner, threading.Event):
            owner.set()
        del milestone, owner


def _wait_for_returns() -> None:
    if _returner().is_alive():  # After a fork it is not.
        _returning.put((None, done := threading.Event()))
        done.wait()


@functools.cache
def _returner() -> threading.Thread:
    thread = threading.Thread(target=_give_back, name="nonlin-borrowed", daemon=True)
    with suppress(RuntimeError):  # The interpreter is exiting, and the queue then keeps all.
        thread.start()
    atexit.register(_wait_for_returns)
    settings.releases.append(_wait_for_returns)
    return thread
