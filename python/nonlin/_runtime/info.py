"""What can run in this process."""

from typing import TypedDict

from nonlin import _core
from nonlin._core import BackendError
from nonlin._runtime.cuda import cuda, load_cudnn

AVAILABLE = "available"
BACKEND_NAMES = ("cpu", "cuda", "cudnn")


class Info(TypedDict):
    version: str
    isa: str
    isas: tuple[str, ...]
    threads: int
    backends: dict[str, str]


def backend_state(name: str) -> str:
    """AVAILABLE, or the reason why it is missing."""
    try:
        if name != "cpu":
            cuda.device_count()
        if name == "cudnn":
            load_cudnn()
    except BackendError as error:
        return str(error)
    return AVAILABLE


def backends() -> tuple[str, ...]:
    """The usable ones among "cpu", "cuda" and "cudnn". `info()` says why the others are missing."""
    return tuple(name for name in BACKEND_NAMES if backend_state(name) == AVAILABLE)


def info() -> Info:
    """The version, the instruction set in use and the usable ones, the threads and the backends.

    `backends` maps each name to "available", or to the reason why it is missing.
    """
    return {
        "version": _core.version,
        "isa": _core.selected_isa(),
        "isas": tuple(_core.usable_isas()),
        "threads": _core.num_threads(),
        "backends": {name: backend_state(name) for name in BACKEND_NAMES},
    }
