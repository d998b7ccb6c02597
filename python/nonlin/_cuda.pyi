# Only a build with NONLIN_CUDA=1 has this module. A failure of CUDA raises BackendError, or
# MemoryError. A stream is a cudaStream_t, where 1 is the legacy default stream.
from collections.abc import Callable
from typing import Any, final

from numpy.typing import NDArray

from nonlin._core import Backend

def device_count() -> int:
    """At least 1, or else BackendError says why there is none."""

#: From a size to an owner and an address, for scratch memory. With None it is our pool's.
_Allocate = Callable[[int], tuple[object, int]] | None

def backend(device: int, stream: int, allocate: _Allocate, /) -> Backend: ...
def cudnn_backend(device: int, stream: int, allocate: _Allocate, /) -> Backend: ...
def load_cublas(path: str, /) -> None: ...
def load_cudnn(path: str, /) -> None: ...
def empty_cache() -> None:
    """Wait for the GPUs, and give the driver back the memory that our pools keep for reuse."""

def order(device: int, first: int, then: int, /) -> None:
    """Make the stream `then` wait for what is queued on `first`. The host does not wait."""

@final
class Memory:
    """Allocated and freed in the order of that stream."""

    def __init__(self, device: int, size: int, stream: int, /) -> None: ...
    @property
    def address(self) -> int: ...
    def share(self) -> None:
        """Another stream may use it, so it is reused only after a wait for the device."""

@final
class Milestone:
    """The end of what has been queued on the legacy default stream when it is first asked."""

    def __init__(self, device: int, /) -> None: ...
    def is_reached(self) -> bool: ...
    def wait(self) -> None: ...

# These three work on the legacy default stream. A NumPy array is C-contiguous bytes, and is done
# with when the call returns.
def upload(source: NDArray[Any], device: int, address: int, /) -> None: ...
def download(device: int, address: int, target: NDArray[Any], /) -> None: ...
def move(from_device: int, source: int, to_device: int, target: int, size: int, /) -> None: ...

@final
class Graph:
    """A CUDA graph of all that record(stream) queues on that stream. None of it runs meanwhile."""

    def __init__(self, device: int, record: Callable[[int], None], /) -> None: ...
    def launch(self) -> None:
        """On the legacy default stream."""
